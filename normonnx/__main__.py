from normonnx.cli import main

main()
