"""A TFLite file as a source of programs. The schema's bindings are imported only if the cache misses."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.errors import InputError, ModelError, ResourceError, UnsupportedError
from tilewright.frontends.formats import TfliteFile
from tilewright.frontends.framework_source import FrameworkSource
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Imported, Interface, Source, unreadable
from tilewright.frontends.tensorflow.ends import plain
from tilewright.frontends.tensorflow.framework import Choice
from tilewright.runtime.executable import ExternalData

if TYPE_CHECKING:
    from tilewright.frontends.tflite.program import ModelPart


class TfliteSource(FrameworkSource):
    def __init__(
        self, file: TfliteFile, label: str, inputs: Sequence[str] | None = None, signature: str | None = None
    ) -> None:
        super().__init__(label, [file.path], ["tflite"])
        self._choice = Choice(inputs=inputs, signature=signature)
        self.key = f"{self.key} {self._choice}"

    def load(self, request: Request) -> Imported:
        source, rest = self.translated(request)
        with self._named():
            return source.load(rest)

    def _split(self, request: Request) -> tuple[Request, Request]:
        shapes = {plain(name): shape for name, shape in request.shapes.items()}
        return Request(shapes, request.outputs), replace(request, shapes=shapes, outputs=None)

    def _translate(self, request: Request) -> Source:
        try:
            importlib.import_module("tflite")
        except ImportError as error:
            advice = "run `pip install 'tilewright[tflite]'`"
            raise ResourceError(f"TFLite's format needs the package tflite: {advice} ({error})") from None
        from tilewright.frontends.tflite.program import chosen_part
        from tilewright.frontends.tflite.reader import read_model

        try:
            content = self.files[0].read_bytes()
        except OSError as error:
            raise unreadable(self.label, error) from None
        with self._named():
            choice = replace(self._choice, shapes=request.shapes, outputs=request.outputs)
            return _PartSource(chosen_part(read_model(content), choice))

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (InputError, ModelError, UnsupportedError) as error:
            raise type(error)(f"{self.label}: {error}") from error.__cause__


class _PartSource:
    label = "the model"
    key = None
    files = ()

    def __init__(self, part: ModelPart) -> None:
        self._part = part

    def load(self, request: Request) -> Imported:
        from tilewright.frontends.tflite.program import import_part

        return Imported(import_part(self._part, request))

    def interface(self, request: Request) -> Interface:
        return Interface(tuple(self._part.input_ports(request)), tuple(self._part.outputs))

    def has_external_data(self, expected: ExternalData) -> bool:
        return not expected

    def in_memory(self) -> Source:
        return self
