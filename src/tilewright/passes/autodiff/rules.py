"""The gradient of a compute, a scan or a scatter, as a small graph that serves every node with that definition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, placeholder, scan, scatter
from tilewright.ir.definitions import Compute, Scan, Scatter, axes_of
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Tensor, Type
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ir.ordered import recurrence_of
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.operators.cumulative import cumulative
from tilewright.operators.sizes import replaced
from tilewright.passes.autodiff.reads import transposed_read
from tilewright.passes.autodiff.scalars import Adjoint, pull_back

# Maps a term of a reduction, given its value and the index of the result that it goes into, to another value.
TermFunction = Callable[[Expr, Sequence[Expr]], Expr]
# Reduces a function of the terms, by another reducer, over the same loops as the reduction itself.
Combine = Callable[[Reducer, TermFunction], Tensor]


class GradientRule(NamedTuple):
    graph: Graph  # from the node's inputs, its output and the output's gradient, to parts of the inputs' gradients
    positions: tuple[int, ...]  # the input that each part is for


def rule_of(
    definition: Compute | Scan | Scatter, active: tuple[bool, ...], paddings: tuple[Compute | None, ...]
) -> GradientRule:
    """Builds the rule for the gradients of the inputs that are `active`.

    Where `paddings` gives the compute that pads an input, its part is for the tensor inside that padding, so that the
    gradient of the border is never computed.
    """
    with builder.scope():
        inputs = [placeholder(buffer.name, buffer.shape, buffer.dtype) for buffer in definition.operands]
        result, seed = (placeholder(name, *definition.types[0]) for name in ("result", "seed"))
        opened = Rewriter(read=lambda source, at: inputs[definition.operands.index(source)][at])
        sources = [tensor for tensor, is_active in zip(inputs, active, strict=True) if is_active]
        if isinstance(definition, Compute):
            terms = _compute_terms(definition, opened, result, seed)
        elif isinstance(definition, Scan):
            terms = _scan_terms(definition.stage, opened, result, seed)
        else:
            terms = _scatter_terms(definition, opened, inputs[0], result, seed)
        parts, positions = [], []
        for term in terms:
            for load, adjoint in pull_back(term.value, term.adjoint, sources).items():
                position = inputs.index(load.value)
                adjoint = Adjoint(term.reuse_result(adjoint.value), term.reuse_result(adjoint.condition))
                parts.append(_part(load, adjoint, term.variables, paddings[position]))
                positions.append(position)
    return GradientRule(Graph((*inputs, result, seed), tuple(parts)), tuple(positions))


@dataclass(frozen=True)
class _Term:
    """A value that goes into the result at each iteration of some loops."""

    value: Expr
    adjoint: Adjoint
    axes: Sequence[Expr]
    reuse_result: Callable[[Expr], Expr] = lambda e: e  # reads the stored result instead of computing it again

    @property
    def variables(self) -> list[Expr]:
        return [axis for axis in self.axes if not axis.is_const]


def _part(load: Expr, adjoint: Adjoint, variables: Sequence[Expr], padding: Compute | None) -> Tensor:
    if padding is not None:
        test, then, otherwise = padding.body.args
        at_load = renaming(padding.axes, load.args)
        if then.is_const:
            load, is_inside = at_load(otherwise), ~at_load(test)
        else:
            load, is_inside = at_load(then), at_load(test)
        adjoint = adjoint.only(is_inside)
    return transposed_read(Type(load.value.shape, load.dtype), load.args, adjoint, variables)


def _compute_terms(definition: Compute, opened: Rewriter, result: Tensor, seed: Tensor) -> Iterator[_Term]:
    body = opened(definition.body)
    axes, over = definition.axes, definition.reduce_axes
    summed = [axis for axis in over if not axis.is_const]
    if definition.reducer is None:
        is_worth_reusing = body.op not in ("load", "const")
        yield _Term(body, Adjoint(seed[axes]), axes, Rewriter({body: result[axes]} if is_worth_reusing else {}))
        return

    def combined(reducer: Reducer, function: TermFunction) -> Tensor:
        return compute(definition.shape, lambda *_: builder.reduce(reducer, function(body, axes), summed))

    is_window = any(
        not i.variables.isdisjoint(axes) and not i.variables.isdisjoint(over) for e in definition.loads for i in e.args
    )
    if definition.reducer in (MINIMUM, MAXIMUM) and is_window:  # As in PyTorch's pools, the first of a tie gets all.
        position = flatten(over, definition.reduce_shape)
        counter = INT32 if position.hi < 2**31 - 1 else INT64
        place = scalar.cast(position, counter)
        nowhere = MINIMUM.identity(counter)
        first = combined(MINIMUM, lambda term, at: scalar.where(_wins(term, result[at]), place, nowhere))
        adjoint = Adjoint(seed[axes], scalar.eq(first[axes], place))
    elif definition.reducer is PRODUCT:
        adjoint = Adjoint(seed[axes] * _product_of_others(definition, body))
    else:
        adjoint = _adjoint_of_terms(definition.reducer, result, seed, combined)(body, axes)
    yield _Term(body, adjoint, axes + over)


def _product_of_others(definition: Compute, term: Expr) -> Expr:
    """Multiplies the terms before this one by those after it. With no division, zeros need no special case."""
    axes, over, lengths = definition.axes, definition.reduce_axes, definition.reduce_shape

    def term_at(*i: Expr) -> Expr:
        return renaming(over, unflatten(i[-1], lengths))(term)

    terms = compute((*definition.shape, scalar.product(lengths)), term_at)
    before = cumulative(PRODUCT, terms, -1, exclusive=True)
    after = cumulative(PRODUCT, terms, -1, exclusive=True, reverse=True)
    at = (*axes, flatten(over, lengths))
    return before[at] * after[at]


def _scan_terms(stage: Compute, opened: Rewriter, result: Tensor, seed: Tensor) -> Iterator[_Term]:
    """With the states known, each step is a plain formula. Their adjoints follow a linear scan, the other way."""
    recurrence = recurrence_of(stage)
    assert recurrence is not None
    axes, axis, working = stage.axes, recurrence.axis, stage.dtype.working
    forwards = -1 if recurrence.is_reversed else 1

    def moved(x: Tensor, i: Sequence[Expr], steps: int, beyond: Expr) -> Expr:
        at = i[axis] + steps * forwards
        return scalar.where(
            scalar.within(at, stage.shape[axis]), scalar.cast(x[replaced(i, axis, at)], beyond.dtype), beyond
        )

    before = compute(stage.shape, lambda *i: moved(result, i, -1, scalar.cast(recurrence.initial, stage.dtype)))
    state = scalar.cast(before[axes], recurrence.state.dtype)
    step = scalar.cast(Rewriter({recurrence.state: state})(opened(recurrence.step)), stage.dtype)
    by_state = pull_back(step, Adjoint(scalar.const(1, stage.dtype)), [before]).values()
    slopes = compute(stage.shape, lambda *_: next((part.or_zero for part in by_state), scalar.const(0, stage.dtype)))
    zero = scalar.const(0, working)

    def adjoint(later: Expr, *i: Expr) -> Expr:
        return later * moved(slopes, i, 1, zero) + scalar.cast(seed[i], working)

    adjoints = scan(stage.shape, axis, zero, adjoint, stage.dtype, reverse=not recurrence.is_reversed)
    yield _Term(step, Adjoint(adjoints[axes]), axes)


def _scatter_terms(
    definition: Scatter, opened: Rewriter, base: Tensor, result: Tensor, seed: Tensor
) -> Iterator[_Term]:
    value = opened(definition.value)
    condition = opened(definition.condition)
    at = tuple(map(opened, definition.indices))
    loops, axes = axes_of(definition.domain), axes_of(base.shape)

    def combined(reducer: Reducer, function: TermFunction) -> Tensor:
        start = compute(base.shape, lambda *_: function(base[axes], axes))
        return scatter(start, definition.domain, lambda *_: (at, function(value, at), condition), reducer)

    if definition.reducer is None:  # only the last update of an element counts
        iteration = scalar.cast(flatten(loops, definition.domain), INT64)
        untouched = compute(base.shape, lambda *_: scalar.const(-1, INT64))
        last = scatter(untouched, definition.domain, lambda *_: (at, iteration, condition))
        kept = Adjoint(seed[axes], last[axes] < 0)
        update = Adjoint(seed[at], scalar.eq(last[at], iteration))
    else:
        adjoint_of = _adjoint_of_terms(definition.reducer, result, seed, combined)
        kept, update = adjoint_of(base[axes], axes), adjoint_of(value, at)
    yield _Term(base[axes], kept, axes)
    yield _Term(value, Adjoint(update.value, condition).only(update.condition), loops)


def _adjoint_of_terms(
    reducer: Reducer, result: Tensor, seed: Tensor, combined: Combine
) -> Callable[[Expr, Sequence[Expr]], Adjoint]:
    """Returns a function from a term's value, and the index of the result that it goes into, to its adjoint."""
    if reducer is SUM:
        return lambda term, at: Adjoint(seed[at])
    if reducer is PRODUCT:
        zero_count = combined(SUM, lambda term, at: scalar.cast(scalar.eq(term, 0), INT64))
        nonzero = combined(PRODUCT, lambda term, at: scalar.where(scalar.eq(term, 0), 1, term))
        # This sum is zero, but its derivative is not.
        zero_sum = combined(SUM, lambda term, at: scalar.where(scalar.eq(term, 0), term, 0))

        def others(term: Expr, at: Sequence[Expr]) -> Expr:
            """Returns the product of the other terms, in a form whose own derivative is right too."""
            other_zero = scalar.where(scalar.eq(zero_count[at], 2), zero_sum[at] - term, 0)
            beside_a_zero = nonzero[at] * scalar.where(scalar.eq(zero_count[at], 1), 1, other_zero)
            return scalar.where(scalar.eq(term, 0), beside_a_zero, result[at] / term)

        return lambda term, at: Adjoint(seed[at] * others(term, at))
    # The terms that tie for a minimum or maximum share its gradient equally.
    winners = combined(SUM, lambda term, at: scalar.cast(_wins(term, result[at]), INT64))
    return lambda term, at: Adjoint(seed[at] / scalar.cast(winners[at], seed.dtype), _wins(term, result[at]))


def _wins(value: Expr, best: Expr) -> Expr:
    return scalar.eq(value, best) | scalar.is_nan(value)
