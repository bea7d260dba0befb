"""Operators that run subgraphs. The variables that those write pass through them as further values."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.operands import single
from tilewright.frontends.tensorflow.operators.branches import branch_values, shaped_like
from tilewright.frontends.tensorflow.operators.loops import UNLIMITED, ListFilled, carried_on
from tilewright.frontends.tensorflow.values import TfValue, flattened, rebuilt
from tilewright.frontends.tflite.call import TfliteCall, TfliteValue, handles
from tilewright.frontends.tflite.resources import Handle
from tilewright.ir import control, scalar
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor


def _arguments(call: TfliteCall, first: int = 0) -> list[TfliteValue]:
    if any(value is None for value in call.inputs):
        raise ModelError("a subgraph's input is missing")
    return [value for value in call.inputs[first:] if value is not None]


def _without_handles(values: Sequence[TfliteValue]) -> list[TfValue]:
    found = [value for value in values if not isinstance(value, Handle)]
    if len(found) < len(values):
        raise UnsupportedError("a branch or a loop cannot choose between resources")
    return found


def _condition(values: Sequence[TfliteValue]) -> Expr:
    (flag,) = flattened(_without_handles(values))
    return scalar.cast(single(flag, "the condition"), BOOL)


@handles("IF")
def if_(call: TfliteCall) -> Sequence[TfValue]:
    resources = call.context.resources
    before, written = resources.variables, resources.written_by(call.subgraph, [call.operator])

    def arm(position: int) -> list[TfValue]:
        resources.variables = dict(before)
        results = _without_handles(call.context.subgraph(position, _arguments(call, first=1)))
        return [*map(resources.read, written), *results]

    then, otherwise = (functools.partial(arm, call.option(f"{side}_subgraph_index", 0)) for side in ("then", "else"))
    results = branch_values(_condition([call[0]]), then, otherwise)
    resources.variables = before | dict(zip(written, flattened(results), strict=False))
    return results[len(written) :]


@handles("WHILE")
def while_(call: TfliteCall) -> list[TfliteValue]:
    context, resources, initial = call.context, call.context.resources, _arguments(call)
    test, body = call.option("cond_subgraph_index", 0), call.option("body_subgraph_index", 0)
    # What the body hands on untouched is not carried, so that weights stay known to be stored.
    ends = resources.model.subgraphs[body]
    changing = [n for n, (old, new) in enumerate(zip(ends.inputs, ends.outputs, strict=True)) if old != new]
    first_condition = _condition(context.subgraph(test, initial))
    before, written = resources.variables, resources.written_by(call.subgraph, [call.operator])

    def carried_of(values: Sequence[TfliteValue]) -> list[TfValue]:
        return [*map(resources.read, written), *_without_handles([values[n] for n in changing])]

    def values_of(carried: Sequence[Tensor]) -> list[TfliteValue]:
        resources.variables = before | dict(zip(written, carried, strict=False))
        changed = dict(zip(changing, rebuilt(starts, carried)[len(written) :], strict=True))
        return [changed.get(n, value) for n, value in enumerate(initial)]

    def step(_: Tensor, carried: list[Tensor]) -> tuple[Expr, Sequence[Tensor], Sequence[Tensor]]:
        following = context.subgraph(body, values_of(carried))
        proceeds = _condition(context.subgraph(test, following))
        return proceeds, flattened(carried_on(starts, carried, carried_of(following))), []

    starts = carried_of(initial)
    while True:
        try:
            finals, _ = control.loop(UNLIMITED, first_condition, flattened(starts), step)
        except ListFilled as filled:
            starts = [shaped_like(*pair, filled.inner) for pair in zip(starts, filled.models, strict=True)]
        else:
            return values_of(finals)


@handles("CALL_ONCE")
def call_once(call: TfliteCall) -> list[Tensor]:
    """Its subgraph has run already, in `start_variables`."""
    call.option("init_subgraph_index")
    return []


@handles("STABLEHLO_COMPOSITE")
def composite(call: TfliteCall) -> list[TfliteValue]:
    """A named operator that brings its own definition. The name and the attributes are for engines that know it."""
    call.redundant("name", "composite_attributes", "composite_attributes_format", "version")
    return call.context.subgraph(call.option("decomposition_subgraph_index", 0), _arguments(call))
