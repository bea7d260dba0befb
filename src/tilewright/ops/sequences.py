"""Sequences of tensors, kept as plain tensors so that the graph needs no type for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import builder, scalar
from tilewright.ir.builder import bind_size, compute, literal, reduce_axis, require, scatter, total
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import INDEX, INT64, DType
from tilewright.ir.expr import Expr, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.ir.routine import RoutineBuilder
from tilewright.ops import joining, views
from tilewright.ops.joining import concat
from tilewright.ops.sizes import from_end, normalize_axis, require_rank
from tilewright.ops.views import reshape, slice_at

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


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known at compile time."""

    items: tuple[Tensor, ...]
    dtype: DType

    def __post_init__(self) -> None:
        for item in self.items:
            _require_type(item, self.dtype)

    @property
    def length(self) -> Size:
        return len(self.items)

    @property
    def outlines(self) -> tuple[Outline, ...]:
        return tuple(outline(item.shape) for item in self.items)


@dataclass(frozen=True)
class Packed:
    """A sequence of any length, laid out as `Port` describes."""

    elements: Tensor
    shapes: Tensor
    outlines: tuple[Outline, ...]  # one for each rank that an item may have; none if the sequence is surely empty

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
    if isinstance(sequence, Listed):
        rows = [size for item in sequence.items for size in (*item.shape, *[-1] * (width - item.rank))]
        vectors = [reshape(item, [item.size]) for item in sequence.items] or [literal([], dtype=sequence.dtype)]
        return Packed(concat(vectors, 0), literal(rows, (len(sequence.items), width)), outlines)
    shapes = old = sequence.shapes
    if old.shape[1] != width:
        shapes = compute((sequence.length, width), lambda n, axis: scalar.where(axis < old.shape[1], old[n, axis], -1))
    return Packed(sequence.elements, shapes, outlines)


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
        return replace(sequence, items=(*sequence.items[:at], item, *sequence.items[at:]))
    old = pack(sequence, [outline(item.shape)])
    new = pack(Listed((item,), item.dtype), old.outlines)
    elements = _spliced(old.elements, _offset(old, at), new.elements)
    return Packed(elements, _spliced(old.shapes, at, new.shapes), old.outlines)


def erase(sequence: TensorSequence, position: Expr) -> TensorSequence:
    at = _checked_position(position, sequence.length, sequence.length)
    if isinstance(sequence, Listed) and isinstance(at, int):
        return replace(sequence, items=sequence.items[:at] + sequence.items[at + 1 :])
    old = pack(sequence)
    elements = _without(old.elements, _offset(old, at), bind_size(_item_sizes(old)[at]))
    return Packed(elements, _without(old.shapes, at, 1), old.outlines)


def split_evenly(x: Tensor, axis: int, chunk: Size) -> TensorSequence:
    """Parts of `chunk` along the axis. The last may be shorter."""
    require(scalar.lt(0, chunk), "the length of the parts must be positive, but is {}", chunk)
    size = x.shape[axis := normalize_axis(axis, x.rank)]
    count = as_size(scalar.ceildiv(size, chunk))
    if isinstance(count, int) and count <= MAX_LISTED:
        return _listed_parts(x, axis, [as_size(scalar.minimum(chunk, size - n * chunk)) for n in range(count)])
    return _packed_parts(x, axis, compute((count,), lambda n: scalar.minimum(chunk, size - n * chunk)))


def split(x: Tensor, axis: int, lengths: Tensor) -> TensorSequence:
    require_rank(lengths, "the lengths of the parts", 1, 1)
    size, (count,) = x.shape[axis := normalize_axis(axis, x.rank)], lengths.shape
    k = reduce_axis(count)
    length = scalar.cast(lengths[k], INDEX)
    excess = scalar.where(scalar.within(length, size + 1), length, size + 1)  # so that no bad length can cancel
    covered = compute((), lambda: total(excess, [k]))
    message = "the lengths of the parts must not be negative, and must add up to {}"
    require_of_data(scalar.eq(scalar.cast(covered[()], INDEX), size), message, size)
    if isinstance(count, int) and count <= MAX_LISTED:
        return _listed_parts(x, axis, [bind_size(lengths[n]) for n in range(count)])
    return _packed_parts(x, axis, lengths)


def unstack(x: Tensor, axis: int) -> TensorSequence:
    """The slices along an axis, which they lose."""
    count = x.shape[axis := normalize_axis(axis, x.rank)]
    if isinstance(count, int) and count <= MAX_LISTED:
        return Listed(tuple(slice_at(x, axis, n) for n in range(count)), x.dtype)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    rows = compute((count, *shape), lambda n, *i: x[[*i[:axis], n, *i[axis:]]])
    sizes = literal(shape)
    return Packed(reshape(rows, [x.size]), compute((count, len(shape)), lambda _, a: sizes[a]), (outline(shape),))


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
    shape, k = _shared_shape(sequence, axis), reduce_axis(sequence.length)
    lengths = slice_at(sequence.shapes, 1, axis)
    shape[axis] = bind_size(total(lengths[k], [k]))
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


def _listed_parts(x: Tensor, axis: int, lengths: Sequence[Size]) -> Listed:
    return Listed(tuple(views.split(x, axis, lengths)), x.dtype)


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
    shapes, n = sequence.shapes, reduce_axis(sequence.length)
    for axis, size in enumerate(_only_outline(sequence)):
        if size is None and axis != free_axis:
            others = bind_size(total(scalar.cast(scalar.ne(shapes[n, axis], shapes[0, axis]), INT64), [n]))
            require(scalar.eq(others, 0), f"{{}} of the items differ from the first in size on axis {axis}", others)
    return _item_shape(sequence, 0)


def _item_sizes(sequence: Packed) -> Tensor:
    axis = reduce_axis(sequence.shapes.shape[1])
    return compute(
        [sequence.length], lambda n: builder.reduce("mul", scalar.absolute(sequence.shapes[n, axis]), [axis])
    )


def _offset(sequence: Packed, at: Size) -> Size:
    """Where the elements of an item start."""
    if at == sequence.length:
        return sequence.elements.size
    if len(sequence.outlines) == 1 and None not in sequence.outlines[0]:
        return at * scalar.product(size or 0 for size in sequence.outlines[0])
    n = reduce_axis(at)
    return 0 if at == 0 else bind_size(total(_item_sizes(sequence)[n], [n]))


def _spliced(x: Tensor, at: Size, rows: Tensor) -> Tensor:
    """`x` with some rows put in along its first axis."""
    if at == x.shape[0]:
        return concat([x, rows], 0)
    count = rows.shape[0]

    def element(n: Expr, *i: Expr) -> Expr:
        old = scalar.where(n < at, n, n - count)
        return scalar.where(scalar.within(n - at, count), rows[[n - at, *i]], x[[old, *i]])

    return compute((x.shape[0] + count, *x.shape[1:]), element)


def _without(x: Tensor, at: Size, count: Size) -> Tensor:
    """`x` with some rows of its first axis taken out."""
    return compute((index(x.shape[0]) - count, *x.shape[1:]), lambda n, *i: x[[scalar.where(n < at, n, n + count), *i]])
