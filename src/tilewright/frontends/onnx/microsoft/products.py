"""Products and convolutions, with the transposes before them and the activations after."""

from __future__ import annotations

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import WINDOW, handles, plus, standard
from tilewright.ir.graph import Tensor
from tilewright.operators import linalg
from tilewright.operators.views import move_axis

# The operators of ONNX that can serve, each with the attributes that a list of parameters stands for.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ParametricSoftplus", "ScaledTanh"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def factor(call: OnnxCall, x: Tensor, name: str) -> Tensor:
    """The factor A or B of a matmul, transposed as the node says."""
    if call.attribute(f"transBatch{name}", 0):
        x = move_axis(x, 0, -2)
    return move_axis(x, -1, -2) if call.attribute(f"trans{name}", 0) and x.rank > 1 else x


@handles("FusedMatMul", "TransposeMatMul", inputs=2, attributes="alpha transA transB transBatchA transBatchB")
def matmul(call: OnnxCall) -> Tensor:
    return linalg.gemm(factor(call, call[0], "A"), factor(call, call[1], "B"), None, call.attribute("alpha", 1.0))


@handles(
    "FusedGemm",
    inputs=3,
    attributes="alpha beta transA transB activation activation_alpha activation_beta activation_gamma",
)
def gemm(call: OnnxCall) -> Tensor:
    y = standard(call, "Gemm", call[0], call[1], call.optional(2))
    given = {name: call.attribute(f"activation_{name}", None) for name in _parameter_names(call)}
    return _activated(call, y, {name: value for name, value in given.items() if value is not None})


@handles("FusedConv", inputs=4, attributes=f"{WINDOW} group activation activation_params")
def conv(call: OnnxCall) -> Tensor:
    y = plus(standard(call, "Conv", call[0], call[1], call.optional(2)), call.optional(3), "the addend")
    names, values = _parameter_names(call), call.attribute("activation_params", [])
    if len(values) < len(names):
        raise ModelError(f"the activation needs {len(names)} parameters, but has {values}")
    return _activated(call, y, dict(zip(names, values, strict=False)))


def _parameter_names(call: OnnxCall) -> tuple[str, ...]:
    if (name := call.attribute("activation", "")) and name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS.get(name, ())


def _activated(call: OnnxCall, x: Tensor, parameters: dict[str, float]) -> Tensor:
    name = call.attribute("activation", "")
    return standard(call, name, x, attributes=parameters) if name else x
