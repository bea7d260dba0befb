"""Stored values, and tensors made from a few numbers."""

from __future__ import annotations

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import single_index, sizes_from
from tilewright.frontends.onnx.reader import element_type
from tilewright.frontends.operands import single
from tilewright.ir.builder import bind_size
from tilewright.ir.graph import Tensor
from tilewright.operators import creation
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import reshape

_CONSTANT_FORMS = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


@handles("Constant")
def constant(call: OnnxCall) -> Tensor:
    for name, dtype in _CONSTANT_FORMS.items():
        if name in call.attributes:
            return call.context.stored(np.asarray(call.attributes[name], dtype))
    raise ModelError("the attribute 'value' is missing")


@handles("ConstantOfShape")
def constant_of_shape(call: OnnxCall) -> Tensor:
    value = call.context.stored(call.attribute("value", np.zeros(1, np.float32)))
    return creation.full(sizes_from(call, 0), single(value, "the value"))


@handles("Range")
def range_(call: OnnxCall) -> Tensor:
    start, limit, delta = single(call[0], "the start"), single(call[1], "the limit"), single(call[2], "the step")
    is_narrow = start.dtype.working is not start.dtype
    return creation.arange(start, limit, delta, element_type(call.attribute("stash_type", 1)) if is_narrow else None)


@handles("OneHot")
def one_hot(call: OnnxCall) -> Tensor:
    depth, values = bind_size(single_index(call[1], "the depth")), reshape(call[2], [2])
    return creation.one_hot(call[0], depth, call.attribute("axis", -1), values[0], values[1])


@handles("EyeLike")
def eye_like(call: OnnxCall) -> Tensor:
    x = call[0]
    require_rank(x, "the data", 2, 2)
    dtype = element_type(call.attribute("dtype")) if "dtype" in call.attributes else x.dtype
    return creation.eye(x.shape[0], x.shape[1], call.attribute("k", 0), dtype)
