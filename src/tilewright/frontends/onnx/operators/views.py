"""Shapes, and the operators that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import required_indices, sizes_from
from tilewright.frontends.operands import unit_axes
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, literal, require
from tilewright.ir.expr import FALSE, ONE, TRUE, Expr, Shape, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.polynomial import exact_quotient
from tilewright.operators import joining, views
from tilewright.operators.sizes import normalize_axes, normalize_axis


@handles("Shape")
def shape(call: OnnxCall) -> Tensor:
    return literal(call[0].shape[call.attribute("start", 0) : call.attribute("end", None)])


@handles("Size")
def size(call: OnnxCall) -> Tensor:
    return literal([call[0].size], ())


@handles("Reshape")
def reshape(call: OnnxCall) -> Tensor:
    x, wanted = call[0], required_indices(call, 1, "shape")
    if not call.attribute("allowzero", 0):
        wanted = _with_zeros_copied(call, wanted, x.shape)
    return views.reshape(x, views.completed_shape(wanted, x.shape))


def _with_zeros_copied(call: OnnxCall, wanted: Sequence[Expr], shape: Shape) -> list[Expr]:
    """A size of 0 stands for the size that the data has on that axis.

    A size that was computed from other sizes is seldom 0, and a choice in its place would hide from every later
    operator what it equals. So where the importer allows, it is taken at its word, and each run checks that.
    """
    exact = [_copied_if_zero(e, shape, axis) for axis, e in enumerate(wanted)]
    simple = [copied if e.is_const or e.sources else e for e, copied in zip(wanted, exact, strict=True)]
    differs = scalar.any_of(
        scalar.eq(e, 0) & scalar.ne(size, 0)
        for e, copied, size in zip(simple, exact, shape, strict=False)
        if e is not copied
    )
    if differs is FALSE:
        return exact
    # Where the specification's shape is invalid, there is no right answer to miss.
    given = [e for e in exact if e is not index(-1)]
    count = scalar.product(given)
    is_valid = scalar.lt(0, count) if len(given) < len(exact) else scalar.eq(count, scalar.product(shape))
    if is_valid.sources:  # which a check on sizes cannot read
        is_valid = TRUE
    is_harmless = call.context.assume(~(differs & is_valid), "a computed size comes to 0 and so copies an axis")
    return simple if is_harmless else exact


def _copied_if_zero(e: Expr, shape: Shape, axis: int) -> Expr:
    if axis < len(shape) and not (e.is_const or e.sources) and exact_quotient(index(shape[axis]), e) is not None:
        return e  # it is 0 only if the axis is
    if axis < len(shape):
        return scalar.where(scalar.eq(e, 0), index(shape[axis]), e)
    if e.is_const and not e:
        raise ModelError(f"size {axis} is to be copied from the data, whose shape is {list(shape)}")
    return e


@handles("Flatten")
def flatten(call: OnnxCall) -> Tensor:
    return views.flatten_at(call[0], call.attribute("axis", 1))


@handles("Squeeze")
def squeeze(call: OnnxCall) -> Tensor:
    x, axes = call[0], call.known_ints(1, "axes")
    return views.squeeze(x, axes or unit_axes(x, call.context.guess_rank))


@handles("Unsqueeze")
def unsqueeze(call: OnnxCall) -> Tensor:
    axes = call.known_ints(1, "axes")
    if axes is None:
        raise ModelError("the axes are missing")
    return views.unsqueeze(call[0], axes)


@handles("Transpose")
def transpose(call: OnnxCall) -> Tensor:
    return views.transpose(call[0], call.attribute("perm", None) or range(call[0].rank)[::-1])


@handles("Expand")
def expand(call: OnnxCall) -> Tensor:
    return views.expand(call[0], sizes_from(call, 1))


@handles("Concat")
def concat(call: OnnxCall) -> Tensor:
    return joining.concat(call.tensors, call.attribute("axis"))


@handles("Split")
def split(call: OnnxCall) -> list[Tensor]:
    x, count = call[0], len(call.wanted)
    axis = normalize_axis(call.attribute("axis", 0), x.rank)
    if given := call.indices(1, "split"):
        lengths = [bind_size(e) for e in given]
        for length in (length for e, length in zip(given, lengths, strict=True) if e.sources):  # lest their sum wrap
            require(scalar.le(length, x.shape[axis]), "a part of {} does not fit in {}", length, x.shape[axis])
    elif call.opset < 18:
        lengths = [x.shape[axis] // count] * count
    else:
        if (parts := call.attribute("num_outputs", count)) != count:
            raise ModelError(f"there are {parts} parts, but {count} outputs")
        longest = scalar.ceildiv(x.shape[axis], count)
        lengths = [as_size(longest)] * (count - 1) + [bind_size(x.shape[axis] - longest * (count - 1))]
    if len(lengths) != count:
        raise ModelError(f"there are {len(lengths)} parts, but {count} outputs")
    return views.split(x, axis, lengths)


@handles("Slice")
def slice_(call: OnnxCall) -> Tensor:
    call = _with_counted_lists(call)
    x, starts, stops = call[0], required_indices(call, 1, "starts"), required_indices(call, 2, "ends")
    axes = normalize_axes(call.known_ints(3, "axes") or range(len(starts)), x.rank)
    steps = call.indices(4) or [ONE] * len(starts)
    if len(set(counts := [len(starts), len(stops), len(axes), len(steps)])) > 1:
        raise ModelError(f"starts, ends, axes and steps must be equally many, but number {counts}")
    spans = map(views.slice_span, (x.shape[axis] for axis in axes), starts, stops, steps)
    return views.take_spans(x, dict(zip(axes, spans, strict=True)))


def _with_counted_lists(call: OnnxCall) -> OnnxCall:
    """The lists of a Slice are equally long, so one of fixed length settles those that are known only at run time."""
    lists = [call.optional(position) for position in range(1, len(call.inputs))]
    count = next((x.size for x in lists if x is not None and isinstance(x.size, int) and x.size), None)
    if count is None:
        return call
    counted = [x if x is None or isinstance(x.size, int) else views.reshape(x, [count]) for x in lists]
    return replace(call, inputs=[call[0], *counted])
