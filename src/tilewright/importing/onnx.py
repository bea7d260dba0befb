"""`from_onnx`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilewright.driver.source import OnnxSource
from tilewright.frontends.interface import Shapes, checked_request
from tilewright.graph import Graph
from tilewright.model import OnnxModel, Operators, without_feeds
from tilewright.symbolic.custom import custom_operators


def from_onnx(
    model: OnnxModel,
    shapes: Shapes | None = None,
    *,
    outputs: Sequence[str] | None = None,
    ops: Operators | None = None,
) -> Graph:
    """The graph of an ONNX model. The options are those of `compile`."""
    request = dataclasses.replace(checked_request(shapes, outputs), open_weights=True)
    with without_feeds():
        return Graph(OnnxSource(model, custom_operators(ops)).load(request).program)
