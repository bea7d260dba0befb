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
    """Imports an ONNX model as a `Graph`, to differentiate or build on. `compile` takes ONNX directly.

    Args:
        model: A path, bytes or a `ModelProto`.
        shapes: As for `compile`.
        outputs: As for `compile`.
        ops: As for `compile`.

    Example:
        graph = tw.from_onnx("resnet50.onnx", {"pixel_values": (1, 3, 224, 224)})
    """
    request = dataclasses.replace(checked_request(shapes, outputs), open_weights=True)
    with without_feeds():
        return ModelGraph(OnnxSource(model, custom_operators(ops)).load(request).program)
