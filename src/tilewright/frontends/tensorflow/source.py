"""TensorFlow's files as a source of programs. TensorFlow is imported only if the cache misses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.frontends.formats import TensorFlowFile
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Source
from tilewright.frontends.tensorflow import framework
from tilewright.frontends.tensorflow.cut_source import CutModel, CutSource
from tilewright.frontends.tensorflow.framework import Choice, Kind


class TensorFlowSource(CutSource):
    def __init__(
        self, file: TensorFlowFile, label: str, inputs: Sequence[str] | None = None, signature: str | None = None
    ) -> None:
        super().__init__(label, _files_of(file), framework.DISTRIBUTIONS)
        self._file, self._choice = file, Choice(inputs=inputs, signature=signature)
        is_custom = file.kind in (Kind.KERAS, Kind.KERAS_HDF5) and framework.has_custom_keras_objects()
        self.key = None if is_custom else f"{self.key} {self._choice}"

    def _translate(self, request: Request) -> Source:
        with self._named(), framework.tensorflow_imported():
            from tilewright.frontends.tensorflow.importer import import_model
            from tilewright.frontends.tensorflow.opening import open_model

            choice = replace(self._choice, shapes=request.shapes, outputs=request.outputs)
            model = open_model(self._file.path, self._file.kind, choice)
            return CutModel(model.inputs, model.outputs, functools.partial(import_model, model))


def _files_of(file: TensorFlowFile) -> list[Path]:
    """Of a folder, only those that its loader reads: a user's results and records may lie beside them."""
    if not file.path.is_dir():
        return [file.path]
    is_saved_model = file.kind is Kind.SAVED_MODEL
    patterns = ["saved_model.pb*", "variables/*"] if is_saved_model else ["config.json", "model*.weights.*"]
    return sorted(path for pattern in [*patterns, "assets/**/*"] for path in file.path.glob(pattern) if path.is_file())
