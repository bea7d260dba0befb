"""Operators that pick, order or count elements by their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.frontends.torch.call import TorchCall, handles, number, size_of, with_axis
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators import selection, sorting, subscripts, views
from tilewright.operators.creation import full
from tilewright.operators.cumulative import cumulative
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.scattering import scatter_elements
from tilewright.operators.sizes import broadcast_shapes
from tilewright.operators.sorting import search_sorted


@handles("nonzero")
def nonzero(call: TorchCall, x: Tensor) -> Tensor:
    return views.transpose(selection.nonzero(x), [1, 0])


@handles("nonzero_static")
def nonzero_static(call: TorchCall, x: Tensor, size: Size, fill_value: int) -> Tensor:
    found = nonzero(call, x)
    return compute([size_of(size), x.rank], lambda n, a: scalar.where(n < found.shape[0], found[n, a], fill_value))


@handles("masked_select")
def masked_select(call: TorchCall, x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    return subscripts.subscript(with_axis(views.expand(x, shape)), [with_axis(views.expand(mask, shape))])


@handles("topk")
def topk(call: TorchCall, x: Tensor, k: Size, dim: int, largest: bool, is_sorted: bool) -> Sequence[Tensor]:
    found = sorting.top_k(with_axis(x), size_of(k), dim, largest)
    return found if x.rank else [views.reshape(part, ()) for part in found]


@handles("sort", "sort.stable")
def sort(call: TorchCall, x: Tensor, *given: Any, stable: bool | None = None, **named: Any) -> Sequence[Tensor]:
    """It is always stable. One overload takes its arguments by position, and the other by name."""
    dim, descending = given or (named["dim"], named["descending"])
    return topk(call, x, with_axis(x).shape[dim], dim, descending, True)


@handles("repeat_interleave.Tensor")
def repeat_interleave(call: TorchCall, repeats: Tensor, output_size: Size | None) -> Tensor:
    """Each position, as many times as `repeats` says: the running count of the runs that have ended."""
    counts = elementwise(
        lambda n: scalar.where(n < 0, scalar.fail("a repeat is negative", INT64), n), cast(repeats, INT64)
    )
    k = reduce_axis(counts.size)
    length = size_of(scalar.cast(compute((), lambda: total(counts[k], [k]))[()], INDEX))
    ends = cumulative(SUM, counts, 0)
    marks = scatter_elements(full([length + 1], number(0, INT64)), ends, full(ends.shape, number(1, INT64)), 0, SUM)
    return views.take_spans(cumulative(SUM, marks, 0), {0: views.Span(0, length)})


@handles("searchsorted.Tensor")
def searchsorted(
    call: TorchCall, edges: Tensor, x: Tensor, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """The order of the edges does not matter, so neither does a `sorter`."""
    common = call.promoted()
    return search_sorted(cast(edges, common), cast(x, common), right=right or side == "right")
