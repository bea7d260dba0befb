"""Where a program comes from: what every source offers, and ONNX. Each can be asked for one any number of times."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import onnx
import xxhash
from google.protobuf.message import EncodeError

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx import importer
from tilewright.frontends.onnx.importer import CustomOperator
from tilewright.frontends.onnx.reader import TensorReader, parse_model
from tilewright.ir.program import Port, Program
from tilewright.runtime.memory import aligned_bytes

_CHUNK = 1 << 20


class Imported(NamedTuple):
    program: Program
    defaults: tuple[str, ...] = ()  # the inputs that have a stored default
    external_files: Sequence[str] = ()


class Interface(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: tuple[str, ...] = ()


class Source(Protocol):
    label: str

    @property
    def key(self) -> str | None:
        """Stands for the source in the cache, or None if nothing soundly can."""

    def load(self, request: Request) -> Imported: ...

    def interface(self, request: Request) -> Interface:
        """What the source declares, which is known even where `load` must wait for the feeds."""

    def external_digests(self, locations: Iterable[str]) -> tuple[tuple[str, str], ...]:
        """The files of external data, each with a digest of what it holds now."""


class OnnxSource:
    def __init__(self, given: object, custom: Mapping[str, CustomOperator] | None = None) -> None:
        self._custom = custom
        self.path: Path | None = None
        self._data: memoryview | None = None
        self.label = "the model"
        if isinstance(given, str | os.PathLike):
            self.label = os.fsdecode(given)
            self.path = Path(self.label).expanduser().absolute()
        elif isinstance(given, bytes | bytearray | memoryview):
            self._data = memoryview(bytes(given))
        elif isinstance(given, onnx.ModelProto):
            try:
                self._data = memoryview(given.SerializeToString())
            except (EncodeError, ValueError):
                raise ModelError("the model is over 2 GB: save it with external data, and pass its path") from None
        else:
            raise InputError(
                f"a model must be a path, bytes, an onnx.ModelProto or a graph, not {type(given).__name__}"
            )
        if self.path is not None and os.path.isfile(self.path):
            self.digest = file_digest(self.path, self.label)
        else:  # which may be a pipe, and so readable only once
            self._data = self._data if self.path is None else self._read(self.path)
            self.digest = xxhash.xxh3_128_hexdigest(self._data or b"")

    @property
    def key(self) -> str | None:
        return None if self._custom else self.digest  # a Python function may depend on anything

    def load(self, request: Request) -> Imported:
        model, reader = self.parse()
        try:
            program = importer.import_model(model, reader, request, self._custom)
        except (ModelError, UnsupportedError) as error:
            if self.path is None:
                raise
            raise type(error)(f"{self.label}: {error}") from error.__cause__
        return Imported(program, tuple(importer.default_names(model)), list(reader.external_files))

    def interface(self, request: Request) -> Interface:
        model = self.parse()[0]
        inputs, outputs = importer.input_ports(model, request), importer.output_ports(model, request)
        return Interface(tuple(inputs), tuple(outputs), tuple(importer.default_names(model)))

    def external_digests(self, locations: Iterable[str]) -> tuple[tuple[str, str], ...]:
        reader = TensorReader(self.path)
        return tuple((location, file_digest(reader.locate(location), location)) for location in locations)

    def for_peers(self) -> Path | bytes:
        """In a form that other engines open."""
        return self.path or bytes(self._data or b"")

    def parse(self, whole: bool = False) -> tuple[onnx.ModelProto, TensorReader]:
        """The model, and the reader of its tensors. Only one parsed `whole` holds its large weights itself."""
        data = self._data
        if data is None:
            assert self.path is not None
            data = self._read(self.path)
            if xxhash.xxh3_128_hexdigest(data) != self.digest:
                raise ModelError(f"{self.label} has changed since it was first read: compile it again")
        return parse_model(data, self.label, whole), TensorReader(self.path, data)

    def _read(self, path: Path) -> memoryview:
        try:
            with path.open("rb") as file:
                data = aligned_bytes(os.fstat(file.fileno()).st_size, self.label).data  # far fewer page faults
                data = data[: file.readinto(data)]
                return memoryview(bytes(data) + rest) if (rest := file.read()) else data.toreadonly()
        except (OSError, ValueError) as error:
            raise _unreadable(self.label, error) from None


def file_digest(path: Path, label: str) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
    except (OSError, ValueError) as error:
        raise _unreadable(label, error) from None
    return digest.hexdigest()


def _unreadable(label: str, error: Exception) -> ModelError:
    return ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}")
