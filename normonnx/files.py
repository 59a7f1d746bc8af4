"""Writing a file whole or not at all, and reading arrays from `.npz` files."""

from __future__ import annotations

import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from normonnx.errors import InputError, NormOnnxError, OutputError

PathLike = str | os.PathLike[str]


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`. It is removed unless the caller renames it."""
    temporary = path.parent / f".normonnx-{secrets.token_hex(6)}.tmp"
    try:
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write {path}: it is a folder or a device, not a file")
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)
    except NormOnnxError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def require_writable(path: PathLike) -> None:
    """Fail now, and not after long work."""
    with staged(Path(path)) as temporary:
        temporary.touch()


@contextmanager
def atomic_output(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    path = Path(path)
    with staged(path) as temporary:
        with temporary.open("xb") as file:
            yield file
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)


def load_arrays(source: PathLike | Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays of a mapping or of an `.npz` file. Pickled objects are refused."""
    if isinstance(source, Mapping):
        return {name: np.asarray(value) for name, value in source.items()}
    try:
        with open(source, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{source} is not an .npz file, or is damaged: {error}") from error
    except (ValueError, MemoryError) as error:
        cause = "it holds pickled objects" if "pickle" in str(error) else error
        raise InputError(f"cannot read {source}: {cause}") from error
    if strays := [name for name, value in arrays.items() if not isinstance(value, np.ndarray)]:
        raise InputError(f"{source} is not an .npz file: {strays[0]!r} in it is no array")
    return arrays
