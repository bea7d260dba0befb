"""Operators that only rearrange elements. They become strides in whatever reads them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewright.errors import ModelError
from tilewright.ir import polynomial, scalar
from tilewright.ir.builder import MAX_ELEMENTS, abbreviated, bind_size, checked_shape, compute, detached, require
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import ONE, ZERO, Expr, Shape, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.operators.sizes import (
    broadcast_read,
    broadcast_shapes,
    from_end,
    normalize_axes,
    normalize_axis,
    replaced,
    same_size,
    simplified_given,
)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = checked_shape(shape)
    if shape == x.shape:
        return x
    count = scalar.product(shape)
    require(scalar.eq(x.size, count), "cannot reshape {} elements to a shape that holds {}", x.size, count)
    source = reshape_source(x)
    if source is not None and source.shape == shape:  # with dynamic sizes, the simplifier may not see that they cancel
        return source
    runs = list(_matching_runs(x.shape, shape))

    def element(*i: Expr) -> Expr:
        return x[[j for old, new in runs for j in unflatten(flatten(i[new], shape[new]), x.shape[old])]]

    return compute(shape, element)


def reshape_source(x: Tensor) -> Tensor | None:
    """The tensor of another shape whose elements `x` holds in the same order, if `x` was made from one."""
    definition = x.node.definition
    if not isinstance(definition, Compute) or definition.is_detached or len(x.node.inputs) != 1:
        return None
    (source,) = x.node.inputs
    return source if source.shape != x.shape and definition.is_reshape else None


def missing_size(shape: Sequence[Size], given: Sequence[Size]) -> Size:
    """The size that, with those given, holds as many elements as `shape`."""
    above, below = list(shape), []
    for size in given:
        if size != 0 and size in above:
            above.remove(size)
        else:
            below.append(size)
    count, known = index(scalar.product(above)), index(scalar.product(below))
    if (quotient := polynomial.exact_quotient(count, known)) is not None:
        return as_size(quotient)
    require(known > 0, "a size cannot be inferred when the others hold no elements")
    return as_size(count // scalar.maximum(known, 1))


def completed_shape(wanted: Sequence[Expr], shape: Shape) -> list[Size]:
    """The sizes wanted of a reshape from `shape`, with the one that is -1 inferred."""
    if dynamic_axes := [axis for axis, e in enumerate(wanted) if e is index(-1)]:
        if len(dynamic_axes) > 1:
            raise ModelError(f"only one size can be -1, but the shape is {list(wanted)}")
        given = [bind_size(e) for e in wanted if e is not index(-1)]
        given.insert(dynamic_axes[0], missing_size(shape, given))
        return given
    is_dynamic = [scalar.eq(e, -1) & bool(e.sources or e.op == "select") for e in wanted]
    known = scalar.product(scalar.where(flag, ONE, e) for flag, e in zip(is_dynamic, wanted, strict=True))
    valid = scalar.le(sum(scalar.cast(flag, INDEX) for flag in is_dynamic), 1) & scalar.lt(0, known)
    rest = scalar.where(
        valid,
        scalar.floordiv(scalar.product(shape), scalar.maximum(known, 1)),
        scalar.fail("a size of -1 can be inferred only if all the others are positive", INDEX),
    )
    return [bind_size(scalar.where(flag, rest, e)) for flag, e in zip(is_dynamic, wanted, strict=True)]


def flatten_at(x: Tensor, axis: int) -> Tensor:
    """A matrix whose rows are the axes before `axis`."""
    if axis != x.rank:
        axis = normalize_axis(axis, x.rank)
    return reshape(x, [scalar.product(x.shape[:axis]), scalar.product(x.shape[axis:])])


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = normalize_axes(axes, x.rank)
    for axis in axes:
        require(scalar.eq(x.shape[axis], 1), f"axis {axis} must have size 1 to be removed, but has {{}}", x.shape[axis])
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return compute(
        [x.shape[axis] for axis in kept],
        lambda *i: x[[0 if axis in axes else i[kept.index(axis)] for axis in range(x.rank)]],
    )


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with new axes of size one, at these positions of the result."""
    rank = x.rank + len(axes)
    axes, sizes = normalize_axes(axes, rank), iter(x.shape)
    shape = [1 if axis in axes else next(sizes) for axis in range(rank)]
    return compute(shape, lambda *i: x[[j for axis, j in enumerate(i) if axis not in axes]])


def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` broadcast against a shape."""
    shape = broadcast_shapes(x.shape, shape)
    return x if shape == x.shape else compute(shape, lambda *i: broadcast_read(x, i))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = normalize_axes(order, x.rank)
    if len(order) != x.rank:
        raise ModelError(f"{order} is not a permutation of {x.rank} axes")
    if order == sorted(order):
        return x
    return compute([x.shape[axis] for axis in order], lambda *i: x[[i[order.index(axis)] for axis in range(x.rank)]])


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normalize_axis(target, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def swap_axes(x: Tensor, a: int, b: int) -> Tensor:
    a, b = normalize_axis(a, x.rank), normalize_axis(b, x.rank)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


class Span(NamedTuple):
    """`length` positions along an axis, `step` apart."""

    first: Size
    length: Size
    step: Size = 1


def take_spans(x: Tensor, spans: Mapping[int, Span]) -> Tensor:
    """The part of `x` in a span of each of some axes. The spans must lie inside it."""
    whole = [Span(0, size) for size in x.shape]
    chosen = [spans.get(axis, span) for axis, span in enumerate(whole)]
    if chosen == whole:
        return x
    return compute(
        [span.length for span in chosen],
        lambda *i: x[[j * span.step + span.first for j, span in zip(i, chosen, strict=True)]],
    )


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return take_spans(x, {axis: Span(x.shape[axis] - 1, x.shape[axis], -1) for axis in normalize_axes(axes, x.rank)})


def slice_span(size: Size, start: Size, stop: Size, step: Size = 1) -> Span:
    """What start:stop:step selects of `size` elements. A negative bound counts from the end, and bounds are clamped."""
    stride = scalar.clamp(index(step), -MAX_ELEMENTS, MAX_ELEMENTS)  # so that nothing below overflows
    if stride is ZERO:
        raise ModelError("the step of a slice cannot be 0")
    forward, last = stride > 0, index(size) - 1
    first = scalar.where(forward, _bound(start, size, 0, size), _bound(start, size, 0, last))
    distance = scalar.where(forward, _bound(stop, size, 0, size) - first, first - _bound(stop, size, -1, last))
    length = scalar.ceildiv(scalar.maximum(distance, 0), scalar.maximum(scalar.absolute(stride), 1))
    length = scalar.where(scalar.eq(stride, 0), scalar.fail("the step of a slice cannot be 0", INDEX), length)
    first, length = simplified_given(size, first), simplified_given(size, length)
    return Span(
        bind_size(scalar.maximum(first, 0)) if first.sources else as_size(first), bind_size(length), as_size(stride)
    )


def sized_span(size: Size, start: Size, given_length: Expr) -> Span:
    """So many of `size` elements, from a start. A length of -1 runs to the end."""
    length = bind_size(scalar.where(scalar.eq(given_length, -1), index(size) - start, given_length))
    fits = scalar.le(start, size) & scalar.le(length, size - start)
    require(fits, "{} elements from position {} do not fit in an axis of {}", length, start, size)
    return Span(start, length)


def slice_at(x: Tensor, axis: int, position: Size) -> Tensor:
    """`x` at a position along an axis, which must be in range."""
    return compute(replaced(x.shape, axis), lambda *i: x[[*i[:axis], position, *i[axis:]]])


def split(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    firsts: list[Size] = []
    end: Size = 0
    for length in lengths:
        firsts.append(end)
        end = abbreviated(end + length)
    same_size(end, x.shape[axis], "the sum of the parts and the size of the axis")
    return [take_spans(x, {axis: Span(first, length)}) for first, length in zip(firsts, lengths, strict=True)]


def _bound(position: Size, size: Size, lowest: Size, highest: Size) -> Expr:
    position = index(position)
    if position.lo >= MAX_ELEMENTS:  # how exporters say "to the end"
        return index(highest)
    if position.hi <= -MAX_ELEMENTS:
        return scalar.minimum(lowest, highest)
    return scalar.clamp(from_end(position, size), lowest, highest)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes into the shortest runs of axes that hold equally many elements, to keep indices simple."""
    a = b = 0
    if 0 not in old:
        for stop in range(1, len(old)):
            count = scalar.product(old[a:stop])
            end = next((end for end in range(b, len(new) + 1) if scalar.product(new[b:end]) == count), None)
            if end is not None:
                yield slice(a, stop), slice(b, end)
                a, b = stop, end
    yield slice(a, len(old)), slice(b, len(new))


def stop_gradient(x: Tensor) -> Tensor:
    return detached(compute(x.shape, lambda *i: x[i])) if x.dtype.is_float else x
