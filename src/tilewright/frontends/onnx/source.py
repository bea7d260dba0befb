"""An ONNX model as a source of programs."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import xxhash
from google.protobuf.message import EncodeError

from tilewright.errors import Error, InputError, ModelError, UnsupportedError
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx import importer
from tilewright.frontends.onnx.contents import Contents, InFile, InMemory
from tilewright.frontends.onnx.external import Extent, ExternalFiles, external_tensors
from tilewright.frontends.onnx.importer import CustomOperator
from tilewright.frontends.onnx.reader import TensorReader, extent_of, parse_model
from tilewright.frontends.onnx.wire import IN_PLACE
from tilewright.frontends.source import Imported, Interface, Source, changed, file_digest, unreadable
from tilewright.runtime.executable import ExternalData
from tilewright.runtime.files import FileState


class OnnxSource:
    def __init__(self, given: object, custom: Mapping[str, CustomOperator] | None = None) -> None:
        self._custom = custom
        self.path: Path | None = None
        self._data: bytes | None = None
        self._just_digested: FileState | None = None
        self._external_digests: dict[Extent, str] | None = None  # as they were when first read
        self._held: dict[Extent, np.ndarray] = {}
        self.label = "the model"
        if isinstance(given, str | os.PathLike):
            self.label = os.fsdecode(given)
            self.path = Path(self.label).expanduser().absolute()
        elif isinstance(given, bytes | bytearray | memoryview):
            self._data = bytes(given)
        elif isinstance(given, onnx.ModelProto):
            try:
                self._data = given.SerializeToString()
            except (EncodeError, ValueError):
                raise ModelError("the model is over 2 GB: save it with external data, and pass its path") from None
        else:
            raise InputError(
                f"a model must be a path, bytes, an onnx.ModelProto or a graph, not {type(given).__name__}"
            )
        if self.path is not None and os.path.isfile(self.path):
            self._just_digested = self._file_state(self.path)
            self.digest = file_digest(self.path, self.label)
        else:  # which may be a pipe, and so readable only once
            self._data = self._data if self.path is None else self._read(self.path)
            self.digest = xxhash.xxh3_128_hexdigest(self._data or b"")

    @property
    def key(self) -> str | None:
        return None if self._custom else self.digest  # a Python function may depend on anything

    @property
    def files(self) -> Sequence[Path]:
        if self.path is None:
            return []
        extents = _extents(self.parse()[0]) if self._external_digests is None else self._external_digests
        return [self.path, *(self.path.parent / location for location in {extent.location for extent in extents})]

    def load(self, request: Request) -> Imported:
        model, reader = self.parse()
        try:
            program = importer.import_model(model, reader, request, self._custom)
        except (ModelError, UnsupportedError) as error:
            if self.path is None:
                raise
            raise type(error)(f"{self.label}: {error}") from error.__cause__
        for extent in _extents(model):  # another variant may need what this one left unread
            with contextlib.suppress(ModelError):
                reader.external.digest(extent)
        self._settle(reader.external.digests)
        external = tuple((*extent, digest) for extent, digest in sorted(reader.external.digests.items()))
        return Imported(program, tuple(importer.default_names(model)), external)

    def interface(self, request: Request) -> Interface:
        model = self.parse()[0]
        inputs, outputs = importer.input_ports(model, request), importer.output_ports(model, request)
        return Interface(tuple(inputs), tuple(outputs), tuple(importer.default_names(model)))

    def has_external_data(self, expected: ExternalData) -> bool:
        digests = {Extent(location, offset, length): digest for location, offset, length, digest in expected}
        self._just_digested = None  # the model may be read only much later
        known, files = self._external_digests or {}, ExternalFiles(self.path)
        try:
            if any((known.get(extent) or files.digest(extent)) != digest for extent, digest in digests.items()):
                return False
        except ModelError:  # which loading explains
            return False
        self._settle(digests)
        return True

    def in_memory(self) -> Source:
        kept = copy.copy(self)
        with self._contents().opened() as file:
            kept._data = file.read()
        model, reader = kept.parse()
        kept._held = reader.read_all_external(model)
        kept._settle(reader.external.digests)
        return kept

    def _settle(self, digests: Mapping[Extent, str]) -> None:
        """Insists on the external data that was read first."""
        known = self._external_digests or {}
        for extent, digest in digests.items():
            if known.get(extent, digest) != digest:
                raise changed(f"the external data {extent.location!r} of {self.label}")
        self._external_digests = {**known, **digests}

    def for_peers(self) -> Path | bytes:
        """In a form that other engines open."""
        return self.path or self._data or b""

    def parse(self, whole: bool = False) -> tuple[onnx.ModelProto, TensorReader]:
        """The model, and the reader of its tensors. Only one parsed `whole` holds its large weights itself."""
        contents = self._contents()
        with contents.opened() as file:
            return parse_model(file, self.label, whole), TensorReader(self.path, contents, self._held)

    def _contents(self) -> Contents:
        """A file is digested again, unless it is read for the first time and has not been touched."""
        if self._data is not None:
            return InMemory(self._data)
        assert self.path is not None
        state, just_digested = self._file_state(self.path), self._just_digested
        self._just_digested = None
        if state != just_digested and file_digest(self.path, self.label) != self.digest:
            raise changed(self.label)
        return InFile(self.path, self.label, state)

    def _file_state(self, path: Path) -> FileState:
        try:
            return FileState.of(path)
        except OSError as error:
            raise unreadable(self.label, error) from None

    def _read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except (OSError, ValueError) as error:
            raise unreadable(self.label, error) from None


def _extents(model: onnx.ModelProto) -> list[Extent]:
    """Returns the extents in other files that the model names. Loading explains those that are malformed."""
    extents = []
    for tensor in external_tensors(model):
        with contextlib.suppress(Error, ValueError):
            extents.append(extent_of(tensor))
    return [extent for extent in extents if extent.location != IN_PLACE]
