"""The container of saved fits and checkpoints: a zip of JSON and raw arrays, with no pickle."""

import contextlib
import errno
import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, NoReturn

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import T

VERSION = 3


class Damaged(ValueError):
    """A file's content is not what its format says."""


class Record(dict):
    """A mapping from a file, where a key that is missing is the file's fault."""

    def __missing__(self, key: str) -> NoReturn:
        raise Damaged(f"it lacks {key!r}")


def _encode(value: object, store: Callable[[np.ndarray], int]) -> object:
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


def _decode(record: Record, blob: bytes) -> object:
    try:
        if "$array" in record:
            dtype, shape, start = record["$array"]
            array = np.frombuffer(blob, dtype, math.prod(shape), start).reshape(shape).copy()
            return array.item() if array.dtype.kind == "U" and not shape else array  # a label
        if "$csr" in record:
            *parts, shape = record["$csr"]
            X = sparse.csr_array(tuple(parts), tuple(shape))
            X.check_format()
            return X
    except (ValueError, TypeError, OverflowError) as cause:
        raise Damaged(f"an array is malformed: {cause}") from cause
    return record


def dump(file: IO[bytes], kind: str, content: object) -> None:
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


def write(path: str | os.PathLike, kind: str, content: object) -> None:
    """Replace the file at once: a reader sees the whole old one, or the whole new one."""
    target = Path(os.path.realpath(path))
    check_writable("path", path)
    # A character takes up to 4 bytes, and a name 255.
    partial = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            dump(file, kind, content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Windows and some network drives cannot sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def check_writable(name: str, path: str | os.PathLike) -> None:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{name} is the folder {str(path)!r}. Add a file name to it.")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"{name} is {str(path)!r}, whose folder does not exist. Create it.")


def _members(file: IO[bytes]) -> tuple[bytes, bytes]:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.read("header.json"), archive.read("arrays.bin")
    # These are `zipfile`'s ways to report bad bytes. Any other error is not the content's fault.
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as cause:
        raise Damaged(cause) from cause
    except OSError as cause:
        if cause.errno in (errno.EINVAL, None):  # a seek to before the start, or a bad bzip2 stream
            raise Damaged(cause) from cause
        raise


def load(file: IO[bytes], name: str, kind: str, build: Callable[[Record], T]) -> T:
    """`build` of the content, or a `ValueError` that says what is wrong with the file."""
    try:
        text, blob = _members(file)
        header = json.loads(text, object_hook=Record)
        if not isinstance(header, Record):
            raise Damaged("its header is not a mapping")
        if header["format"] != f"numpyro_ibp.{kind}":
            raise ValueError(f"{name} holds {header['format']!r}, not a numpyro_ibp {kind}.")
        if header["version"] not in range(1, VERSION + 1):
            raise ValueError(
                f"{name} has format version {header['version']}, which is newer than this "
                f"package's {VERSION}. Upgrade numpyro_ibp to open it."
            )
        return build(json.loads(text, object_hook=lambda x: _decode(Record(x), blob))["content"])
    except (Damaged, json.JSONDecodeError, UnicodeDecodeError) as cause:
        problem = f"is damaged, cut short, or not a numpyro_ibp {kind}"
        raise ValueError(f"{name} {problem} ({cause}).") from cause


def read(path: str | os.PathLike, kind: str, build: Callable[[Record], T]) -> T:
    with open(path, "rb") as file:
        return load(file, repr(os.fspath(path)), kind, build)
