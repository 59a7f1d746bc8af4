"""Finds the native kernel library and asks it what it can do."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from normonnx.errors import RuntimeUnavailableError

_INSTALLED_AS = Path("normonnx", "lib", "libnormonnx_ops.so")


def library_path() -> str:
    """The file to pass to `register_custom_ops_library`. NORMONNX_LIBRARY overrides it."""
    if override := os.environ.get("NORMONNX_LIBRARY"):
        if not Path(override).is_file():
            raise RuntimeUnavailableError(f"NORMONNX_LIBRARY is {override}, which is not a file")
        return str(Path(override).resolve())
    for candidate in _candidates():
        if candidate.is_file():
            return str(candidate.resolve())
    raise RuntimeUnavailableError("the kernel library is not built: run `pip install .`")


def instruction_set() -> str:
    """What the CPU kernels run on: avx512, avx2, sse2 or neon. NORMONNX_ISA caps it at load."""
    ask = _load().normonnx_instruction_set
    ask.restype = ctypes.c_char_p
    return ask().decode()


def has_cuda_kernels() -> bool:
    return bool(_load().normonnx_has_cuda_kernels())


def _candidates() -> Iterator[Path]:
    yield Path(__file__).parents[2] / _INSTALLED_AS
    # An editable install, or a source folder that shadows the installed package.
    with suppress(metadata.PackageNotFoundError):
        yield Path(str(metadata.distribution("normonnx").locate_file(_INSTALLED_AS)))


def _load() -> ctypes.CDLL:
    path = library_path()
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise RuntimeUnavailableError(f"cannot load the kernel library: {error}") from error
