"""TensorFlow's files as a source of programs. TensorFlow is imported only if the cache misses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.formats import TensorFlowFile
from tilewright.frontends.framework_source import FrameworkSource
from tilewright.frontends.interface import Request, requested_ports
from tilewright.frontends.source import Imported, Interface, Source
from tilewright.frontends.tensorflow import framework
from tilewright.frontends.tensorflow.ends import plain
from tilewright.frontends.tensorflow.framework import Choice, Kind
from tilewright.runtime.executable import ExternalData

if TYPE_CHECKING:
    from tilewright.frontends.tensorflow.importer import TfModel


class TensorFlowSource(FrameworkSource):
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
            from tilewright.frontends.tensorflow.opening import open_model

            choice = replace(self._choice, shapes=request.shapes, outputs=request.outputs)
            return _ModelSource(open_model(self._file.path, self._file.kind, choice))

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (InputError, ModelError, UnsupportedError) as error:
            raise type(error)(f"{self.label}: {error}") from error.__cause__


class _ModelSource:
    """A graph that has been read and cut. It is translated anew for each request."""

    label = "the graph"
    key = None
    files = ()

    def __init__(self, model: TfModel) -> None:
        self._model = model

    def load(self, request: Request) -> Imported:
        from tilewright.frontends.tensorflow.importer import import_model

        return Imported(import_model(self._model, request))

    def interface(self, request: Request) -> Interface:
        return Interface(tuple(requested_ports(self._model.inputs, request)), self._model.outputs)

    def has_external_data(self, expected: ExternalData) -> bool:
        return not expected

    def in_memory(self) -> Source:
        return self


def _files_of(file: TensorFlowFile) -> list[Path]:
    """Of a folder, only those that its loader reads: a user's results and records may lie beside them."""
    if not file.path.is_dir():
        return [file.path]
    is_saved_model = file.kind is Kind.SAVED_MODEL
    patterns = ["saved_model.pb*", "variables/*"] if is_saved_model else ["config.json", "model*.weights.*"]
    return sorted(path for pattern in [*patterns, "assets/**/*"] for path in file.path.glob(pattern) if path.is_file())
