"""How these operators are registered, and how they read their inputs and attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import HANDLERS, Handler, OnnxCall
from tilewright.ir.dtypes import FLOAT32, STRING, DType
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import cast
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import reshape

PREFIX = "ai.onnx.ml::"

_H = TypeVar("_H", bound=Handler)


def handles(operator: str) -> Callable[[_H], _H]:
    return HANDLERS.handles(PREFIX + operator)


def as_rows(x: Tensor, dtype: DType = FLOAT32) -> Tensor:
    """Returns the input as [rows, features]. A vector is one row."""
    require_rank(x, "the input", 1, 2)
    return cast(reshape(x, (1, *x.shape)[-2:]), dtype)


def numbers(
    call: OnnxCall, name: str, dtype: Any, count: int | None = None, default: float | None = None
) -> np.ndarray:
    """Returns an attribute as a vector, which must have `count` elements if that is given.

    An absent or empty one holds `default` throughout, if there is one. Opset 3 may give floats as NAME_as_tensor.
    """
    found = np.ravel(call.attribute(f"{name}_as_tensor", call.attribute(name, []))).astype(dtype)
    if found.size == 0 and default is not None:
        return np.full(count or 1, default, dtype)
    if count is not None and found.size != count:
        raise ModelError(f"the attribute {name!r} must have {count} elements, but has {found.size}")
    return found


def matrix(call: OnnxCall, name: str, rows: int) -> np.ndarray:
    found = numbers(call, name, np.float32)
    if rows < 1 or found.size == 0 or found.size % rows:
        raise ModelError(f"the attribute {name!r} has {found.size} elements, which do not make {rows} rows")
    return found.reshape(rows, -1)


def one_of(call: OnnxCall, **dtypes: Any) -> np.ndarray:
    """Returns the one that is given of some attributes, each with its NumPy type, or None for a tensor's own."""
    given = [name for name in dtypes if len(call.attribute(name, ()))]
    if len(given) != 1:
        raise ModelError(f"exactly one of the attributes {', '.join(dtypes)} must be given, but {len(given)} are")
    return np.array(call.attribute(given[0]), dtypes[given[0]]).ravel()


def keys_for(call: OnnxCall, x: Tensor, keys: np.ndarray) -> np.ndarray:
    """Returns stored keys in the form that `positions_among` takes, to compare with `x`."""
    if (x.dtype is STRING) != (keys.dtype == object) or (keys.dtype.kind == "f" and not x.dtype.is_float):
        raise ModelError(f"the input is {x.dtype}, but the keys are {'string' if keys.dtype == object else keys.dtype}")
    return call.context.strings.encode(keys) if x.dtype is STRING else keys
