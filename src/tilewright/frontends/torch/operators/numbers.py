"""Arithmetic on sizes and other single numbers, as Python does it, and assertions about them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import literally
from tilewright.frontends.torch.call import HANDLERS, TorchCall, handles, number
from tilewright.frontends.torch.sizes import floor_quotient, floor_remainder
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from tilewright.ir.expr import Expr, Size, Value
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MINIMUM
from tilewright.operators import arithmetic
from tilewright.operators.elementwise import unless_zero
from tilewright.operators.reduction import reduce


def _whole(rounding: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: scalar.cast(rounding(x) if x.dtype.is_float else x, INDEX)


def _divided(of_indices: Callable[[Expr, Expr], Expr], of_floats: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    def divide(a: Expr, b: Expr) -> Expr:
        if a.dtype.is_float:
            return of_floats(a, b)
        if b.sources:
            return unless_zero(b, of_indices(a, b))
        require(scalar.ne(b, 0), "a size is divided by zero")
        return of_indices(a, b)

    return divide


def _power(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_float:
        return scalar.power(a, b)
    if b.is_const and 0 <= b.value <= 8:
        return number(scalar.product([a] * b.value))
    return scalar.cast(arithmetic.power(scalar.cast(a, INT64), b), INDEX)


COMPARISONS: dict[str, Callable[..., Expr]] = {
    "eq": scalar.eq,
    "ne": scalar.ne,
    "lt": scalar.lt,
    "le": scalar.le,
    "gt": Expr.__gt__,
    "ge": Expr.__ge__,
}
_OPERATORS: dict[str, Callable[..., Expr]] = {
    **COMPARISONS,
    "add": scalar.add,
    "sub": scalar.sub,
    "mul": scalar.mul,
    "truediv": lambda a, b: scalar.cast(a, FLOAT64) / scalar.cast(b, FLOAT64),
    "floordiv": _divided(floor_quotient, arithmetic.floor_divide),
    "mod": _divided(floor_remainder, arithmetic.modulo),
    "pow": _power,
    "neg": scalar.neg,
    "pos": lambda x: x,
    "abs": scalar.absolute,
    "and_": Expr.__and__,
    "or_": Expr.__or__,
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "sym_min": scalar.minimum,
    "sym_max": scalar.maximum,
    "sym_not": lambda x: ~scalar.cast(x, BOOL),
    "sym_float": lambda x: scalar.cast(x, FLOAT64),
    "sym_int": _whole(lambda x: x),
    "_sym_sqrt": lambda x: scalar.sqrt(scalar.cast(x, FLOAT64)),
}
_MATH: dict[str, Callable[..., Expr]] = {
    "floor": _whole(scalar.floor),
    "ceil": _whole(scalar.ceil),
    "trunc": _FUNCTIONS["sym_int"],
    "sqrt": _FUNCTIONS["_sym_sqrt"],
}
_BY_MODULE = {
    "operator": _OPERATORS,
    "torch": _FUNCTIONS,
    "math": _MATH,
    "builtins": {"round": _whole(scalar.round_even)},
}
_BY_NAME = {name: function for table in _BY_MODULE.values() for name, function in table.items()}


def evaluate(name: str, *operands: Value) -> Expr:
    """A function of numbers, which are first brought to the widest of their kinds."""
    values = [number(operand) for operand in operands]
    kinds = {value.dtype for value in values}
    common = FLOAT64 if FLOAT64 in kinds else BOOL if kinds == {BOOL} and name in ("and_", "or_") else INDEX
    return _BY_NAME[name](*(scalar.cast(value, common) for value in values))


def _of_numbers(name: str, call: TorchCall, *operands: Value) -> Value:
    found = evaluate(name, *operands)
    return found.value if found.is_const else found


HANDLERS.update(
    (f"{module}::{name}", functools.partial(_of_numbers, name))
    for module, table in _BY_MODULE.items()
    for name in table
)


@handles("torch::sym_sum")
def sym_sum(call: TorchCall, *terms: Any) -> Value:
    flat: Sequence[Value] = terms[0] if isinstance(terms[0], list | tuple) else terms
    return functools.reduce(functools.partial(evaluate, "add"), flat)


@handles("torch::sym_ite")
def sym_ite(call: TorchCall, condition: Value, then: Value, otherwise: Value) -> Expr:
    return scalar.where(number(condition), number(then), number(otherwise))


@handles("sym_size.int")
def sym_size(call: TorchCall, x: Tensor, dim: int) -> Size:
    return x.shape[dim]


@handles("sym_numel")
def sym_numel(call: TorchCall, x: Tensor) -> Size:
    return x.size


@handles("_local_scalar_dense", "item")
def item(call: TorchCall, x: Tensor) -> Expr:
    return scalar.cast(x[[0] * x.rank], FLOAT64 if x.dtype.is_float else INDEX if x.dtype.is_integer else BOOL)


@handles("_assert_scalar", "_assert_async", "_assert_async.msg")
def assertion(call: TorchCall, condition: Tensor | Value, message: str = "an assertion failed") -> None:
    holds = number(item(call, condition) if isinstance(condition, Tensor) else condition, BOOL)
    require_of_data(holds, literally(message))


def require_all(holds: Tensor, message: str) -> None:
    require_of_data(reduce(MINIMUM, holds, range(holds.rank))[()], literally(message))


@handles("sym_constrain_range", "sym_constrain_range_for_size")
def constrain_range(call: TorchCall, size: Size, min: int | None, max: int | None) -> None:
    least = 0 if min is None and call.name.endswith("size") else min
    if least is not None:
        require_of_data(scalar.le(least, size), f"a number must be at least {least}")
    if max is not None:
        require_of_data(scalar.le(size, max), f"a number must be at most {max}")


@handles("_assert_tensor_metadata")
def assert_metadata(call: TorchCall, *_: Any) -> None:
    """Holds by construction: every tensor has the type that it was traced with."""
