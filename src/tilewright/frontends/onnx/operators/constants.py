"""Stored values."""

from __future__ import annotations

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import Call, handles
from tilewright.ir.graph import Tensor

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
def constant(call: Call) -> Tensor:
    for name, dtype in _CONSTANT_FORMS.items():
        if name in call.attributes:
            return call.context.stored(np.asarray(call.attributes[name], dtype))
    raise ModelError("the attribute 'value' is missing")
