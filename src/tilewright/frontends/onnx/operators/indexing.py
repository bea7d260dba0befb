"""Reads and writes at positions that a tensor gives."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM
from tilewright.operators import gathering, scattering

_REDUCTIONS: dict[str, scattering.Reduction] = {
    "none": None,
    "add": SUM,
    "mul": PRODUCT,
    "min": MINIMUM,
    "max": MAXIMUM,
    "mean": "mean",
}


@handles("Gather")
def gather(call: OnnxCall) -> Tensor:
    return gathering.gather(call[0], call[1], call.attribute("axis", 0))


@handles("GatherElements")
def gather_elements(call: OnnxCall) -> Tensor:
    return gathering.gather_elements(call[0], call[1], call.attribute("axis", 0))


@handles("GatherND")
def gather_nd(call: OnnxCall) -> Tensor:
    return gathering.gather_nd(call[0], call[1], call.attribute("batch_dims", 0))


@handles("Scatter", "ScatterElements")
def scatter_elements(call: OnnxCall) -> Tensor:
    return scattering.scatter_elements(call[0], call[1], call[2], call.attribute("axis", 0), _reduction(call))


@handles("ScatterND")
def scatter_nd(call: OnnxCall) -> Tensor:
    return scattering.scatter_nd(call[0], call[1], call[2], _reduction(call))


@handles("TensorScatter")
def tensor_scatter(call: OnnxCall) -> Tensor:
    mode = call.attribute("mode", "linear")
    if mode not in ("linear", "circular"):
        raise ModelError(f"the mode cannot be {mode!r}")
    return scattering.update_cache(call[0], call[1], call.optional(2), call.attribute("axis", -2), mode == "circular")


def _reduction(call: OnnxCall) -> scattering.Reduction:
    name = call.attribute("reduction", "none")
    if name not in _REDUCTIONS:
        raise ModelError(f"the reduction cannot be {name!r}")
    return _REDUCTIONS[name]
