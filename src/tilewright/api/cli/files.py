"""Reads tensors from the files that people have, and writes them as .npz. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import io
import json
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.errors import InputError, ModelError
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.ir.program import Port
from tilewright.runtime.files import refuse_overwriting, writing

_NPY, _ZIP = b"\x93NUMPY", b"PK"
# All that the parsers of NumPy, zip, JSON and protobuf raise on a damaged file.
_DAMAGE = (
    *(ValueError, TypeError, EOFError, OverflowError, RuntimeError, SyntaxError, MemoryError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, DecodeError, ModelError),
)


def read_one(path: Path, port: Port) -> Any:
    """The file's value. Of several by name, it is the input's own."""
    with _reading(path) as data:
        found = _from_proto(data, path, port) if path.suffix.lower() == ".pb" else _decode(data)
    if not isinstance(found, dict):
        return found
    if port.name not in found and len(found) != 1:
        raise InputError(f"{path} holds {list(found)}, and none of them is named {port.name!r}")
    return found[port.name] if port.name in found else next(iter(found.values()))


def read_named(path: Path) -> dict[str, Any]:
    with _reading(path) as data:
        found = None if path.suffix.lower() == ".pb" else _decode(data)
    if not isinstance(found, dict):
        raise InputError(f"--inputs takes a .npz or a JSON object, but {path} holds one value: use --input NAME={path}")
    return found


def check_destination(option: str, path: Path, suffixes: Sequence[str], sources: Iterable[Path]) -> None:
    refuse_overwriting(option, path, sources)
    if path.suffix.lower() not in suffixes or (path.exists() and not path.is_file()):
        raise InputError(f"{option} must be a file that ends in {suffixes[0]}, but is {path}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def write_named(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez would take some names for its own arguments.
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, in_numpy_type(array), allow_pickle=False)


def in_numpy_type(array: np.ndarray) -> np.ndarray:
    """float32 holds every value of the narrow types that NumPy lacks."""
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.type.__module__ != "numpy" else array


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[bytes]:
    try:
        if not (data := path.read_bytes()):
            raise InputError(f"{path} is empty")
        yield data
    except (OSError, *_DAMAGE) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _decode(data: bytes) -> Any:
    if data.startswith(_NPY):
        return _from_npy(data)
    if data.startswith(_ZIP):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return _unique((name.removesuffix(".npy"), _from_npy(archive.read(name))) for name in archive.namelist())
    try:
        return json.loads(data, object_pairs_hook=_unique)  # given bytes, it detects a BOM, UTF-16 and UTF-32
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not .npy, .npz, a tensor named *.pb, or valid JSON ({error})") from None


def _from_npy(data: bytes) -> np.ndarray:
    if not data.startswith(_NPY):
        raise ValueError("it is a zip archive of something other than NumPy arrays")
    try:
        array: np.ndarray = np.load(io.BytesIO(data), allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise ValueError("it holds pickled objects, which are never loaded: save numbers or str") from None
        raise
    return array


def _from_proto(data: bytes, path: Path, port: Port) -> Any:
    reader = TensorReader(path)
    if port.optional:
        optional = onnx.OptionalProto.FromString(data)
        if not optional.HasField("sequence_value" if port.sequence else "tensor_value"):
            return None
        data = (optional.sequence_value if port.sequence else optional.tensor_value).SerializeToString()
    if port.sequence:
        return [reader.dense(tensor) for tensor in onnx.SequenceProto.FromString(data).tensor_values]
    return reader.dense(onnx.TensorProto.FromString(data))


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it holds {name!r} twice")
        found[name] = value
    return found
