"""The gradient of a compute or a scatter, as a small graph that serves every node with that definition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, placeholder, scatter
from tilewright.ir.definitions import Compute, Scatter, axes_of
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Tensor, Type
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.operators.cumulative import cumulative
from tilewright.passes.autodiff.reads import transposed_read
from tilewright.passes.autodiff.scalars import Adjoint, pull_back

OfTerm = Callable[[Expr, Sequence[Expr]], Expr]  # given a term's value, and the index of the result that it goes into
Combine = Callable[[Reducer, OfTerm], Tensor]


class GradientRule(NamedTuple):
    graph: Graph  # from the node's inputs, its output and the output's gradient, to parts of the inputs' gradients
    positions: tuple[int, ...]  # the input that each part is for


def rule_of(
    definition: Compute | Scatter, active: tuple[bool, ...], paddings: tuple[Compute | None, ...]
) -> GradientRule:
    """Where an input has a padding, its part is for the tensor inside that, so that no border is ever computed."""
    with builder.scope():
        inputs = [placeholder(buffer.name, buffer.shape, buffer.dtype) for buffer in definition.operands]
        result, seed = (placeholder(name, *definition.types[0]) for name in ("result", "seed"))
        opened = Rewriter(read=lambda source, at: inputs[definition.operands.index(source)][at])
        sources = [tensor for tensor, is_active in zip(inputs, active, strict=True) if is_active]
        terms = (
            _compute_terms(definition, opened, result, seed)
            if isinstance(definition, Compute)
            else _scatter_terms(definition, opened, inputs[0], result, seed)
        )
        parts, positions = [], []
        for term in terms:
            for load, adjoint in pull_back(term.value, term.adjoint, sources).items():
                positions.append(position := inputs.index(load.value))
                adjoint = Adjoint(*map(term.reuse, adjoint))
                parts.append(_part(load, adjoint, term.variables, paddings[position]))
    return GradientRule(Graph((*inputs, result, seed), tuple(parts)), tuple(positions))


@dataclass(frozen=True)
class _Term:
    """A value that goes into the result at each step of some loops."""

    value: Expr
    adjoint: Adjoint
    axes: Sequence[Expr]
    reuse: Callable[[Expr], Expr] = lambda e: e

    @property
    def variables(self) -> list[Expr]:
        return [axis for axis in self.axes if not axis.is_const]


def _part(load: Expr, adjoint: Adjoint, variables: Sequence[Expr], padding: Compute | None) -> Tensor:
    if padding is not None:
        test, then, otherwise = padding.body.args
        at = renaming(padding.axes, load.args)
        load, adjoint = (
            (at(otherwise), adjoint.only(~at(test))) if then.is_const else (at(then), adjoint.only(at(test)))
        )
    return transposed_read(Type(load.value.shape, load.dtype), load.args, adjoint, variables)


def _compute_terms(definition: Compute, opened: Rewriter, result: Tensor, seed: Tensor) -> Iterator[_Term]:
    body, axes, over = opened(definition.body), definition.axes, definition.reduce_axes
    summed = [axis for axis in over if not axis.is_const]
    if definition.reducer is None:
        is_worth_reusing = body.op not in ("load", "const")
        yield _Term(body, Adjoint(seed[axes]), axes, Rewriter({body: result[axes]} if is_worth_reusing else {}))
        return

    def combined(reducer: Reducer, of: OfTerm) -> Tensor:
        return compute(definition.shape, lambda *_: builder.reduce(reducer, of(body, axes), summed))

    is_window = any(
        not i.variables.isdisjoint(axes) and not i.variables.isdisjoint(over) for e in definition.loads for i in e.args
    )
    if definition.reducer in (MINIMUM, MAXIMUM) and is_window:  # as PyTorch's pools: all to the first of equals
        position = flatten(over, definition.reduce_shape)
        counter = INT32 if position.hi < 2**31 - 1 else INT64
        place, none = scalar.cast(position, counter), MINIMUM.identity(counter)
        first = combined(MINIMUM, lambda v, at: scalar.where(_wins(v, result[at]), place, none))
        adjoint = Adjoint(seed[axes], scalar.eq(first[axes], place))
    elif definition.reducer is PRODUCT:
        adjoint = Adjoint(seed[axes] * _product_of_others(definition, body))
    else:
        adjoint = _shares(definition.reducer, result, seed, combined)(body, axes)
    yield _Term(body, adjoint, axes + over)


def _product_of_others(definition: Compute, term: Expr) -> Expr:
    """The terms before this one times those after it. With no division, every order is right at any number of zeros."""
    axes, over, lengths = definition.axes, definition.reduce_axes, definition.reduce_shape

    def term_at(*i: Expr) -> Expr:
        return renaming(over, unflatten(i[-1], lengths))(term)

    terms = compute((*definition.shape, scalar.product(lengths)), term_at)
    before = cumulative(PRODUCT, terms, -1, exclusive=True)
    after = cumulative(PRODUCT, terms, -1, exclusive=True, reverse=True)
    at = (*axes, flatten(over, lengths))
    return before[at] * after[at]


def _scatter_terms(
    definition: Scatter, opened: Rewriter, base: Tensor, result: Tensor, seed: Tensor
) -> Iterator[_Term]:
    value, condition, at = (
        opened(definition.value),
        opened(definition.condition),
        tuple(map(opened, definition.indices)),
    )
    steps, axes = axes_of(definition.domain), axes_of(base.shape)

    def combined(reducer: Reducer, of: OfTerm) -> Tensor:
        start = compute(base.shape, lambda *_: of(base[axes], axes))
        return scatter(start, definition.domain, lambda *_: (at, of(value, at), condition), reducer)

    if definition.reducer is None:  # only the last update of an element counts
        step = scalar.cast(flatten(steps, definition.domain), INT64)
        untouched = compute(base.shape, lambda *_: scalar.const(-1, INT64))
        last = scatter(untouched, definition.domain, lambda *_: (at, step, condition))
        kept, update = Adjoint(seed[axes], last[axes] < 0), Adjoint(seed[at], scalar.eq(last[at], step))
    else:
        share = _shares(definition.reducer, result, seed, combined)
        kept, update = share(base[axes], axes), share(value, at)
    yield _Term(base[axes], kept, axes)
    yield _Term(value, Adjoint(update.value, condition).only(update.condition), steps)


def _shares(
    reducer: Reducer, result: Tensor, seed: Tensor, combined: Combine
) -> Callable[[Expr, Sequence[Expr]], Adjoint]:
    """The adjoint of a term, given its value and the index of the result that it is combined into."""
    if reducer is SUM:
        return lambda v, at: Adjoint(seed[at])
    if reducer is PRODUCT:
        zero_count = combined(SUM, lambda v, at: scalar.cast(scalar.eq(v, 0), INT64))
        nonzero = combined(PRODUCT, lambda v, at: scalar.where(scalar.eq(v, 0), 1, v))
        zero_sum = combined(SUM, lambda v, at: scalar.where(scalar.eq(v, 0), v, 0))  # zero, but not its derivative

        def others(v: Expr, at: Sequence[Expr]) -> Expr:
            other_zero = scalar.where(scalar.eq(zero_count[at], 2), zero_sum[at] - v, 0)
            beside_a_zero = nonzero[at] * scalar.where(scalar.eq(zero_count[at], 1), 1, other_zero)
            return scalar.where(scalar.eq(v, 0), beside_a_zero, result[at] / v)

        return lambda v, at: Adjoint(seed[at] * others(v, at))
    winners = combined(SUM, lambda v, at: scalar.cast(_wins(v, result[at]), INT64))
    return lambda v, at: Adjoint(seed[at] / scalar.cast(winners[at], seed.dtype), _wins(v, result[at]))


def _wins(value: Expr, best: Expr) -> Expr:
    return scalar.eq(value, best) | scalar.is_nan(value)
