"""What an edge of a TensorFlow graph may carry, and how each becomes plain tensors to enter a branch or a loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.errors import UnsupportedError
from tilewright.ir import scalar
from tilewright.ir.dtypes import BY_NAME, FLOAT32, FLOAT64, DType
from tilewright.ir.expr import Shape, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.complex_numbers import Complex
from tilewright.operators.creation import full

COMPLEX_PARTS = {"complex64": FLOAT32, "complex128": FLOAT64}


def element_type(name: str) -> DType:
    if name not in BY_NAME:
        raise UnsupportedError(f"elements of type {name} are not supported")
    return BY_NAME[name]


def zeros(shape: Sequence[Size], dtype: DType) -> Tensor:
    """For strings, these are empty ones."""
    return full(shape, scalar.const(0, dtype))


@dataclass(frozen=True)
class TensorList:
    """A TensorList or TensorArray, as one tensor with a row for each item. An item that was never set is zero."""

    items: Tensor
    is_blank: bool = False  # no item is set and their shape is unknown, so `items` has just the first axis
    grows: bool = False  # to take an item past its end

    @staticmethod
    def blank(length: Size, dtype: DType) -> TensorList:
        return TensorList(zeros([length], dtype), is_blank=True)

    @property
    def length(self) -> Size:
        return self.items.shape[0]

    @property
    def item_shape(self) -> Shape:
        return self.items.shape[1:]

    def shaped(self, item_shape: Sequence[Size]) -> TensorList:
        """Returns the list with this shape of item, if it has none yet."""
        if not self.is_blank:
            return self
        return replace(self, items=zeros([self.length, *item_shape], self.items.dtype), is_blank=False)


@dataclass(frozen=True)
class Packed:
    """A variant that holds a ragged tensor, or a list or vector of such, as the rows of one more level."""

    parts: tuple[Tensor, ...]  # the splits of each level, and then the values
    length: Size | None  # of a list or vector

    @property
    def is_blank(self) -> bool:
        return not self.parts

    @property
    def item_shape(self) -> Shape:
        """The axes of the values that are not ragged."""
        return self.parts[-1].shape[1:]

    def shaped_like(self, model: Packed) -> Packed:
        """Returns a blank list as an empty one with the levels and values of another."""
        if not self.is_blank:
            return self
        *levels, values = model.parts
        empty_levels = (zeros([1], splits.dtype) for splits in levels)
        return replace(self, parts=(*empty_levels, zeros([0, *model.item_shape], values.dtype)))


TfValue: TypeAlias = Tensor | Complex | TensorList | Packed


def flattened(values: Iterable[TfValue]) -> list[Tensor]:
    tensors = []
    for value in values:
        match value:
            case Complex():
                tensors += [value.real, value.imaginary]
            case TensorList():
                tensors.append(value.items)
            case Packed():
                tensors += value.parts
            case _:
                tensors.append(value)
    return tensors


def rebuilt(patterns: Iterable[TfValue], tensors: Iterable[Tensor]) -> list[TfValue]:
    """The inverse of `flattened`, for values of the same kinds as the `patterns`."""
    rest = iter(tensors)
    values: list[TfValue] = []
    for pattern in patterns:
        match pattern:
            case Complex():
                values.append(Complex(next(rest), next(rest)))
            case TensorList():
                values.append(replace(pattern, items=next(rest)))
            case Packed():
                values.append(replace(pattern, parts=tuple(next(rest) for _ in pattern.parts)))
            case _:
                values.append(next(rest))
    return values
