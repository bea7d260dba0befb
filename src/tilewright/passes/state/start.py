"""The sizes of a new state. A file may only name them, so they are worked out from what the graph requires."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import ONE, TRUE, ZERO, Expr, Shape, as_size, index, symbols_in, walk
from tilewright.ir.graph import Check, Graph, Tensor
from tilewright.ir.program import Program
from tilewright.ir.rewrite import substitute


def start_shapes(graph: Graph, states: Collection[Tensor]) -> dict[Tensor, Shape]:
    """Returns shapes in terms of the other inputs' sizes. An axis starts empty unless it must equal something."""
    fed = set(symbols_in(size for tensor in graph.inputs if tensor not in states for size in tensor.shape))
    unknown = [s for s in symbols_in(size for tensor in states for size in tensor.shape) if s not in fed]
    checks = [node.definition.condition for node in graph.effects if isinstance(node.definition, Check)]
    comparisons = {s: [check for check in checks if _compares(check, s)] for s in unknown}
    settled: dict[Expr, Expr] = {}
    count = -1
    while count < len(settled):  # one size may settle another
        count = len(settled)
        for size in (s for s in unknown if s not in settled):
            conditions = [substitute(check, settled) for check in comparisons[size]]
            if (value := _required_value(size, conditions, fed)) is not None:
                settled[size] = value
    values = dict.fromkeys(unknown, ZERO) | settled
    return {tensor: tuple(as_size(substitute(index(size), values)) for size in tensor.shape) for tensor in states}


def with_start_feeds(program: Program, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the feeds with the values of a new state, to run a program whose state is still plain inputs."""
    if not program.state_pairs:
        return dict(feeds)
    inputs = program.input_tensors()
    states = {inputs[pair.input]: pair for pair in program.state_pairs}
    sizes = {
        size: found
        for name, tensor in inputs.items()
        for size, found in zip(tensor.shape, np.shape(feeds.get(name, ())), strict=False)
        if isinstance(size, Expr)
    }
    start = {}
    for tensor, shape in start_shapes(program.graph, states).items():
        pair = states[tensor]
        zeros = np.zeros([int(substitute(index(size), sizes).lo) for size in shape], tensor.dtype.numpy)
        start[pair.input] = zeros if pair.initial is None else pair.initial
    return {**start, **feeds}


def _required_value(size: Expr, conditions: Sequence[Expr], fed: set[Expr]) -> Expr | None:
    """Returns a value that meets all the conditions whatever is fed, if they mention one."""
    mentioned = [e for e in walk(*conditions) if e in fed or (e.is_const and e.dtype is INDEX and e.value > 1)]
    # Zero leaves a Concat's part empty. One comes last, as it only broadcasts.
    for value in (ZERO, *mentioned, ONE) if conditions else ():
        if all(substitute(condition, {size: value}) is TRUE for condition in conditions):
            return value
    return None


def _compares(condition: Expr, size: Expr) -> bool:
    if condition.op in ("and", "or"):
        return any(_compares(part, size) for part in condition.args)
    return condition.op == "eq" and size in condition.variables
