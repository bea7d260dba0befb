"""What TensorFlow's files and TFLite's share as sources: each is read and cut once, and translated for each request."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.framework_source import FrameworkSource
from tilewright.frontends.interface import Request, requested_ports
from tilewright.frontends.source import Imported, Interface, Source
from tilewright.frontends.tensorflow.ends import plain
from tilewright.ir.program import Port, Program
from tilewright.runtime.executable import ExternalData


class CutSource(FrameworkSource):
    """Its `_translate` gives a `CutModel`."""

    def load(self, request: Request) -> Imported:
        source, rest = self.translated(request)
        with self._named():
            return source.load(rest)

    def _split(self, request: Request) -> tuple[Request, Request]:
        shapes = {plain(name): shape for name, shape in request.shapes.items()}
        return Request(shapes, request.outputs), replace(request, shapes=shapes, outputs=None)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (InputError, ModelError, UnsupportedError) as error:
            raise type(error)(f"{self.label}: {error}") from error.__cause__


@dataclass
class CutModel:
    """The part of a model that lies between the inputs and outputs that its user chose."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    translate: Callable[[Request], Program]

    label = "the graph"
    key = None
    files = ()

    def load(self, request: Request) -> Imported:
        return Imported(self.translate(request))

    def interface(self, request: Request) -> Interface:
        return Interface(tuple(requested_ports(self.inputs, request)), self.outputs)

    def has_external_data(self, expected: ExternalData) -> bool:
        return not expected

    def in_memory(self) -> Source:
        return self
