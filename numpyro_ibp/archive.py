"""The container of saved fits and checkpoints: a zip of JSON and raw arrays, with no pickle."""

import json
import math
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from scipy import sparse

VERSION = 1
T = TypeVar("T")


def _encode(value: Any, store: Callable[[np.ndarray], int]) -> Any:
    if sparse.issparse(value):
        X = sparse.csr_array(value)
        return {"$csr": _encode([X.data, X.indices, X.indptr, X.shape], store)}
    if isinstance(value, dict):
        return {name: _encode(each, store) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(each, store) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
        return {"$array": [array.dtype.str, array.shape, store(array)]}
    return value


def _decode(value: Any, blob: bytes) -> Any:
    if isinstance(value, list):
        return [_decode(each, blob) for each in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        dtype, shape, start = value["$array"]
        return np.frombuffer(blob, dtype, math.prod(shape), start).reshape(shape).copy()
    if "$csr" in value:
        *parts, shape = _decode(value["$csr"], blob)
        X = sparse.csr_array(tuple(parts), tuple(shape))
        X.check_format()
        return X
    return {name: _decode(each, blob) for name, each in value.items()}


def dump(file: IO[bytes], kind: str, content: Any) -> None:
    """Write nested lists and dicts of arrays, sparse matrices and JSON's own values."""
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("arrays.bin", "w", force_zip64=True) as blob:
            size = 0

            def store(array: np.ndarray) -> int:
                nonlocal size
                blob.write(array.reshape(-1).view(np.uint8).data)
                size += array.nbytes
                return size - array.nbytes

            tree = _encode(content, store)
        header = {"format": f"numpyro_ibp.{kind}", "version": VERSION, "content": tree}
        archive.writestr("header.json", json.dumps(header), zipfile.ZIP_DEFLATED)


def write(path: str | os.PathLike, kind: str, content: Any) -> None:
    """Replace the file at once: a reader sees the whole old one, or the whole new one."""
    target = Path(os.path.realpath(path))
    check_writable("path", path)
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            dump(file, kind, content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(name: str, path: str | os.PathLike) -> None:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{name} is the folder {str(path)!r}. Add a file name to it.")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"{name} is {str(path)!r}, whose folder does not exist. Create it.")


def load(file: IO[bytes], name: str, kind: str, build: Callable[[Any], T]) -> T:
    """`build` of the content, or a `ValueError` that says what is wrong with the file."""
    damage = (
        *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
        *(ValueError, LookupError, TypeError, AttributeError, OverflowError),
    )
    problem = f"is damaged, cut short, or not a numpyro_ibp {kind}"
    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read("header.json"))
            if header["format"] != f"numpyro_ibp.{kind}":
                problem = f"holds {header['format']!r}, not a numpyro_ibp {kind}"
            elif header["version"] > VERSION:
                problem = (
                    f"has format version {header['version']}, which is newer than this package's "
                    f"{VERSION}. Upgrade numpyro_ibp to open it"
                )
            else:
                return build(_decode(header["content"], archive.read("arrays.bin")))
    except damage as cause:
        raise ValueError(f"{name} {problem} ({type(cause).__name__}: {cause}).") from cause
    raise ValueError(f"{name} {problem}.")


def read(path: str | os.PathLike, kind: str, build: Callable[[Any], T]) -> T:
    with open(path, "rb") as file:
        return load(file, repr(os.fspath(path)), kind, build)
