"""Operators that only rearrange, repeat or join elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS, compute, require
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators import joining, padding, rearranging, views
from tilewright.operators.sizes import normalize_axes, normalize_axis, replaced, require_broadcasts_to, require_rank
from tilewright.operators.views import Span

MAX_PARTS = 1 << 16
_COPY, _INFER, _COPY_REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4  # Reshape's codes


@handles("Reshape", "reshape")
def reshape(call: MxnetCall) -> Tensor:
    x, codes, order = call[0], call.integers("shape", ()), -1 if call.flag("reverse") else 1
    old_form, keep_first = call.integers("target_shape", ()), call.flag("keep_highest")
    if codes:
        sizes = _decoded(x.shape[::order], codes[::order])[::order]
    elif old_form:
        sizes = [size or None for size in old_form]
        sizes[0] = x.shape[0] if keep_first else sizes[0]
    else:
        raise ModelError("the attribute 'shape' is missing")
    return views.reshape(x, _inferred(x.shape, sizes))


def _decoded(shape: Sequence[Size], codes: Sequence[int]) -> list[Size | None]:
    """Each code uses up sizes of the old shape, from the left. None stands for a size to infer."""
    sizes: list[Size | None] = []
    old, rest = iter(shape), iter(codes)
    try:
        for code in rest:
            if code == _COPY:
                sizes.append(next(old))
            elif code == _COPY_REST:
                sizes += old
            elif code == _MERGE:
                sizes.append(next(old) * next(old))
            elif code == _SPLIT:
                halves = next(rest), next(rest)
                sizes += _inferred([next(old)], [None if half == _INFER else half for half in halves])
            else:
                next(old, None)
                sizes.append(None if code == _INFER else code)
    except StopIteration:
        raise ModelError(f"the codes {list(codes)} do not fit the shape {list(shape)}") from None
    return sizes


def _inferred(shape: Sequence[Size], sizes: Sequence[Size | None]) -> list[Size]:
    given = [size for size in sizes if size is not None]
    if len(given) < len(sizes) - 1:
        raise ModelError("only one size can be inferred")
    return [views.missing_size(shape, given) if size is None else size for size in sizes]


@handles("reshape_like")
def reshape_like(call: MxnetCall) -> Tensor:
    old, new = call[0].shape, call[1].shape
    ours, theirs = (
        slice(*(call.optional_integer(f"{side}_{end}") for end in ("begin", "end"))) for side in ("lhs", "rhs")
    )
    shape = list(old)
    shape[ours] = new[theirs]
    return views.reshape(call[0], shape)


@handles("Flatten", "flatten")
def flatten(call: MxnetCall) -> Tensor:
    return views.flatten_at(call[0], 1)


@handles("expand_dims")
def expand_dims(call: MxnetCall) -> Tensor:
    return views.unsqueeze(call[0], [call.integer("axis")])


@handles("squeeze")
def squeeze(call: MxnetCall) -> Tensor:
    x, axes = call[0], call.integers("axis", ())
    if not axes:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):
                require(scalar.ne(size, 1), "a symbolic size is 1, so its axis would vanish: give it as a number")
    return views.squeeze(x, axes)


@handles("transpose")
def transpose(call: MxnetCall) -> Tensor:
    return views.transpose(call[0], call.integers("axes", range(call[0].rank)[::-1]))


@handles("SwapAxis", "swapaxes")
def swap_axes(call: MxnetCall) -> Tensor:
    return views.swap_axes(call[0], call.integer("dim1", 0), call.integer("dim2", 0))


@handles("slice", "crop")
def slice_(call: MxnetCall) -> Tensor:
    x, bounds = call[0], list(itertools.zip_longest(*map(call.bounds, ("begin", "end", "step"))))
    require_rank(x, "the data", len(bounds))
    return views.take_spans(x, {axis: _span(x.shape[axis], *bound) for axis, bound in enumerate(bounds)})


@handles("slice_axis")
def slice_axis(call: MxnetCall) -> Tensor:
    x, axis = call[0], normalize_axis(call.integer("axis"), call[0].rank)
    end = call.optional_integer("end")
    require(scalar.le(end or 0, x.shape[axis]), "cannot slice up to {} of {} elements", end or 0, x.shape[axis])
    return views.take_spans(x, {axis: _span(x.shape[axis], call.integer("begin"), end)})


@handles("slice_like")
def slice_like(call: MxnetCall) -> Tensor:
    x, like = call[0], call[1]
    axes = call.integers("axes", range(x.rank))
    return _part(x, {axis: Span(0, like.shape[axis]) for axis in normalize_axes(axes, x.rank)})


@handles("Crop")
def crop(call: MxnetCall) -> Tensor:
    x, given, offsets = call[0], call.integers("h_w", (0, 0)), call.integers("offset", (0, 0))
    require_rank(x, "the data", 4, 4)
    sizes: Sequence[Size] = call[1].shape[2:] if len(call.inputs) > 1 else given
    centred = [(length - size) // 2 for length, size in zip(x.shape[2:], sizes, strict=True)]
    starts: Sequence[Size] = centred if call.flag("center_crop") else offsets
    return _part(x, {axis: Span(starts[axis - 2], sizes[axis - 2]) for axis in (2, 3)})


@handles("reverse", "flip")
def reverse(call: MxnetCall) -> Tensor:
    return views.flip(call[0], call.integers("axis"))


def _span(size: Size, start: int | None, stop: int | None, step: int | None = None) -> Span:
    step = step or 1
    far = MAX_ELEMENTS if step > 0 else -MAX_ELEMENTS
    return views.slice_span(size, -far if start is None else start, far if stop is None else stop, step)


def _part(x: Tensor, spans: dict[int, Span]) -> Tensor:
    for axis, (first, length, _) in spans.items():
        inside = scalar.le(0, first) & scalar.le(first + length, x.shape[axis])
        require(
            inside, f"cannot take {{}} elements from {{}} on, of {{}} along axis {axis}", length, first, x.shape[axis]
        )
    return views.take_spans(x, spans)


@handles("SliceChannel", "split", "_split_v2")
def split(call: MxnetCall) -> list[Tensor]:
    x, axis = call[0], normalize_axis(call.integer("axis", 1), call[0].rank)
    size, starts = x.shape[axis], call.integers("indices", ())
    count = call.integer("sections", 0) if call.operator == "_split_v2" else call.integer("num_outputs")
    if count or not starts:
        require(0 < count <= MAX_PARTS, "cannot split into {} parts", count)
        require(scalar.eq(size % count, 0), "{} elements do not divide into {} parts", size, count)
        parts = views.split(x, axis, [size // count] * count)
    else:
        edges: list[Size] = [*starts, size]
        parts = [_part(x, {axis: Span(start, stop - start)}) for start, stop in itertools.pairwise(edges)]
    return [views.squeeze(part, [axis]) for part in parts] if call.flag("squeeze_axis") else parts


@handles("Concat", "concat", "_rnn_param_concat")
def concatenate(call: MxnetCall) -> Tensor:
    return joining.concat(call.inputs, call.integer("dim", 1))


@handles("stack")
def stack(call: MxnetCall) -> Tensor:
    return joining.stack(call.inputs, call.integer("axis", 0))


@handles("broadcast_to")
def broadcast_to(call: MxnetCall) -> Tensor:
    keep = -1 if call.numpy_shapes else 0
    return _stretched(call[0], {axis: size for axis, size in enumerate(call.integers("shape")) if size != keep})


@handles("broadcast_axis", "broadcast_axes")
def broadcast_axis(call: MxnetCall) -> Tensor:
    return _stretched(call[0], dict(zip(call.integers("axis", ()), call.integers("size", ()), strict=True)))


@handles("broadcast_like")
def broadcast_like(call: MxnetCall) -> Tensor:
    ours, theirs = call.integers("lhs_axes", range(call[0].rank)), call.integers("rhs_axes", range(call[1].rank))
    return _stretched(call[0], {a: call[1].shape[b] for a, b in zip(ours, theirs, strict=True)})


def _stretched(x: Tensor, sizes: dict[int, Size]) -> Tensor:
    shape = list(x.shape)
    for axis, size in sizes.items():
        shape[normalize_axis(axis, x.rank)] = size
    require_broadcasts_to(x, shape, "the data")
    return views.expand(x, shape)


@handles("tile")
def tile(call: MxnetCall) -> Tensor:
    repeats = call.integers("reps")
    x = views.unsqueeze(call[0], range(len(repeats) - call[0].rank))
    return rearranging.tile(x, [1] * (x.rank - len(repeats)) + repeats)


@handles("repeat")
def repeat(call: MxnetCall) -> Tensor:
    given, count = call.optional_integer("axis"), call.integer("repeats")
    x = views.reshape(call[0], [call[0].size]) if given is None else call[0]
    axis = normalize_axis(given or 0, x.rank)
    shape = replaced(x.shape, axis, x.shape[axis] * count)
    return compute(shape, lambda *i: x[replaced(i, axis, i[axis] // max(count, 1))])


@handles("Pad", "pad")
def pad(call: MxnetCall) -> Tensor:
    x, widths, fill = call[0], call.integers("pad_width"), call.real("constant_value", 0)
    if len(widths) != 2 * x.rank:
        raise ModelError(f"pad_width must have two numbers for each of {x.rank} axes, but is {widths}")
    margins = list(zip(widths[::2], widths[1::2], strict=True))
    if (mode := call.choice("mode", ("constant", "edge", "reflect"))) == "constant":
        return padding.pad(x, margins, scalar.const(fill, x.dtype))
    return padding.pad_from_data(x, margins, mode)


@handles("depth_to_space", "space_to_depth")
def move_blocks(call: MxnetCall) -> Tensor:
    move = rearranging.depth_to_space if call.operator == "depth_to_space" else rearranging.space_to_depth
    return move(call[0], call.integer("block_size"), channels_first=False)
