"""While. `loop_forms` says which of its values need not be carried from trip to trip."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.dataflow import Edge, Function
from tilewright.frontends.tensorflow.loop_forms import Access, LoopForm
from tilewright.frontends.tensorflow.operators.branches import bound_in, fills, shaped_like, truth
from tilewright.frontends.tensorflow.operators.lists import with_length
from tilewright.frontends.tensorflow.pruning import WHILES
from tilewright.frontends.tensorflow.sizes import exact
from tilewright.frontends.tensorflow.values import TensorList, TfValue, flattened, rebuilt
from tilewright.ir import control, scalar
from tilewright.ir.builder import bind_size, compute, current_scope, require
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import TRUE, ZERO, Expr, Size, as_size, symbols_in
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import require_shape
from tilewright.operators.views import Span, reshape, slice_at, take_spans

UNLIMITED = int(INT64.highest)


@handles(*WHILES)
def while_(call: TfCall) -> list[TfValue]:
    call.ignore("output_shapes", "parallel_iterations")
    return _Loop(call).results()


class ListFilled(Exception):  # noqa: N818  (not a fault)
    """The body has shown what shape of item a blank list is to hold, so the loop must be built again."""

    def __init__(self, models: Sequence[TfValue], inner: set[Expr]) -> None:
        super().__init__()
        self.models, self.inner = models, inner


def carried_on(starts: Sequence[TfValue], carried: Sequence[Tensor], updated: Sequence[TfValue]) -> list[TfValue]:
    """Returns what a trip hands to the next. Raises `ListFilled` if it has put items in a list that started blank."""
    if any(map(fills, starts, updated)):
        changing = _symbols_of(carried) - _symbols_of(flattened(starts))
        raise ListFilled(updated, bound_in(current_scope()) | changing)
    return [shaped_like(new, old, set()) for old, new in zip(starts, updated, strict=True)]


class _Loop:
    def __init__(self, call: TfCall) -> None:
        self._context = call.context
        self._test: Function = call.attribute("cond")
        self._body: Function = call.attribute("body")
        self._initial = list(call.inputs)
        self._form = form = LoopForm(self._test, self._body)
        self._trips = self._count_trips()
        self._rows = self._rows_read()
        self._writes = [access for access in form.writes() if self._counts_rows(access)]
        self._counters = set() if self._trips is None else form.counters  # these follow from the number of the trip
        settled = form.fixed | self._counters | {access.list for access in self._writes}
        self._carried = [position for position in range(len(self._initial)) if position not in settled]
        self._step = Function(
            (*self._body.parameters, *self._rows),
            self._body.nodes,
            (*(self._body.results[n] for n in self._carried), *(access.item for access in self._writes)),
        )

    def results(self) -> list[TfValue]:
        limit, proceeds = (UNLIMITED, self._holds(self._initial)) if self._trips is None else (self._trips, TRUE)
        while True:
            starts = [self._initial[n] for n in self._carried]
            try:
                finals, stacks = control.loop(limit, proceeds, flattened(starts), self._trip)
                break
            except ListFilled as filled:
                for position, model in zip(self._carried, filled.models, strict=True):
                    self._initial[position] = shaped_like(self._initial[position], model, filled.inner)
        values = self._values(rebuilt(starts, finals), scalar.cast(limit, INT64))
        for access, rows in zip(self._writes, stacks, strict=True):
            values[access.list] = self._written(access, rows)
        return values

    def _trip(self, number: Tensor, tensors: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        starts = [self._initial[n] for n in self._carried]
        rows = [slice_at(table, 0, number[()]) for table in self._rows.values()]
        results = self._context.run(self._step, [*self._values(rebuilt(starts, tensors), number[()]), *rows])
        updated, stacked = results[: len(starts)], results[len(starts) :]
        updated = carried_on(starts, tensors, updated)
        if not all(isinstance(item, Tensor) for item in stacked):
            raise UnsupportedError("a list can hold only tensors of real numbers")
        proceeds = self._holds(self._values(updated, number[()] + 1)) if self._trips is None else TRUE
        return proceeds, flattened(updated), flattened(stacked)

    def _values(self, carried: Sequence[TfValue], trips_done: Expr) -> list[TfValue]:
        """Returns all of the loop's values, but with the lists that it only writes as they were at first."""
        values = list(self._initial)
        for position, value in zip(self._carried, carried, strict=True):
            values[position] = value
        for position in self._counters:
            (start,) = flattened([values[position]])
            values[position] = elementwise(lambda v: v + scalar.cast(trips_done, v.dtype), start)
        return values

    def _holds(self, values: Sequence[TfValue]) -> Expr:
        return truth(flattened(self._context.run(self._test, values))[0])

    def _count_trips(self) -> Size | None:
        if (bounds := self._form.bounds()) is None:
            return None
        limits = flattened(self._before_loop(self._test, [bound.limit for bound in bounds]))
        starts = flattened(self._initial[bound.counter] for bound in bounds)
        if any(x.rank for x in (*limits, *starts)):
            return None
        distances = [exact(limit[()]) - exact(start[()]) for limit, start in zip(limits, starts, strict=True)]
        return bind_size(scalar.maximum(functools.reduce(scalar.minimum, distances), 0))

    def _before_loop(self, function: Function, edges: Sequence[Edge]) -> list[TfValue]:
        """Returns the values of some edges that never change."""
        return self._context.run(replace(function, results=tuple(edges)), self._initial)

    def _counts_rows(self, access: Access) -> bool:
        """Whether trip n reads or writes item n of a list."""
        start = self._initial[access.counter]
        starts_at_zero = isinstance(start, Tensor) and not start.rank and exact(start[()]) is ZERO
        return starts_at_zero and isinstance(self._initial[access.list], TensorList)

    def _rows_read(self) -> dict[Edge, Tensor]:
        """Returns tables with a row for each trip, by the edge of the body that has that row as its value."""
        tables: dict[Edge, Tensor] = {}
        for read in self._form.reads():
            source = self._initial[read.list]
            if (
                self._trips is None
                or not self._counts_rows(read)
                or not isinstance(source, TensorList)
                or source.is_blank
            ):
                continue
            require(
                scalar.le(self._trips, source.length), "{} trips read a list of {} items", self._trips, source.length
            )
            rows = tables[Edge(read.node.name)] = take_spans(source.items, {0: Span(0, self._trips)})
            for product in self._form.products(read) if rows.rank == 3 else ():
                trips, batch, features = rows.shape
                factors = [reshape(rows, (trips * batch, features)), *self._before_loop(self._body, product.inputs[1:])]
                (y,) = flattened(self._context.translate(product, factors))
                tables[Edge(product.name)] = reshape(y, (trips, batch, y.shape[1]))
        return tables

    def _written(self, write: Access, rows: Tensor) -> TensorList:
        """Returns a list with the rows that the trips wrote as its first items."""
        old, count = self._initial[write.list], rows.shape[0]
        assert isinstance(old, TensorList)
        if old.grows or write.node.attributes.get("resize_if_index_out_of_bounds"):
            old = with_length(old, as_size(scalar.maximum(old.length, count)))
        require(scalar.le(count, old.length), "{} trips write to a list of {} items", count, old.length)
        if count == old.length:
            return replace(old, items=rows, is_blank=False)
        old = old.shaped(rows.shape[1:])
        require_shape(rows, (count, *old.item_shape), "an item, like the others of its list,")
        rest = old.items
        return replace(old, items=compute(rest.shape, lambda *i: scalar.where(i[0] < count, rows[i], rest[i])))


def _symbols_of(tensors: Sequence[Tensor]) -> set[Expr]:
    return set(symbols_in(size for tensor in tensors for size in tensor.shape))
