"""A TFLite file as a source of programs. The schema's bindings are imported only if the cache misses."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import ResourceError
from tilewright.frontends.formats import TfliteFile
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Source, unreadable
from tilewright.frontends.tensorflow.cut_source import CutModel, CutSource
from tilewright.frontends.tensorflow.framework import Choice


class TfliteSource(CutSource):
    def __init__(
        self, file: TfliteFile, label: str, inputs: Sequence[str] | None = None, signature: str | None = None
    ) -> None:
        super().__init__(label, [file.path], ["tflite"])
        self._choice = Choice(inputs=inputs, signature=signature)
        self.key = f"{self.key} {self._choice}"

    def _translate(self, request: Request) -> Source:
        try:
            importlib.import_module("tflite")
        except ImportError as error:
            advice = "run `pip install 'tilewright[tflite]'`"
            raise ResourceError(f"TFLite's format needs the package tflite: {advice} ({error})") from None
        from tilewright.frontends.tflite.program import chosen_part, import_part
        from tilewright.frontends.tflite.reader import read_model

        try:
            content = self.files[0].read_bytes()
        except OSError as error:
            raise unreadable(self.label, error) from None
        with self._named():
            choice = replace(self._choice, shapes=request.shapes, outputs=request.outputs)
            part = chosen_part(read_model(content), choice)
        return CutModel(tuple(part.inputs), tuple(part.outputs), functools.partial(import_part, part))
