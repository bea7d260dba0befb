"""Operators that rearrange, join and pad. A view is a value like any other here, as the graph is functional."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, axes_in, handles, number, shape_of, size_of
from tilewright.frontends.torch.conversion import converted
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS, compute, require
from tilewright.ir.expr import Expr, Size, Value, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.operators import padding, rearranging, views
from tilewright.operators.conversion import reinterpret
from tilewright.operators.elementwise import cast
from tilewright.operators.gathering import checked
from tilewright.operators.joining import concat
from tilewright.operators.sizes import from_end, normalize_axes, normalize_axis, replaced
from tilewright.operators.views import Span


@handles("alias", "clone", "lift_fresh_copy", "_to_copy", "prims::convert_element_type")
def same(call: TorchCall, x: Tensor, *_: Any) -> Tensor:
    return x


@handles("detach")
def detach(call: TorchCall, x: Tensor) -> Tensor:
    return views.stop_gradient(x)


@handles("copy")
def copy(call: TorchCall, x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return views.expand(source, x.shape)


@handles("view", "_unsafe_view")
def view(call: TorchCall, x: Tensor, shape: Sequence[Size]) -> Tensor:
    sizes = shape_of(shape)
    if -1 in sizes:
        sizes[sizes.index(-1)] = views.missing_size(x.shape, [size for size in sizes if size != -1])
    return views.reshape(x, sizes)


@handles("view.dtype")
def view_as_type(call: TorchCall, x: Tensor, dtype: Any) -> Tensor:
    return reinterpret(x, call.dtype)


@handles("expand")
def expand(call: TorchCall, x: Tensor, shape: Sequence[Size], implicit: bool) -> Tensor:
    return views.expand(x, [1 if size == -1 else size for size in shape_of(shape)])


@handles("permute")
def permute(call: TorchCall, x: Tensor, dims: Sequence[int]) -> Tensor:
    return views.transpose(x, dims)


@handles("transpose.int", "t")
def swap_axes(call: TorchCall, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    return views.swap_axes(x, a, b) if x.rank else x


@handles("unsqueeze")
def unsqueeze(call: TorchCall, x: Tensor, dim: int) -> Tensor:
    return views.unsqueeze(x, [dim])


@handles("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(call: TorchCall, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """An axis of symbolic size stays, as it did in the trace."""
    return x if dims == [] else views.squeeze(x, [axis for axis in axes_in(x, dims) if x.shape[axis] == 1])


def _span(size: Size, start: Size | None, end: Size | None, step: Size) -> Span:
    return views.slice_span(size, 0 if start is None else start, MAX_ELEMENTS if end is None else end, size_of(step))


@handles("slice.Tensor")
def slice_(call: TorchCall, x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    axis = normalize_axis(dim, x.rank)
    return views.take_spans(x, {axis: _span(x.shape[axis], start, end, step)})


def _position(x: Tensor, axis: int, given: Size) -> Size:
    size = x.shape[axis]
    at = from_end(index(given), size)
    if at.sources:
        return size_of(checked(scalar.within(at, size), at, [size]))
    require(scalar.within(at, size), "the index {} is out of range for an axis of size {}", given, size)
    return at


@handles("select.int")
def select(call: TorchCall, x: Tensor, dim: int, position: Size) -> Tensor:
    axis = normalize_axis(dim, x.rank)
    return views.slice_at(x, axis, _position(x, axis, position))


@handles("slice_scatter")
def slice_scatter(
    call: TorchCall, x: Tensor, part: Tensor, dim: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    axis = normalize_axis(dim, x.rank)
    return _with_span(x, part, axis, _span(x.shape[axis], start, end, step))


@handles("select_scatter")
def select_scatter(call: TorchCall, x: Tensor, part: Tensor, dim: int, position: Size) -> Tensor:
    axis = normalize_axis(dim, x.rank)
    return _with_span(x, views.unsqueeze(part, [axis]), axis, Span(_position(x, axis, position), 1))


def _with_span(x: Tensor, part: Tensor, axis: int, span: Span) -> Tensor:
    part = views.reshape(converted(part, x.dtype), replaced(x.shape, axis, span.length))

    def element(*i: Expr) -> Expr:
        offset = i[axis] - span.first
        inside = scalar.within(offset // span.step, span.length) & scalar.eq(offset % span.step, 0)
        return scalar.where(inside, part[replaced(i, axis, offset // span.step)], x[i])

    return compute(x.shape, element)


@handles("split_with_sizes")
def split(call: TorchCall, x: Tensor, lengths: Sequence[Size], dim: int) -> list[Tensor]:
    return views.split(x, dim, shape_of(lengths))


@handles("cat")
def cat(call: TorchCall, parts: Sequence[Tensor], dim: int) -> Tensor:
    """An empty vector may stand among parts of any rank."""
    kept = [part for part in parts if part.shape != (0,)]
    return concat([cast(part, call.dtype) for part in kept], dim) if kept else parts[0]


@handles("repeat")
def repeat(call: TorchCall, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    return rearranging.tile(views.unsqueeze(x, range(len(repeats) - x.rank)), shape_of(repeats))


@handles("flip")
def flip(call: TorchCall, x: Tensor, dims: Sequence[int]) -> Tensor:
    return views.flip(x, dims) if x.rank else x


@handles("tril", "triu")
def triangle(call: TorchCall, x: Tensor, diagonal: Size) -> Tensor:
    return rearranging.triangle(x, index(diagonal), upper=call.name == "triu")


@handles("diagonal")
def diagonal(call: TorchCall, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    pair = normalize_axes([dim1, dim2], x.rank)
    y = views.transpose(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    down, across = max(-offset, 0), max(offset, 0)
    length = scalar.maximum(scalar.minimum(y.shape[-2] - down, y.shape[-1] - across), 0)
    return compute([*y.shape[:-2], length], lambda *i: y[[*i[:-1], i[-1] + down, i[-1] + across]])


@handles("diagonal_scatter")
def diagonal_scatter(call: TorchCall, x: Tensor, part: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    row, column = normalize_axes([dim1, dim2], x.rank)
    part = converted(part, x.dtype)

    def element(*i: Expr) -> Expr:
        rest = [j for axis, j in enumerate(i) if axis not in (row, column)]
        value = part[[*rest, i[row if offset >= 0 else column]]]
        return scalar.where(scalar.eq(i[column] - i[row], offset), value, x[i])

    return compute(x.shape, element)


@handles("unfold")
def unfold(call: TorchCall, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    axis = normalize_axis(dim, x.rank)
    require(scalar.le(size, x.shape[axis]), "a window of {} does not fit in {} elements", size, x.shape[axis])
    shape = replaced(x.shape, axis, as_size((x.shape[axis] - size) // step + 1))
    return compute([*shape, size], lambda *i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


@handles("as_strided")
def as_strided(
    call: TorchCall, x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    """It reads memory rather than a tensor, so the tensor must be all of that memory, in a known order."""
    example = call.example(0)
    if not (example.is_contiguous() and isinstance(start := example.storage_offset(), int) and start == 0):
        raise UnsupportedError("of a tensor that is not contiguous")
    sizes, steps, first = shape_of(shape), shape_of(strides), index(size_of(offset or 0))
    last = sum(((size - 1) * step for size, step in zip(sizes, steps, strict=True)), first)
    inside = scalar.all_of(scalar.le(0, step) for step in (first, *steps)) & (last < x.size)
    require(inside | scalar.eq(scalar.product(sizes), 0), "the view reaches beyond its tensor")
    return compute(sizes, lambda *i: x[unflatten(sum(map(scalar.mul, i, steps), first), x.shape)])


def _margins(x: Tensor, amounts: Sequence[Size]) -> padding.Margins:
    """PyTorch lists the last axis first."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return [*[(0, 0)] * (x.rank - len(pairs)), *reversed(pairs)]


@handles("constant_pad_nd")
def pad(call: TorchCall, x: Tensor, amounts: Sequence[Size], value: Value) -> Tensor:
    return padding.pad(x, _margins(x, amounts), number(value, x.dtype))


@handles(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def pad_from_data(call: TorchCall, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    """A negative amount crops after the padding is made."""
    margins = _margins(x, amounts)
    grown = [(scalar.maximum(before, 0), scalar.maximum(after, 0)) for before, after in margins]
    y = padding.pad_from_data(x, grown, "reflect" if call.name.startswith("reflection") else "edge")
    if all(index(amount).lo >= 0 for amount in amounts):
        return y
    cropped = [(scalar.minimum(before, 0), scalar.minimum(after, 0)) for before, after in margins]
    return padding.pad(y, cropped, number(0, x.dtype))
