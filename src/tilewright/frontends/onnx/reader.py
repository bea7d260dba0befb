"""Reads an ONNX file and the tensors that it stores, and says what is wrong if it cannot."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.contents import Contents
from tilewright.frontends.onnx.external import Extent, ExternalFiles, external_tensors
from tilewright.frontends.onnx.wire import IN_PLACE, without_weights
from tilewright.ir.dtypes import BY_NAME, STRING, DType
from tilewright.runtime.files import failed_download
from tilewright.runtime.side_threads import on_threads

FREE_SPARSE_ELEMENTS = 1 << 26  # a sparse tensor is stored densely, and may always have this many
MAX_SPARSITY = 1000  # beyond that, how many for each value that the file holds
MIN_ELEMENTS_PER_THREAD = 1 << 22
MAX_THREADS = 4

_OTHER_FORMATS = {
    b"pk\x03\x04": "a zip archive (perhaps a PyTorch checkpoint), not an ONNX model",
    b"\x89tilewright": "a saved model, which is compiled already: open it with `load`",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
}


def parse_model(file: BinaryIO, label: str, whole: bool = False) -> onnx.ModelProto:
    """Unless it is wanted `whole`, the model refers to the file for its large weights, which `TensorReader` reads."""
    if not (head := file.read(64)):
        raise ModelError(f"{label} is empty")
    if what := failed_download(head):
        raise ModelError(f"{label} is {what}")
    for start, what in _OTHER_FORMATS.items():
        if head.lstrip().lower().startswith(start):
            raise ModelError(f"{label} is {what}")
    try:
        model = onnx.ModelProto.FromString(head + file.read() if whole else without_weights(file))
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

    def __init__(
        self, path: Path | None, contents: Contents | None = None, held: Mapping[Extent, np.ndarray] | None = None
    ) -> None:
        self.external = ExternalFiles(path, held)
        self._contents = contents

    def dense(self, tensor: onnx.TensorProto) -> np.ndarray:
        dtype = element_type(tensor.data_type)
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"the stored tensor {tensor.name!r} has a negative size: {list(tensor.dims)}")
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            data = self._external(tensor)
            if dtype.bits >= 8:
                return data.view(dtype.numpy.newbyteorder("<")).reshape(tensor.dims)
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        except (ValueError, TypeError, OverflowError) as error:
            raise _damaged(tensor, error) from None

    def all_dense(self, tensors: Mapping[str, onnx.TensorProto]) -> dict[str, np.ndarray]:
        """Reads many on a few threads, as most of the time goes to page faults."""
        arrays: dict[str, np.ndarray] = {}

        def read(name: str) -> None:
            arrays[name] = self.dense(tensors[name])

        elements = sum(math.prod(tensor.dims) for tensor in tensors.values())
        on_threads(read, tensors, min(elements // MIN_ELEMENTS_PER_THREAD, MAX_THREADS))
        return {name: arrays[name] for name in tensors}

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

    def read_all_external(self, model: onnx.ModelProto) -> dict[Extent, np.ndarray]:
        """Returns all that the model keeps in other files, for another reader to hold."""
        held = {}
        for tensor in external_tensors(model):
            try:
                if (extent := extent_of(tensor)).location != IN_PLACE:
                    held[extent] = self._external(tensor)
            except ValueError as error:
                raise _damaged(tensor, error) from None
        return held

    def _external(self, tensor: onnx.TensorProto) -> np.ndarray:
        extent = extent_of(tensor)
        if extent.location == IN_PLACE and self._contents is not None:
            return self._contents.array(extent.offset, extent.length)
        is_whole_file = not any(entry.key in ("offset", "length") for entry in tensor.external_data)
        return self.external.read(extent, is_whole_file)


def extent_of(tensor: onnx.TensorProto) -> Extent:
    """Returns where a tensor's external data lies. Raises ValueError if its length does not suit its shape and type."""
    dtype = element_type(tensor.data_type)
    if dtype is STRING:
        raise ValueError("strings cannot be external data")
    if any(size < 0 for size in tensor.dims):
        raise ValueError("it has a negative size")
    count = math.prod(tensor.dims)
    needed = count if dtype.kind == "bool" else (count * dtype.bits + 7) // 8
    entries = {entry.key: entry.value for entry in tensor.external_data}
    length = int(entries.get("length") or 0) or needed  # ONNX Runtime too takes zero for "not given"
    if length != needed:
        raise ValueError(f"it holds {length} bytes, where its shape needs {needed}")
    return Extent(entries.get("location", ""), int(entries.get("offset") or 0), length)


def _damaged(tensor: onnx.TensorProto, error: Exception) -> ModelError:
    return ModelError(f"the stored tensor {tensor.name!r} is damaged: {error}")
