"""`from_onnx`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilewright.api.graph import ModelGraph
from tilewright.api.model import OnnxModel, Operators
from tilewright.api.symbolic.custom import custom_operators
from tilewright.driver.variants import without_feeds
from tilewright.frontends.interface import Shapes, checked_request
from tilewright.frontends.onnx.source import OnnxSource


def from_onnx(
    model: OnnxModel,
    shapes: Shapes | None = None,
    *,
    outputs: Sequence[str] | None = None,
    ops: Operators | None = None,
) -> ModelGraph:
    """The graph of an ONNX model. The options are those of `compile`."""
    request = dataclasses.replace(checked_request(shapes, outputs), open_weights=True)
    with without_feeds():
        return ModelGraph(OnnxSource(model, custom_operators(ops)).load(request).program)
