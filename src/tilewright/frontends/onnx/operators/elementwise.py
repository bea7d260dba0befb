"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import onnx

from tilewright.frontends.onnx.call import Call, handles
from tilewright.ir import scalar
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ops.elementwise import cast, divide, elementwise, fold, relu, widened

_MATH = ["Sqrt", "Erf", "Tanh", "Exp", "Log", "Sin", "Cos", "Floor", "Ceil"]
_PLAIN: dict[str, Callable[..., Expr]] = {
    "Add": scalar.add,
    "Sub": scalar.sub,
    "Mul": scalar.mul,
    "Neg": scalar.neg,
    "Abs": scalar.absolute,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": scalar.invert,
    "Where": scalar.where,
    "Equal": scalar.eq,
    "Less": scalar.lt,
    "LessOrEqual": scalar.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Pow": lambda a, b: scalar.power(a, scalar.cast(b, a.dtype)),
} | {name: functools.partial(scalar.unary, name.lower()) for name in _MATH}

handles(*_PLAIN)(lambda call: elementwise(_PLAIN[call.operator], *call.tensors))
handles("Div")(lambda call: divide(call[0], call[1]))
handles("Relu")(lambda call: relu(call[0]))
handles("Identity")(lambda call: call.inputs[:1])
handles("Sum", "Min", "Max")(
    lambda call: fold(scalar.BINARY[call.operator.lower().replace("sum", "add")], call.tensors)
)
handles("CastLike")(lambda call: cast(call[0], call[1].dtype))
handles("Cast")(lambda call: cast(call[0], BY_NAME[onnx.helper.tensor_dtype_to_np_dtype(call.attribute("to")).name]))


@handles("Clip")
def clip(call: Call) -> Tensor:
    x = call[0]
    low, high = (
        call.attribute(name, default) if (t := call.optional(n)) is None else t[[0] * t.rank]
        for n, name, default in ((1, "min", x.dtype.lowest), (2, "max", x.dtype.highest))
    )
    return widened(lambda v: scalar.clamp(v, low, high), x)
