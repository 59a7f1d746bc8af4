"""Installs the package in each way into a fresh environment, and uses it outside the checkout.

Usage: python tests/check_install.py [wheel] [sdist] [git]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_TYPED = "import importlib.resources as r; assert (r.files('normonnx') / 'py.typed').is_file()"


def check(way, folder):
    def call(*command):
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    source = f"git+{ROOT.as_uri()}"
    if way != "git":
        # With no option, the wheel is built from the sdist, which proves that complete too.
        call(sys.executable, "-m", "build", ROOT, "-o", "dist", *["--sdist"] * (way == "sdist"))
        source = next((folder / "dist").glob("*.whl" if way == "wheel" else "*.tar.gz"))
    call(sys.executable, "-m", "venv", "venv")
    python, normonnx = (folder / "venv" / "bin" / name for name in ("python", "normonnx"))
    call(python, "-m", "pip", "install", "-q", source)
    call(python, "-c", IS_TYPED)
    call(normonnx, "demo", "--save", "model.onnx")
    call(normonnx, "optimize", "model.onnx", "-o", "fast.onnx", "--target", "kernels")
    call(normonnx, "validate", "fast.onnx", "--against", "model.onnx")


if __name__ == "__main__":
    for way in sys.argv[1:] or ["wheel", "sdist", "git"]:
        with tempfile.TemporaryDirectory() as name:
            check(way, Path(name))
        print(f"The install from {way} works.", flush=True)
