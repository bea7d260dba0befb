"""Reads and writes at positions that tensors give."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import Operand, TorchCall, handles, number, with_axis
from tilewright.frontends.torch.conversion import converted
from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.dtypes import BOOL, INDEX, INT64, UINT8
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.operators import gathering, subscripts, views
from tilewright.operators.arithmetic import floor_divide
from tilewright.operators.creation import full
from tilewright.operators.cumulative import cumulative
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.scattering import scatter_elements
from tilewright.operators.sizes import broadcast_shapes

_REDUCERS = {
    "sum": SUM,
    "add": SUM,
    "mean": SUM,
    "prod": PRODUCT,
    "multiply": PRODUCT,
    "amin": MINIMUM,
    "amax": MAXIMUM,
}


def _from_start(indices: Tensor, size: Size) -> Tensor:
    """Only subscripts count from the end. Elsewhere a negative index is out of range, so it is moved past the end."""
    if indices.array is not None and (indices.array >= 0).all():
        return indices
    return elementwise(lambda i: scalar.where(i < 0, scalar.cast(size, INT64), i), cast(indices, INT64))


@handles("embedding")
def embedding(call: TorchCall, table: Tensor, indices: Tensor, *about_gradients: Any) -> Tensor:
    return gathering.gather(table, _from_start(indices, table.shape[0]), 0)


@handles("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: TorchCall,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding: int,
) -> list[Tensor | None]:
    """The modes are sum, mean and maximum. The other results are PyTorch's notes for its own backward pass."""
    if any(user.args[1] and user.users for user in call.node.users):
        raise UnsupportedError("with gradients")
    rows, k = embedding(call, table, indices), reduce_axis(offsets.size)
    bags, width = offsets.size - include_last_offset, table.shape[1]
    started = compute(indices.shape, lambda n: total(scalar.cast(scalar.cast(offsets[k], INDEX) <= n, INT64), [k]))

    def gathered(columns: Size, reducer: Reducer, value: Callable[[Expr, Expr], Expr]) -> Tensor:
        def update(n: Expr, column: Expr) -> tuple[list[Expr], Expr, Expr]:
            bag = scalar.cast(started[n], INDEX) - 1
            return [bag, column], value(n, column), scalar.within(bag, bags) & scalar.ne(indices[n], padding)

        blank = full([bags, columns], reducer.identity(rows.dtype.working))
        return builder.scatter(blank, [indices.size, columns], update, reducer)

    def row(n: Expr, column: Expr) -> Expr:
        return scalar.cast(rows[n, column] * (1 if weights is None else weights[n]), rows.dtype.working)

    found = gathered(width, MAXIMUM if mode == 2 else SUM, row)
    counts = gathered(1, SUM, lambda *_: number(1, found.dtype))
    return [
        elementwise(lambda v, n: scalar.where(n > 0, v / n if mode == 1 else v, 0), found, counts),
        None,
        None,
        None,
    ]


@handles("index_select")
def index_select(call: TorchCall, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return gathering.gather(x, _from_start(with_axis(indices), x.shape[dim]), dim) if x.rank else x


@handles("gather")
def gather(call: TorchCall, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    x = with_axis(x)
    return views.reshape(
        gathering.gather_elements(x, _from_start(with_axis(indices), x.shape[dim]), dim), indices.shape
    )


def _with_masks(indices: subscripts.Indices) -> subscripts.Indices:
    found = [cast(given, BOOL) if given is not None and given.dtype is UINT8 else given for given in indices]
    if any(given is not None and given.dtype is BOOL and not given.rank for given in found):
        raise UnsupportedError("with a mask of rank 0")
    return found


@handles("index.Tensor", "_unsafe_index.Tensor")
def index(call: TorchCall, x: Tensor, indices: subscripts.Indices) -> Tensor:
    return subscripts.subscript(x, _with_masks(indices))


@handles("index_put", "_unsafe_index_put")
def index_put(call: TorchCall, x: Tensor, indices: subscripts.Indices, values: Tensor, accumulate: bool) -> Tensor:
    return subscripts.assign(x, _with_masks(indices), converted(values, x.dtype), accumulate)


@handles("put")
def put(call: TorchCall, x: Tensor, offsets: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    flat, offsets, values = (views.reshape(y, [y.size]) for y in (x, offsets, values))
    return views.reshape(index_put(call, flat, [offsets], values, accumulate), x.shape)


@handles("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter(
    call: TorchCall,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    base = with_axis(x)
    indices = _from_start(with_axis(indices), base.shape[dim])

    def scattered(onto: Tensor, updates: Operand, reducer: Reducer | None) -> Tensor:
        if isinstance(updates, Tensor):  # which may be larger than the indices
            gathering.require_fits(indices, updates := with_axis(updates), axis=-1)
            updates = views.take_spans(updates, {a: views.Span(0, size) for a, size in enumerate(indices.shape)})
        else:
            updates = full(indices.shape, number(updates, onto.dtype))
        return scatter_elements(onto, indices, updates, dim, reducer)

    reducer = None if reduce is None else _REDUCERS[reduce]
    if reducer and not include_self:
        base = scattered(base, reducer.identity(x.dtype), None)
    y = scattered(base, source, reducer)
    if reduce == "mean":
        counts = scattered(full(base.shape, number(int(include_self), x.dtype)), 1, SUM)
        divide = scalar.div if x.dtype.is_float else floor_divide
        y = elementwise(lambda v, count: divide(v, scalar.maximum(count, 1)), y, counts)
    return views.reshape(y, x.shape)


@handles("scatter_add")
def scatter_add(call: TorchCall, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(call, x, dim, indices, source, "sum")


@handles("index_reduce")
def index_reduce(
    call: TorchCall, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    source, listed = with_axis(source), with_axis(indices)
    return scatter(call, x, dim, compute(source.shape, lambda *i: listed[i[dim]]), source, reduce, include_self)


@handles("masked_scatter")
def masked_scatter(call: TorchCall, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    x, mask, flat = views.expand(x, shape), views.expand(mask, shape), views.reshape(source, [source.size])
    ranks = cumulative(SUM, views.reshape(cast(mask, INT64), [mask.size]), 0, exclusive=True)

    def element(*i: Expr) -> Expr:
        at, valid = gathering.position(ranks, [flatten(i, shape)], flat.size)
        return scalar.where(mask[i], gathering.checked(valid, flat[at], flat.shape), x[i])

    return compute(shape, element)
