"""Reads and writes at positions that a tensor gives."""

from __future__ import annotations

from tilewright.frontends.onnx.call import Call, handles
from tilewright.ir.graph import Tensor
from tilewright.ops import gathering


@handles("Gather")
def gather(call: Call) -> Tensor:
    return gathering.gather(call[0], call[1], call.attribute("axis", 0))


@handles("GatherElements")
def gather_elements(call: Call) -> Tensor:
    return gathering.gather_elements(call[0], call[1], call.attribute("axis", 0))


@handles("GatherND")
def gather_nd(call: Call) -> Tensor:
    return gathering.gather_nd(call[0], call[1], call.attribute("batch_dims", 0))
