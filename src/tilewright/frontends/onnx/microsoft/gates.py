"""The gates around linear attention and shared experts."""

from __future__ import annotations

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.graph import Tensor
from tilewright.operators import activations
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.normalization import rms_norm
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import reshape

_GATES = {"silu": activations.swish, "swish": activations.swish, "sigmoid": activations.sigmoid}


@handles("GatedAdd", inputs=3)
def gated_add(call: OnnxCall) -> Tensor:
    x, y, gate = call[0], call[1], call[2]
    require_shape(y, x.shape, "the gated data")
    require_shape(gate, (*x.shape[:-1], 1), "the gate")
    return elementwise(scalar.add, x, elementwise(scalar.mul, y, gate))


@handles("GatedRMSNorm", inputs=3, attributes="activation epsilon")
def gated_norm(call: OnnxCall) -> Tensor:
    """Each run of features as long as the scale is normalised by itself."""
    if (name := call.attribute("activation", "silu")) not in _GATES:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    x, scale, gate = (cast(call[n], call[0].dtype.working) for n in range(3))
    require_rank(x, "the data", 1)
    require_rank(scale, "the scale", 1, 1)
    require_shape(gate, x.shape, "the gate")
    width, features = x.shape[-1], scale.shape[0]
    require(scalar.eq(width % features, 0), "{} features do not divide into runs of {}", width, features)
    heads = reshape(x, (*x.shape[:-1], width // features, features))
    y = reshape(rms_norm(heads, scale, [-1], call.attribute("epsilon", 1e-5)), x.shape)
    return cast(elementwise(lambda v, g: v * _GATES[name](g), y, gate), call[0].dtype)


@handles("LinearAttentionGate", inputs=4)
def attention_gates(call: OnnxCall) -> list[Tensor | None]:
    """Returns the logarithm of the decay, and the rate of the update."""
    dtype = call[0].dtype
    x, bias, scale = (cast(call[n], dtype.working) for n in range(3))
    require_shape(bias, x.shape[-1:], "the bias")
    require_shape(scale, x.shape[-1:], "the scale of the decay")
    decay = cast(elementwise(lambda v, b, s: s * activations.softplus(v + b), x, bias, scale), dtype)
    if call.optional(3) is None:
        return [decay, None]
    return [decay, cast(elementwise(activations.sigmoid, cast(call[3], dtype.working)), dtype)]
