"""Checks and converts the arguments that several operators share."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tilewright.api.symbolic.values import Value, lifted, listed
from tilewright.errors import ModelError
from tilewright.ir import graph, scalar
from tilewright.ir.expr import Expr, Size
from tilewright.operators.sizes import normalize_axes
from tilewright.operators.windows import Window

Pair = int | tuple[int, int]  # for rows and columns
Ints = int | Sequence[int]  # one for all the spatial axes, or one for each
Axes = int | Sequence[int] | None
T = TypeVar("T")


def number_beside(value: Value, beside: graph.Tensor) -> Expr:
    if not (number := lifted(value, beside.dtype)).is_const:
        raise ModelError(f"a plain number is expected, not the expression {value}")
    return scalar.cast(number, beside.dtype)


def axes_of(x: graph.Tensor, axis: Axes) -> list[int]:
    return normalize_axes(range(x.rank) if axis is None else map(operator.index, listed(axis)), x.rank)


def per_axis(value: Ints, count: int, what: str) -> list[int]:
    numbers = list(map(operator.index, listed(value)))
    if len(numbers) not in (1, count) or min(numbers) < 0:
        raise ModelError(f"{what} must be one or {count} numbers that are not negative, but is {value!r}")
    return numbers * count if len(numbers) == 1 else numbers


def windows_of(sizes: Sequence[Size], stride: Ints, padding: Ints, dilation: Ints) -> list[Window]:
    strides, dilations = per_axis(stride, len(sizes), "stride"), per_axis(dilation, len(sizes), "dilation")
    margins = per_axis(padding, len(sizes), "padding")
    return list(map(Window, sizes, strides, dilations, margins, margins))


def choice_of(value: object, options: Mapping[str | None, T], what: str) -> T:
    if not isinstance(value, str | None) or value not in options:
        raise ModelError(f"{what} must be one of {list(options)}, but is {value!r}")
    return options[value]
