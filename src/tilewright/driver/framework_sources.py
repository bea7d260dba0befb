"""The files of other frameworks as sources. A framework is imported only if the cache misses."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.driver.formats import MxnetCheckpoint, TensorFlowFile, TorchArchive, identify
from tilewright.driver.graph_source import GraphSource
from tilewright.driver.source import Imported, Interface, OnnxSource, Source, changed, file_digest
from tilewright.errors import Error, InputError, ModelError, UnsupportedError
from tilewright.frontends.interface import Request
from tilewright.frontends.onnx.importer import CustomOperator
from tilewright.frontends.tensorflow import framework
from tilewright.frontends.tensorflow.ends import plain
from tilewright.frontends.tensorflow.framework import Choice, Kind
from tilewright.runtime.executable import ExternalData
from tilewright.runtime.files import FileState


def source_of(given: object, custom: Mapping[str, CustomOperator] | None = None) -> Source:
    """For a path of any format, or ONNX in memory."""
    if not isinstance(given, str | os.PathLike):
        return OnnxSource(given, custom)
    label = os.fsdecode(given)
    found = identify(Path(os.path.expanduser(label)).absolute(), label)
    if found is not None and custom:
        raise InputError(f"ops defines operators of ONNX, and {label} is not an ONNX model")
    match found:
        case TensorFlowFile():
            return TensorFlowSource(found, label)
        case TorchArchive():
            return _TorchSource(found, label)
        case MxnetCheckpoint():
            return _MxnetSource(found, label)
    return OnnxSource(given, custom)


class _FrameworkSource:
    """Translates its files into another source, and keeps that for as long as the requests agree with it."""

    def __init__(self, label: str, files: Sequence[Path], distributions: Iterable[str] = ()) -> None:
        self.label, self.files = label, files
        self._digests = self._current_digests()
        self.key: str | None = ascii((type(self).__name__, self._digests, list(map(_version, distributions))))
        self._last: tuple[object, Source] | None = None

    def load(self, request: Request) -> Imported:
        source, rest = self.translated(request)
        return source.load(rest)

    def interface(self, request: Request) -> Interface:
        source, rest = self.translated(request)
        return source.interface(rest)

    def has_external_data(self, expected: ExternalData) -> bool:
        return not expected

    def in_memory(self) -> Source:
        """It keeps its last translation already."""
        return self

    def translated(self, request: Request) -> tuple[Source, Request]:
        """The source, and what remains to ask of it."""
        asked, rest = self._split(request)
        if (last := self._last) is None or last[0] != asked:
            last = self._last = asked, self._translate_unchanged(asked)
        return last[1], rest

    def _translate_unchanged(self, request: Request) -> Source:
        """A framework opens the files for itself, so they must stay untouched from then until they are digested."""
        states = self._current_states()
        try:
            source = self._translate(request)
        except Error:
            self._require_unchanged(states)  # which is the better explanation
            raise
        self._require_unchanged(states)
        return source

    def _require_unchanged(self, states: Sequence[FileState]) -> None:
        if self._current_digests() != self._digests or self._current_states() != states:
            raise changed(self.label) from None

    def _current_states(self) -> list[FileState]:
        try:
            return [FileState.of(file) for file in self.files]
        except OSError as error:
            raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None

    def _split(self, request: Request) -> tuple[Request, Request]:
        """What the translation depends on, and the rest."""
        return Request(), request

    def _translate(self, request: Request) -> Source:
        raise NotImplementedError

    def _current_digests(self) -> list[str]:
        return [file_digest(file, str(file)) for file in self.files]


class _TorchSource(_FrameworkSource):
    def __init__(self, archive: TorchArchive, label: str) -> None:
        super().__init__(label, [archive.path], ["torch"])

    def _translate(self, request: Request) -> Source:
        from tilewright.frontends.torch.archive import read_archive

        return GraphSource(read_archive(*self.files))


class _MxnetSource(_FrameworkSource):
    def __init__(self, checkpoint: MxnetCheckpoint, label: str) -> None:
        super().__init__(label, [checkpoint.symbol, checkpoint.params])

    def _split(self, request: Request) -> tuple[Request, Request]:
        return Request(request.shapes, request.outputs), replace(request, shapes={}, outputs=None)

    def _translate(self, request: Request) -> Source:
        from tilewright.frontends.mxnet.checkpoint import read_checkpoint

        symbol, params = self.files
        return GraphSource(read_checkpoint(symbol, params, request.shapes, request.outputs))


class TensorFlowSource(_FrameworkSource):
    def __init__(
        self, file: TensorFlowFile, label: str, inputs: Sequence[str] | None = None, signature: str | None = None
    ) -> None:
        super().__init__(label, _files_of(file), framework.DISTRIBUTIONS)
        self._file, self._choice = file, Choice(inputs=inputs, signature=signature)
        is_custom = file.kind in (Kind.KERAS, Kind.KERAS_HDF5) and framework.has_custom_keras_objects()
        self.key = None if is_custom else f"{self.key} {self._choice}"

    def load(self, request: Request) -> Imported:
        source, rest = self.translated(request)
        with self._named():
            return source.load(rest)

    def _split(self, request: Request) -> tuple[Request, Request]:
        shapes = {plain(name): shape for name, shape in request.shapes.items()}
        return Request(shapes, request.outputs), replace(request, shapes=shapes, outputs=None)

    def _translate(self, request: Request) -> Source:
        with self._named(), framework.tensorflow_imported():
            from tilewright.frontends.tensorflow.conversion import convert

            choice = replace(self._choice, shapes=request.shapes, outputs=request.outputs)
            return OnnxSource(convert(self._file.path, self._file.kind, choice))

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (InputError, ModelError, UnsupportedError) as error:
            raise type(error)(f"{self.label}: {error}") from error.__cause__


def onnx_form(source: Source, request: Request) -> OnnxSource | None:
    """The ONNX model that a source is, or that it passes through."""
    form = source.translated(request)[0] if isinstance(source, TensorFlowSource) else source
    return form if isinstance(form, OnnxSource) else None


def _files_of(file: TensorFlowFile) -> list[Path]:
    """Of a folder, only those that its loader reads: a user's results and records may lie beside them."""
    if not file.path.is_dir():
        return [file.path]
    is_saved_model = file.kind is Kind.SAVED_MODEL
    patterns = ["saved_model.pb*", "variables/*"] if is_saved_model else ["config.json", "model*.weights.*"]
    return sorted(path for pattern in [*patterns, "assets/**/*"] for path in file.path.glob(pattern) if path.is_file())


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
