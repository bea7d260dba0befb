"""The files in which an ONNX model keeps its weights: where they may lie, and what was read from them."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import xxhash

from tilewright.errors import ModelError
from tilewright.runtime.files import CHUNK_BYTES, FileState, failed_download
from tilewright.runtime.memory import aligned_bytes

_MAX_LINKS = 40  # in one chain, as in Linux
_SHARED_BLOB = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}")


class Extent(NamedTuple):
    """The bytes of one tensor in a file."""

    location: str
    offset: int
    length: int


class ExternalFiles:
    """Reads extents for one import of the model at `path`, and keeps a digest of the very bytes that it returns.

    The extents in `held` are in memory already, and need no file.
    """

    def __init__(self, path: Path | None, held: Mapping[Extent, np.ndarray] | None = None) -> None:
        self.digests: dict[Extent, str] = {}
        self._path = path
        self._held = held or {}
        self._files: dict[str, Path] = {}
        self._states: dict[str, FileState] = {}

    def read(self, extent: Extent, is_whole_file: bool = False) -> np.ndarray:
        """Returns the bytes of an extent."""
        if (data := self._held.get(extent)) is None:
            with self._opened_at(extent) as file:
                if is_whole_file and (size := FileState.of(file).size) != extent.length:
                    raise ValueError(f"{extent.location!r} holds {size} bytes, where its shape needs {extent.length}")
                data = aligned_bytes(extent.length, extent.location)
                file.readinto(data.data)
        self._note(extent, xxhash.xxh3_128_hexdigest(data.data))
        return data

    def digest(self, extent: Extent) -> str:
        """Returns the digest of an extent, in little memory."""
        if extent not in self.digests:
            digest = xxhash.xxh3_128()
            if extent in self._held:
                digest.update(self._held[extent].data)
            else:
                with self._opened_at(extent) as file:
                    for start in range(0, extent.length, CHUNK_BYTES):
                        digest.update(file.read(min(CHUNK_BYTES, extent.length - start)))
            self.digests[extent] = digest.hexdigest()
        return self.digests[extent]

    def _note(self, extent: Extent, digest: str) -> None:
        if self.digests.setdefault(extent, digest) != digest:
            raise _changed_meanwhile(extent.location)

    @contextlib.contextmanager
    def _opened_at(self, extent: Extent) -> Iterator[io.BufferedReader]:
        """Refuses a file that changes during the import, which would mix the tensors of two versions."""
        location, offset, length = extent
        try:
            with self._locate(location).open("rb") as file:
                state = FileState.of(file)
                if location not in self._states and (what := failed_download(file.read(64))):
                    raise ModelError(f"the external data {location!r} is {what}")
                if self._states.setdefault(location, state) != state:
                    raise _changed_meanwhile(location)
                if offset < 0 or offset + length > state.size:
                    raise ModelError(
                        f"the external data {location!r} is cut short: a tensor needs "
                        f"{length} bytes at offset {offset}, which the file does not hold"
                    )
                file.seek(offset)
                yield file
                if FileState.of(file) != state:
                    raise _changed_meanwhile(location)
        except OSError as error:
            raise ModelError(f"cannot read the external data {location!r}: {error.strerror}") from None

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"the model keeps weights in {location!r}: pass its path, so that they can be found")
        if location not in self._files:
            if "\0" in location:
                raise ModelError(f"the external data {location!r} has an invalid name")
            folder = _real(self._path.parent)
            named = Path(os.path.normpath(folder / location))
            real = _real(named)
            if not named.is_relative_to(folder) or not _belongs_to(self._path, real):
                raise ModelError(f"the external data {location!r} lies outside the model's folder")
            if not real.is_file():
                raise ModelError(f"the external data {location!r} is missing from {folder}")
            self._files[location] = real
        return self._files[location]


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yields each tensor that has external data, in the main graph, in subgraphs and in functions."""
    tensors = [*_tensors_of_graph(model.graph)]
    for function in model.functions:
        tensors += _tensors_of_attributes(function.attribute_proto)
        tensors += _tensors_of_attributes(attribute for node in function.node for attribute in node.attribute)
    return (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def _tensors_of_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _tensors_of_attributes(attribute for node in graph.node for attribute in node.attribute)


def _tensors_of_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        match attribute.type:
            case onnx.AttributeProto.TENSOR | onnx.AttributeProto.TENSORS:
                yield from (attribute.t, *attribute.tensors)
            case onnx.AttributeProto.SPARSE_TENSOR | onnx.AttributeProto.SPARSE_TENSORS:
                for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
                    yield from (sparse.values, sparse.indices)
            case onnx.AttributeProto.GRAPH | onnx.AttributeProto.GRAPHS:
                for graph in (attribute.g, *attribute.graphs):
                    yield from _tensors_of_graph(graph)


def _belongs_to(model: Path, data: Path) -> bool:
    """Whether a real file lies in the model's folder, or in one that the model's own links lead through.

    Only the place where the data's links end counts, so no chain of them can lead to a user's other files.
    """
    return any(data.is_relative_to(folder) or _is_shared_blob(data, folder) for folder in _folders_along(model))


def _folders_along(path: Path) -> Iterator[Path]:
    """Yields the real folder of a path, and then that of each file in its chain of links."""
    for _ in range(_MAX_LINKS):
        yield (folder := _real(path.parent))
        if not path.is_symlink():
            return
        path = folder / path.readlink()


def _is_shared_blob(data: Path, folder: Path) -> bool:
    """Whether `folder` holds a repository's blobs in a Hugging Face cache, and `data` is in that cache's own store.

    snapshot/FILE -> CACHE/models--OWNER--NAME/blobs/ETAG -> CACHE/blobs/3f/3f9a...
    """
    store = folder.parent.parent / "blobs"
    if folder.name != "blobs" or "--" not in folder.parent.name or not data.is_relative_to(store):
        return False
    return _SHARED_BLOB.fullmatch(data.relative_to(store).as_posix()) is not None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `resolve`, it takes a loop of links calmly


def _changed_meanwhile(location: str) -> ModelError:
    return ModelError(f"the external data {location!r} changed while it was being read: compile the model again")
