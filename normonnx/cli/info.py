"""`normonnx info`."""

from contextlib import suppress
from importlib import metadata

from normonnx.cli.common import AsJson, print_json, say
from normonnx.errors import RuntimeUnavailableError


def command(as_json: AsJson = False) -> None:
    """Show versions, the kernel library, and the runtimes that are installed."""
    import onnxruntime

    from normonnx.execute import library
    from normonnx.execute.ort import CUDA

    has_cuda = CUDA in onnxruntime.get_available_providers()
    facts: dict[str, object] = {name: metadata.version(name) for name in ("normonnx", "onnx")}
    facts["onnxruntime"] = onnxruntime.__version__
    runtimes = ["ort-cpu", *["ort-cuda"] * has_cuda]
    for name in ("openvino", "tract"):
        with suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
            runtimes.append(name)
    facts["runtimes"] = runtimes
    try:
        facts["library"] = library.library_path()
        facts["instruction_set"] = library.instruction_set()
        facts["cuda_kernels"] = library.has_cuda_kernels()
    except RuntimeUnavailableError as error:
        facts["library_error"] = str(error)
    on_gpu = "the CUDA kernels" if facts.get("cuda_kernels") else "standard ops"
    needed = "a GPU" if has_cuda else "a GPU and onnxruntime-gpu"
    facts["on_cuda"] = f"Session runs {on_gpu}, given {needed}"
    if as_json:
        print_json(facts)
        return
    for name, value in facts.items():
        if isinstance(value, bool):
            value = "built" if value else "not built"
        say(f"{name.replace('_', ' '):16}{', '.join(value) if isinstance(value, list) else value}")
