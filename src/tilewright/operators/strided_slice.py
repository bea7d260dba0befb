"""Python's basic indexing, such as `x[1, ..., None, ::-2]`, as TensorFlow encodes it in three lists and five masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS, bind_size, compute, require, scatter
from tilewright.ir.expr import TRUE, Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import broadcast_read, from_end, require_broadcasts_to
from tilewright.operators.views import Span, reshape, slice_span, take_spans


class SliceMasks(NamedTuple):
    """Bit n of each mask is about entry n of the subscript."""

    begin: int = 0  # its start is left out
    end: int = 0  # its stop is left out
    ellipsis: int = 0
    new_axis: int = 0
    shrink_axis: int = 0  # it is one position, and the axis goes


class Subscript(NamedTuple):
    starts: Sequence[Expr]
    stops: Sequence[Expr]
    steps: Sequence[Expr]
    masks: SliceMasks


def strided_slice(x: Tensor, subscript: Subscript) -> Tensor:
    spans, shape = _selection(x.shape, subscript)
    return reshape(take_spans(x, dict(enumerate(spans))), shape)


def assign_strided_slice(x: Tensor, subscript: Subscript, values: Tensor) -> Tensor:
    """Returns `x` after `x[subscript] = values`."""
    spans, shape = _selection(x.shape, subscript)
    require_broadcasts_to(values, shape, "the values")
    lengths = [span.length for span in spans]
    updates = reshape(compute(shape, lambda *i: broadcast_read(values, i)), lengths)

    def update(*i: Expr) -> tuple[list[Expr], Expr, Expr]:
        return [j * span.step + span.first for j, span in zip(i, spans, strict=True)], updates[i], TRUE

    return scatter(x, lengths, update)


def _selection(sizes: Sequence[Size], subscript: Subscript) -> tuple[list[Span], list[Size]]:
    """Returns the span that is selected of each axis, and the shape of the result."""
    starts, stops, steps, masks = subscript
    if not len(starts) == len(stops) == len(steps):
        raise ModelError(f"a slice has {len(starts)} starts, {len(stops)} stops and {len(steps)} steps")
    if masks.ellipsis.bit_count() > 1:
        raise ModelError("a slice can have only one ellipsis")
    indexing = [n for n in range(len(starts)) if not _has_bit(masks.ellipsis | masks.new_axis, n)]
    if len(indexing) > len(sizes):
        raise ModelError(f"a slice has {len(indexing)} indices for {len(sizes)} axes")
    spans: list[Span] = []
    shape: list[Size] = []

    def take_whole(count: int) -> None:
        whole = sizes[len(spans) : len(spans) + count]
        spans.extend(Span(0, size) for size in whole)
        shape.extend(whole)

    for n, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if _has_bit(masks.ellipsis, n):
            take_whole(len(sizes) - len(indexing))
        elif _has_bit(masks.new_axis, n):
            shape.append(1)
        elif _has_bit(masks.shrink_axis, n):
            spans.append(Span(_position(start, sizes[len(spans)]), 1))
        else:
            first = None if _has_bit(masks.begin, n) else start
            last = None if _has_bit(masks.end, n) else stop
            spans.append(_span(sizes[len(spans)], first, last, step))
            shape.append(spans[-1].length)
    take_whole(len(sizes) - len(spans))
    return spans, shape


def _has_bit(mask: int, position: int) -> bool:
    return bool(mask >> position & 1)


def _position(given: Expr, size: Size) -> Size:
    position = from_end(given, size)
    if not position.sources:
        require(scalar.within(position, size), "the index {} is out of range for an axis of size {}", given, size)
        return bind_size(position)
    failure = scalar.fail(f"an index is out of range for an axis of size {size}", position.dtype)
    return bind_size(scalar.where(scalar.within(position, size), position, failure))


def _span(size: Size, start: Expr | None, stop: Expr | None, step: Expr) -> Span:
    far_end = scalar.where(step > 0, index(MAX_ELEMENTS), -MAX_ELEMENTS)
    stop = far_end if stop is None else stop
    if start is None:
        return slice_span(size, -far_end, stop, step)
    # A backward slice that starts before the first element is empty. `slice_span` would move it to that element.
    return slice_span(size, start, scalar.where((step < 0) & (start + size < 0), 0, stop), step)
