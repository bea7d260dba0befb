"""Tensors made from a few numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS, bind_size, compute
from tilewright.ir.dtypes import FLOAT64, INDEX, INT64, DType
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.sizes import from_end, normalize_axis, replaced


def full(shape: Sequence[Size], value: Expr) -> Tensor:
    return compute(shape, lambda *_: value)


def arange(start: Expr, stop: Expr, step: Expr, working: DType | None = None) -> Tensor:
    """The values from `start` up to but without `stop`, computed in the type `working`."""
    dtype, stalls = start.dtype, scalar.eq(step, 0)
    if stalls.is_const and stalls:
        raise ModelError("the step of a range cannot be 0")
    start, stop, step = (scalar.cast(e, working or dtype.working) for e in (start, stop, step))
    length = scalar.where(stalls, scalar.fail("the step of a range cannot be 0", INDEX), _steps(start, stop, step))
    return compute([bind_size(length)], lambda i: scalar.cast(start + scalar.cast(i, step.dtype) * step, dtype))


def eye(rows: Size, columns: Size, diagonal: int, dtype: DType) -> Tensor:
    one, zero = scalar.const(1, dtype), scalar.const(0, dtype)
    return compute([rows, columns], lambda i, j: scalar.where(scalar.eq(j - i, diagonal), one, zero))


def one_hot(indices: Tensor, depth: Size, axis: int, off: Expr, on: Expr) -> Tensor:
    """A new axis, `on` at each index. A negative index counts from the end, and one out of range marks nothing."""
    axis = normalize_axis(axis, indices.rank + 1)

    def element(*i: Expr) -> Expr:
        hot = from_end(scalar.cast(indices[replaced(i, axis)], INDEX), depth)
        return scalar.where(scalar.eq(i[axis], hot), on, off)

    return compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element)


def _steps(start: Expr, stop: Expr, step: Expr) -> Expr:
    whole = [e for e in map(_as_index, (start, stop, step)) if e is not None]
    if len(whole) < 3:
        return _real_steps(stop - start, step)
    start, stop, step = whole
    distance = scalar.where(step > 0, stop - start, start - stop)
    return scalar.ceildiv(scalar.maximum(distance, 0), scalar.maximum(scalar.absolute(step), 1))


def _real_steps(distance: Expr, step: Expr) -> Expr:
    """The quotient takes doubles unless it is exact. Data is then divided by a routine, as a GPU may lack them."""
    is_exact = step.is_const and abs(math.frexp(step.value)[0]) == 0.5  # a power of two
    real = distance.dtype.working if is_exact else FLOAT64
    steps = scalar.ceil(scalar.cast(distance, real) / scalar.cast(step, real))
    count = scalar.cast(scalar.where(steps > 0, scalar.minimum(steps, 2 * MAX_ELEMENTS), 0), INT64)
    if is_exact or not count.sources:
        return scalar.cast(count, INDEX)
    routine = RoutineBuilder()
    routine.result((), INT64).set(count)
    return scalar.cast(routine.finish()[0][()], INDEX)


def _as_index(e: Expr) -> Expr | None:
    """`e` as an index if it is whole: models often count up to a size in floats."""
    if e.dtype.is_integer or (e.is_const and e.value.is_integer() and abs(e.value) < MAX_ELEMENTS):
        return scalar.cast(e, INDEX)
    return scalar.cast(e.args[0], INDEX) if e.op == "cast" and e.args[0].dtype.is_integer else None
