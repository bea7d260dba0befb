"""Operators that rearrange elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tilewright.api.ops.arguments import axes_of, number_beside, per_axis
from tilewright.api.symbolic.tensors import Operand, SymbolicTensor, apply
from tilewright.api.symbolic.values import Size, listed, size_of
from tilewright.errors import ModelError
from tilewright.ir import builder, graph
from tilewright.operators import (
    joining,
    padding,
    views,
)


def reshape(x: Operand, shape: Sequence[Size]) -> SymbolicTensor:
    """Returns the same elements, in row-major order, in another shape.

    Args:
        x: A tensor.
        shape: The new sizes. One may be -1, for whatever the others leave.

    Example:
        >>> ops.reshape(te.placeholder((2, 3, 4)), (2, -1)).shape
        (2, 12)
    """

    def build(t: graph.Tensor) -> graph.Tensor:
        sizes = list(map(size_of, listed(shape)))
        if -1 in sizes:
            at = sizes.index(-1)
            sizes[at] = views.missing_size(t.shape, builder.checked_shape(sizes[:at] + sizes[at + 1 :]))
        return views.reshape(t, sizes)

    return apply("reshape", build, x, uses=listed(shape))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> SymbolicTensor:
    """Returns a tensor with its axes in another order.

    Args:
        x: A tensor.
        axes: The axis of `x` that each axis of the result is. The default reverses them.

    Example:
        >>> ops.transpose(te.placeholder((2, 3, 4)), (0, 2, 1)).shape
        (2, 4, 3)
    """

    def build(t: graph.Tensor) -> graph.Tensor:
        order = list(reversed(range(t.rank))) if axes is None else axes_of(t, axes)
        return views.transpose(t, order)

    return apply("transpose", build, x)


def concat(tensors: Sequence[Operand], axis: int = 0) -> SymbolicTensor:
    """Joins tensors end to end.

    Args:
        tensors: Tensors of one type, whose shapes differ only along `axis`.
        axis: The axis to join along.

    Example:
        >>> ops.concat([te.placeholder((2, 3)), te.placeholder((2, 5))], axis=1).shape
        (2, 8)
    """
    return apply("concat", lambda *parts: joining.concat(parts, operator.index(axis)), *listed(tensors))


def pad(x: Operand, pad_width: int | Sequence[tuple[int, int]], value: float = 0) -> SymbolicTensor:
    """Surrounds a tensor with a constant.

    Args:
        x: A tensor.
        pad_width: One amount for every side, or a pair (before, after) for each axis.
        value: The constant.

    Example:
        >>> ops.pad(te.placeholder((2, 3)), [(0, 0), (1, 2)]).shape
        (2, 6)
    """

    def build(t: graph.Tensor) -> graph.Tensor:
        widths = pad_width if isinstance(pad_width, Sequence) else [(pad_width, pad_width)] * t.rank
        if len(widths) != t.rank or not all(isinstance(pair, Sequence) for pair in widths):
            raise ModelError(f"pad_width must have a pair for each of {t.rank} axes, but is {pad_width!r}")
        return padding.pad(
            t,
            [(before, after) for before, after in (per_axis(pair, 2, "pad_width") for pair in widths)],
            number_beside(value, t),
        )

    return apply("pad", build, x)
