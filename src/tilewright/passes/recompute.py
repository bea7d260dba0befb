"""Computes a cheap tensor again for its late readers, if what it comes from is kept until then anyway.

That is mostly for gradients, which read the values of the forward pass long after it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.cost import arithmetic, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import FAILURE, walk
from tilewright.ir.graph import Graph, Node, Tensor, copy, transform
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer

MIN_GAP = 16  # reductions between two reads, for the second to count as late
MIN_ELEMENTS = 1 << 14
MAX_COST = 32  # instructions for each element, counting one more for each node
SMALL = 1 / 8  # of a tensor's size: an input below this is not worth a thought


class _Chain(NamedTuple):
    root: Tensor  # which is kept
    cost: int


def recompute(graph: Graph) -> Graph:
    late, repeatable = _plan(graph)
    if not late:
        return graph
    first_inputs: dict[Node, list[Tensor]] = {}

    @functools.cache
    def again(tensor: Tensor) -> Tensor:  # MAX_COST bounds the recursion
        pairs = zip(tensor.node.inputs, first_inputs[tensor.node], strict=True)
        return copy(tensor.node, [again(old) if old in repeatable else new for old, new in pairs]).output

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        first_inputs[node] = inputs
        given = [again(old) if node in late.get(old, ()) else new for old, new in zip(node.inputs, inputs, strict=True)]
        return None if given == inputs else copy(node, given).outputs

    return transform(graph, visit)


def _plan(graph: Graph) -> tuple[dict[Tensor, set[Node]], set[Tensor]]:
    """The readers that get a second copy of each tensor, and all the tensors that such a copy may repeat."""
    ticks = (isinstance(node.definition, Compute) and bool(node.definition.reducer) for node in graph.nodes)
    clock, readers = dict(zip(graph.nodes, itertools.accumulate(ticks), strict=True)), graph.readers()
    lasting, cost_of, is_factor = {*graph.inputs, *graph.outputs}, functools.cache(_cost), functools.cache(_is_factor)
    chains = {tensor: _Chain(tensor, 0) for tensor in graph.inputs}
    late, repeatable = dict[Tensor, set[Node]](), set[Tensor]()

    def rounds_alike(tensor: Tensor, compute: Compute) -> bool:
        """A product may be fused with a sum in just one of its copies, and the gradient of a maximum would miss it."""
        return compute.body.op != "mul" or all(
            is_factor(reader.definition, reader.definition.operands[reader.inputs.index(tensor)])
            for reader in readers[tensor]
            if isinstance(reader.definition, Compute)
        )

    def chain_to(tensor: Tensor) -> _Chain | None:
        compute, size = tensor.node.definition, typical(tensor.size)
        if not isinstance(compute, Compute) or tensor in lasting or size < MIN_ELEMENTS:
            return None
        large = [t for t in tensor.node.inputs if t.array is None and typical(t.size) > SMALL * size]
        if not all(t in chains for t in large) or len(roots := {chains[t].root for t in large}) != 1:
            return None
        cost = cost_of(compute) + sum(chains[t].cost for t in large)
        return _Chain(roots.pop(), int(cost)) if cost <= MAX_COST and rounds_alike(tensor, compute) else None

    for tensor in (tensor for node in graph.nodes for tensor in node.outputs if readers[tensor]):
        times = [clock[node] for node in (tensor.node, *readers[tensor])]
        gap, first_late = max((later - earlier, n) for n, (earlier, later) in enumerate(itertools.pairwise(times)))
        chain = chain_to(tensor)
        if chain and gap >= MIN_GAP:
            if chain.root in lasting or clock[readers[chain.root][-1]] + MIN_GAP > times[first_late + 1]:
                late[tensor] = set(readers[tensor][first_late:])
            else:
                chain = None
        if chain:
            chains[tensor] = chain
            repeatable.add(tensor)
        elif gap >= MIN_GAP or tensor in lasting:
            chains[tensor] = _Chain(tensor, 0)
    return late, repeatable


def _cost(compute: Compute) -> float:
    is_costly = compute.reducer or FAILURE in compute.body.sources or selectors(compute.body)
    return math.inf if is_costly else arithmetic(compute.body) + 1


def _is_factor(reader: Compute, source: Buffer) -> bool:
    """Whether all that a compute does with an operand is to multiply it."""
    loads = {load for load in reader.loads if load.value == source}
    return reader.body not in loads and all(e.op == "mul" or loads.isdisjoint(e.args) for e in walk(reader.body))
