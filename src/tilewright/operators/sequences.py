"""Sequences of tensors, kept as plain tensors so that the graph needs no type for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import builder, scalar
from tilewright.ir.builder import bind_size, compute, literal, reduce_axis, require, scatter, total
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import INDEX, INT64, DType
from tilewright.ir.expr import Expr, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.ir.reducer import PRODUCT, SUM
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators import joining, views
from tilewright.operators.cumulative import cumulative
from tilewright.operators.joining import concat
from tilewright.operators.sizes import from_end, normalize_axis, require_rank
from tilewright.operators.views import reshape, slice_at

MAX_LISTED = 256  # a split into more parts is packed, to keep the graph small

Outline: TypeAlias = tuple[int | None, ...]  # a shape, with None for each size that is not a fixed number


def outline(shape: Sequence[Size | str | None]) -> Outline:
    return tuple(size if isinstance(size, int) else None for size in shape)


def common_outline(a: Outline, b: Outline) -> Outline:
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def by_rank(outlines: Iterable[Outline]) -> tuple[Outline, ...]:
    """What the outlines of each rank have in common, lowest rank first."""
    found: dict[int, Outline] = {}
    for one in outlines:
        found[len(one)] = common_outline(found.get(len(one), one), one)
    return tuple(found[rank] for rank in sorted(found))


def fixed_item_size(outlines: Sequence[Outline]) -> int | None:
    """The number of elements in each item of a packed sequence, if its outlines settle that."""
    if len(outlines) > 1 or any(None in one for one in outlines):
        return None
    return math.prod(size or 0 for one in outlines for size in one)


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known at compile time."""

    items: tuple[Tensor, ...]
    dtype: DType
    packed: Packed | None = None  # the same items, if it costs little to build them so: a loop then need not pack them

    def __post_init__(self) -> None:
        for item in self.items:
            _require_type(item, self.dtype)

    @property
    def length(self) -> Size:
        return len(self.items)

    @property
    def outlines(self) -> tuple[Outline, ...]:
        return tuple(outline(item.shape) for item in self.items)


class Packed:
    """A sequence of any length, laid out as `Port` describes.

    `outlines` has one for each rank that an item may have, and none if the sequence is surely empty. `ends` says where
    the elements of each item end, so that finding an item takes constant time. By default it follows from `shapes`.
    """

    def __init__(
        self, elements: Tensor, shapes: Tensor, outlines: tuple[Outline, ...], ends: Tensor | None = None
    ) -> None:
        self.elements, self.shapes, self.outlines = elements, shapes, outlines
        if (size := fixed_item_size(outlines)) is not None:
            ends = compute([self.length], lambda n: (n + 1) * size)
        self.ends = ends or cumulative(SUM, _item_sizes(shapes), 0)

    @property
    def dtype(self) -> DType:
        return self.elements.dtype

    @property
    def length(self) -> Size:
        return self.shapes.shape[0]


TensorSequence: TypeAlias = Listed | Packed


def pack(sequence: TensorSequence, others: Sequence[Outline] = ()) -> Packed:
    """The packed form, with room for items of some `others` outlines."""
    outlines = by_rank([*sequence.outlines, *others])
    width = max(map(len, outlines), default=0)
    if isinstance(sequence, Listed) and sequence.packed:
        sequence = sequence.packed
    if isinstance(sequence, Listed):
        rows = [size for item in sequence.items for size in (*item.shape, *[-1] * (width - item.rank))]
        vectors = [reshape(item, [item.size]) for item in sequence.items] or [literal([], dtype=sequence.dtype)]
        return Packed(concat(vectors, 0), literal(rows, (len(sequence.items), width)), outlines)
    shapes = old = sequence.shapes
    if old.shape[1] != width:
        shapes = compute((sequence.length, width), lambda n, axis: scalar.where(axis < old.shape[1], old[n, axis], -1))
    return Packed(sequence.elements, shapes, outlines, sequence.ends)


def item_at(sequence: TensorSequence, position: Expr) -> Tensor:
    at = _checked_position(position, sequence.length, sequence.length)
    if isinstance(sequence, Listed) and isinstance(at, int):
        return sequence.items[at]
    packed = pack(sequence)
    shape, start = _item_shape(packed, at), _offset(packed, at)
    return compute(shape, lambda *i: packed.elements[start + flatten(i, shape)])


def insert(sequence: TensorSequence, item: Tensor, position: Expr | None = None) -> TensorSequence:
    """The sequence with `item` before `position`, or at its end."""
    _require_type(item, sequence.dtype)
    at = sequence.length if position is None else _checked_position(position, sequence.length, sequence.length + 1)
    if isinstance(sequence, Listed) and isinstance(at, int):
        return Listed((*sequence.items[:at], item, *sequence.items[at:]), sequence.dtype)
    old = pack(sequence, [outline(item.shape)])
    new = pack(Listed((item,), item.dtype), old.outlines)
    elements = _spliced(old.elements, _offset(old, at), new.elements)

    def end(n: Expr) -> Expr:
        return scalar.where(n < at, old.ends[n], _start(old, n) + scalar.cast(item.size, INT64))

    ends = concat([old.ends, literal([elements.size])], 0) if at == old.length else compute([old.length + 1], end)
    return Packed(elements, _spliced(old.shapes, at, new.shapes), old.outlines, ends)


def erase(sequence: TensorSequence, position: Expr) -> TensorSequence:
    at = _checked_position(position, sequence.length, sequence.length)
    if isinstance(sequence, Listed) and isinstance(at, int):
        return Listed(sequence.items[:at] + sequence.items[at + 1 :], sequence.dtype)
    old = pack(sequence)
    start = _offset(old, at)
    size = as_size(index(_offset(old, at + 1)) - start)
    ends = compute(
        [index(old.length) - 1], lambda n: scalar.where(n < at, old.ends[n], old.ends[n + 1] - scalar.cast(size, INT64))
    )
    return Packed(_without(old.elements, start, size), _without(old.shapes, at, 1), old.outlines, ends)


def split_evenly(x: Tensor, axis: int, chunk: Size) -> TensorSequence:
    """Parts of `chunk` along the axis. The last may be shorter."""
    require(scalar.lt(0, chunk), "the length of the parts must be positive, but is {}", chunk)
    size = x.shape[axis := normalize_axis(axis, x.rank)]
    count = as_size(scalar.ceildiv(size, chunk))
    packed = _packed_parts(x, axis, compute((count,), lambda n: scalar.minimum(chunk, size - n * chunk)))
    if isinstance(count, int) and count <= MAX_LISTED:
        lengths = [as_size(scalar.minimum(chunk, size - n * chunk)) for n in range(count)]
        return Listed(tuple(views.split(x, axis, lengths)), x.dtype, packed)
    return packed


def split(x: Tensor, axis: int, lengths: Tensor) -> TensorSequence:
    require_rank(lengths, "the lengths of the parts", 1, 1)
    size, (count,) = x.shape[axis := normalize_axis(axis, x.rank)], lengths.shape
    k = reduce_axis(count)
    length = scalar.cast(lengths[k], INDEX)
    excess = scalar.where(scalar.within(length, size + 1), length, size + 1)  # so that no bad length can cancel
    covered = compute((), lambda: total(excess, [k]))
    message = "the lengths of the parts must not be negative, and must add up to {}"
    require_of_data(scalar.eq(scalar.cast(covered[()], INDEX), size), message, size)
    packed = _packed_parts(x, axis, lengths)
    if isinstance(count, int) and count <= MAX_LISTED:
        return Listed(tuple(views.split(x, axis, [bind_size(lengths[n]) for n in range(count)])), x.dtype, packed)
    return packed


def unstack(x: Tensor, axis: int) -> TensorSequence:
    """The slices along an axis, which they lose."""
    count = x.shape[axis := normalize_axis(axis, x.rank)]
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    rows = compute((count, *shape), lambda n, *i: x[[*i[:axis], n, *i[axis:]]])
    sizes = literal(shape)
    shapes = compute((count, len(shape)), lambda _, a: sizes[a])
    ends = compute([count], lambda n: (n + 1) * scalar.product(shape))
    packed = Packed(reshape(rows, [x.size]), shapes, (outline(shape),), ends)
    if isinstance(count, int) and count <= MAX_LISTED:
        return Listed(tuple(slice_at(x, axis, n) for n in range(count)), x.dtype, packed)
    return packed


def stack(sequence: TensorSequence, axis: int) -> Tensor:
    """The items along a new axis."""
    _require_items(sequence)
    if isinstance(sequence, Listed):
        return joining.stack(sequence.items, axis)
    shape = _shared_shape(sequence, None)
    axis = normalize_axis(axis, len(shape) + 1)

    def element(*i: Expr) -> Expr:
        return sequence.elements[flatten([i[axis], *i[:axis], *i[axis + 1 :]], [sequence.length, *shape])]

    return compute((*shape[:axis], sequence.length, *shape[axis:]), element)


def concatenate(sequence: TensorSequence, axis: int) -> Tensor:
    _require_items(sequence)
    if isinstance(sequence, Listed):
        return concat(sequence.items, axis)
    axis = normalize_axis(axis, len(_only_outline(sequence)))
    shape, lengths = _shared_shape(sequence, axis), slice_at(sequence.shapes, 1, axis)
    shape[axis] = _sum_over_items(lengths)
    parts = _Parts(shape, axis, lengths)
    return compute(shape, lambda *i: sequence.elements[parts.offset(i)])


class _Parts:
    """Says where the elements of a tensor lie when its parts along an axis are packed one after another."""

    def __init__(self, shape: Sequence[Size], axis: int, lengths: Tensor) -> None:
        self._shape, self._axis = shape, axis
        r = RoutineBuilder()
        starts, spans = r.result([shape[axis]], INT64), r.result([shape[axis]], INT64)
        start = r.variable(0)
        with r.loop(lengths.shape[0]) as part:
            length = r.let(scalar.cast(lengths[part], INDEX))
            with r.loop(length) as n:
                starts[start.value + n], spans[start.value + n] = start.value, length
            start.set(start.value + length)
        self._starts, self._spans = r.finish()

    def offset(self, i: Sequence[Expr]) -> Expr:
        before, after = self._shape[: self._axis], self._shape[self._axis + 1 :]
        start, span = (scalar.cast(table[i[self._axis]], INDEX) for table in (self._starts, self._spans))
        row = start * scalar.product(before) + flatten(i[: self._axis], before) * span + i[self._axis] - start
        return row * scalar.product(after) + flatten(i[self._axis + 1 :], after)


def _packed_parts(x: Tensor, axis: int, lengths: Tensor) -> Packed:
    elements = reshape(x, [x.size])
    if scalar.product(x.shape[:axis]) != 1:
        parts = _Parts(x.shape, axis, lengths)
        elements = scatter(elements, x.shape, lambda *i: ([parts.offset(i)], x[i], True))
    sizes = literal(x.shape)
    shapes = compute(
        (lengths.shape[0], x.rank),
        lambda n, a: scalar.where(scalar.eq(a, axis), scalar.cast(lengths[n], INT64), sizes[a]),
    )
    return Packed(elements, shapes, (outline([*x.shape[:axis], None, *x.shape[axis + 1 :]]),))


def _require_type(item: Tensor, dtype: DType) -> None:
    if item.dtype is not dtype:
        raise ModelError(f"a sequence of {dtype} cannot hold a tensor of {item.dtype}")


def _require_items(sequence: TensorSequence) -> None:
    require(scalar.lt(0, sequence.length), "the sequence is empty")


def _checked_position(position: Expr, length: Size, choices: Size) -> Size:
    """A position below `choices`. A negative one counts back from `length`."""
    at = from_end(position, length)
    if at.sources:
        require_of_data(scalar.within(at, choices), "the position is out of range for a sequence of {}", length)
    else:
        require(scalar.within(at, choices), "position {} is out of range for a sequence of {}", position, length)
    return bind_size(at)


def _only_outline(sequence: Packed) -> Outline:
    if not sequence.outlines:
        raise ModelError("the sequence is empty")
    if len(sequence.outlines) > 1:
        ranks = " or ".join(str(len(one)) for one in sequence.outlines)
        raise UnsupportedError(f"an item of the sequence may have rank {ranks}, which is known only at run time")
    return sequence.outlines[0]


def _item_shape(sequence: Packed, at: Size) -> list[Size]:
    sizes = enumerate(_only_outline(sequence))
    return [bind_size(sequence.shapes[at, axis]) if size is None else size for axis, size in sizes]


def _shared_shape(sequence: Packed, free_axis: int | None) -> list[Size]:
    """The shape of the first item, which the others must share except along one axis."""
    shapes = sequence.shapes

    def differs(axis: int, n: Expr) -> Expr:
        return scalar.cast(scalar.ne(shapes[n, axis], shapes[0, axis]), INT64)

    for axis, size in enumerate(_only_outline(sequence)):
        if size is None and axis != free_axis:
            others = _sum_over_items(compute([sequence.length], functools.partial(differs, axis)))
            require(scalar.eq(others, 0), f"{{}} of the items differ from the first in size on axis {axis}", others)
    return _item_shape(sequence, 0)


def _sum_over_items(values: Tensor) -> Size:
    """The sum of a number for each item of a sequence that is not empty.

    The partial sums are stored, so that a sequence too long for any memory is refused before its items are counted.
    """
    return bind_size(cumulative(SUM, values, 0)[values.shape[0] - 1])


def _item_sizes(shapes: Tensor) -> Tensor:
    axis = reduce_axis(shapes.shape[1])
    return compute(shapes.shape[:1], lambda n: builder.reduce(PRODUCT, scalar.absolute(shapes[n, axis]), [axis]))


def _start(sequence: Packed, at: Size) -> Expr:
    """Where the elements of an item start, as an int64. The position may be the sequence's length."""
    return scalar.where(scalar.lt(0, at), sequence.ends[at - 1], 0)


def _offset(sequence: Packed, at: Size) -> Size:
    """Where the elements of an item start, as a size."""
    if at == sequence.length:
        return sequence.elements.size
    if (size := fixed_item_size(sequence.outlines)) is not None:
        return as_size(index(at) * size)
    return bind_size(_start(sequence, at))


def _spliced(x: Tensor, at: Size, rows: Tensor) -> Tensor:
    """`x` with some rows put in along its first axis."""
    if at == x.shape[0]:
        return concat([x, rows], 0)
    count = rows.shape[0]

    def element(n: Expr, *i: Expr) -> Expr:
        later = scalar.where(n < at + count, rows[[n - at, *i]], x[[n - count, *i]])
        return scalar.where(n < at, x[[n, *i]], later)

    return compute((x.shape[0] + count, *x.shape[1:]), element)


def _without(x: Tensor, at: Size, count: Size) -> Tensor:
    """`x` with some rows of its first axis taken out."""
    shape = (index(x.shape[0]) - count, *x.shape[1:])
    return compute(shape, lambda n, *i: scalar.where(n < at, x[[n, *i]], x[[n + count, *i]]))
