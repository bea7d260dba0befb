"""Reads an ONNX file and the tensors that it stores, and says what is wrong if it cannot."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.wire import IN_PLACE, without_weights
from tilewright.ir.dtypes import BY_NAME, STRING, DType

FREE_SPARSE_ELEMENTS = 1 << 26  # a sparse tensor is stored densely, and may always have this many
MAX_SPARSITY = 1000  # beyond that, how many for each value that the file holds

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself: run `git lfs pull`",
    b"<!doctype html": "a web page, not a model: download the raw file",
    b"<html": "a web page, not a model: download the raw file",
    b"pk\x03\x04": "a zip archive (perhaps a PyTorch checkpoint), not an ONNX model",
    b"\x89tilewright": "a saved model, which is compiled already: open it with `load`",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
}


def parse_model(data: memoryview, label: str, whole: bool = False) -> onnx.ModelProto:
    """Unless it is wanted `whole`, the model refers to `data` for its large weights, and `TensorReader` needs that."""
    if not data:
        raise ModelError(f"{label} is empty")
    for start, what in _OTHER_FORMATS.items():
        if bytes(data[:64]).lstrip().lower().startswith(start):
            raise ModelError(f"{label} is {what}")
    try:
        model = onnx.ModelProto.FromString(bytes(data) if whole else without_weights(data))
    except (DecodeError, ValueError) as error:
        raise ModelError(f"{label} is not an ONNX model, or is cut short or damaged ({error})") from None
    if not model.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it holds no graph")
    return model


def element_type(code: int) -> DType:
    if code == onnx.TensorProto.STRING:
        return STRING
    try:
        name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None
    if name not in BY_NAME:
        raise UnsupportedError(f"elements of type {name} are not supported")
    return BY_NAME[name]


class TensorReader:
    """Turns stored tensors into arrays. External data is looked for beside the model's file."""

    def __init__(self, path: Path | None, data: memoryview | None = None) -> None:
        self.path = path
        self._data = data
        self.external_files: dict[str, Path] = {}

    def dense(self, tensor: onnx.TensorProto) -> np.ndarray:
        dtype = element_type(tensor.data_type)
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"the stored tensor {tensor.name!r} has a negative size: {list(tensor.dims)}")
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            data = self._external(tensor, (math.prod(tensor.dims) * dtype.bits + 7) // 8 if dtype.bits > 1 else None)
            if dtype.bits >= 8:
                return data.view(dtype.numpy.newbyteorder("<")).reshape(tensor.dims)
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"the stored tensor {tensor.name!r} is damaged: {error}") from None

    def sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        if math.prod(tensor.dims) > (most := max(FREE_SPARSE_ELEMENTS, MAX_SPARSITY * values.size)):
            raise UnsupportedError(
                f"the sparse tensor {tensor.values.name!r} has shape {list(tensor.dims)}, "
                f"and the limit for one of {values.size} values is {most} elements"
            )
        try:
            dense = np.full(tensor.dims, "" if values.dtype == object else 0, values.dtype)
            at, shape = (indices.T, dense.shape) if indices.ndim > 1 else (indices[None], (dense.size,))
            dense.reshape(-1)[np.ravel_multi_index(tuple(at), shape)] = values
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise ModelError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from None
        return dense

    def _external(self, tensor: onnx.TensorProto, length: int | None) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        offset, length = int(entries.get("offset") or 0), math.prod(tensor.dims) if length is None else length
        if location == IN_PLACE and self._data is not None:
            if int(entries.get("length", -1)) != length:
                raise ValueError(f"it holds {entries.get('length')} bytes, where its shape needs {length}")
            return np.frombuffer(self._data, np.uint8, length, offset)
        file = self.locate(location)
        try:
            if offset < 0 or offset + length > file.stat().st_size:
                raise ModelError(
                    f"the external data {location!r} is cut short: {tensor.name!r} needs "
                    f"{length} bytes at offset {offset}, which the file does not hold"
                )
            return np.fromfile(file, np.uint8, length, offset=offset)
        except OSError as error:
            raise ModelError(f"cannot read the external data {location!r}: {error.strerror}") from None

    def locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"the model keeps weights in {location!r}: pass its path, so that they can be found")
        if location not in self.external_files:
            folder = self.path.absolute().parent
            file = Path(os.path.normpath(folder / location))
            # A model that is itself a link, as in the Hugging Face cache, may link to data beside its real file.
            homes = (folder.resolve(), self.path.resolve().parent)
            if not file.is_relative_to(os.path.normpath(folder)) or not any(map(file.resolve().is_relative_to, homes)):
                raise ModelError(f"the external data {location!r} lies outside the model's folder")
            if not file.is_file():
                raise ModelError(f"the external data {location!r} is missing from {folder}")
            self.external_files[location] = file
        return self.external_files[location]
