"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, reduce_axis
from tilewright.ir.expr import ZERO, Expr
from tilewright.ir.graph import Tensor
from tilewright.ops.elementwise import cast, elementwise
from tilewright.ops.sizes import normalize_axes


def reduce(
    combiner: str, x: Tensor, axes: Sequence[int], keep: bool = False, of: Callable[[Expr], Expr] = lambda v: v
) -> Tensor:
    """`of(x)` combined by "add", "mul", "min" or "max". With `keep`, the axes stay, with size one."""
    over = {axis: reduce_axis(x.shape[axis]) for axis in sorted(normalize_axes(axes, x.rank))}

    def element(*i: Expr) -> Expr:
        rest = iter(j for axis, j in enumerate(i) if not (keep and axis in over))
        at = [over[axis] if axis in over else next(rest, ZERO) for axis in range(x.rank)]
        return builder.reduce(combiner, of(x[at]), list(over.values()))

    return compute([1 if axis in over else n for axis, n in enumerate(x.shape) if keep or axis not in over], element)


def mean(x: Tensor, axes: Sequence[int], keep: bool = False, of: Callable[[Expr], Expr] = lambda v: v) -> Tensor:
    sums = reduce("add", cast(x, x.dtype.working), axes, keep, of)
    count = scalar.cast(scalar.product(x.shape[axis] for axis in axes), sums.dtype)
    return elementwise(lambda v: scalar.cast(v / count, x.dtype), sums)
