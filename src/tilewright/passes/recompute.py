"""Computes a cheap tensor again for its late readers, if what it comes from is kept until then anyway.

That is mostly for gradients, which read the values of the forward pass long after it. If the backward pass reads
both x and y = relu(x * a + b), then y is freed after its forward readers, and computed from x again when it is needed.

Time is counted in reductions, as those do nearly all of a model's work.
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
MIN_ELEMENTS = 1 << 14  # a smaller tensor is not worth the work
MAX_COST = 32  # instructions for each element, counting one more for each node
NEGLIGIBLE_SHARE = 1 / 8  # of a tensor's size; keeping an input up to this large is taken to be free


class _Chain(NamedTuple):
    """A way to compute a tensor again: from a `root` that is kept, at a `cost` for each element."""

    root: Tensor
    cost: int


def recompute(graph: Graph) -> Graph:
    plan = _RecomputePlan(graph)
    if not plan.late_readers:
        return graph
    new_inputs: dict[Node, list[Tensor]] = {}

    @functools.cache
    def second_copy(tensor: Tensor) -> Tensor:  # MAX_COST bounds the recursion.
        pairs = zip(tensor.node.inputs, new_inputs[tensor.node], strict=True)
        return copy(tensor.node, [second_copy(old) if old in plan.repeatable else new for old, new in pairs]).output

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        new_inputs[node] = inputs
        pairs = zip(node.inputs, inputs, strict=True)
        operands = [second_copy(old) if node in plan.late_readers.get(old, ()) else new for old, new in pairs]
        return None if operands == inputs else copy(node, operands).outputs

    return transform(graph, visit)


class _RecomputePlan:
    def __init__(self, graph: Graph) -> None:
        self.late_readers: dict[Tensor, set[Node]] = {}  # These read a second copy of the tensor.
        self.repeatable: set[Tensor] = set()  # the tensors that such a copy may compute again on its way
        is_reduction = (isinstance(node.definition, Compute) and bool(node.definition.reducer) for node in graph.nodes)
        self._time = dict(zip(graph.nodes, itertools.accumulate(is_reduction), strict=True))
        self._readers = graph.readers()
        self._always_kept = {*graph.inputs, *graph.outputs}
        self._chains = {tensor: _Chain(tensor, cost=0) for tensor in graph.inputs}
        self._cost = functools.cache(_cost)
        self._is_factor = functools.cache(_is_factor)
        for node in graph.nodes:
            for tensor in node.outputs:
                if self._readers[tensor]:
                    self._decide(tensor)

    def _decide(self, tensor: Tensor) -> None:
        """Makes a tensor a link of a chain, or else a root if it is kept for long."""
        readers = self._readers[tensor]
        times = [self._time[node] for node in (tensor.node, *readers)]
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]  # before each reader
        longest_gap, first_late = max((gap, i) for i, gap in enumerate(gaps))
        has_late_readers = longest_gap >= MIN_GAP
        chain = self._chain_to(tensor)
        if chain is not None and has_late_readers:
            if self._is_kept_until(chain.root, readers[first_late]):
                self.late_readers[tensor] = set(readers[first_late:])
            else:
                chain = None
        if chain is not None:
            self._chains[tensor] = chain
            self.repeatable.add(tensor)
        elif has_late_readers or tensor in self._always_kept:
            self._chains[tensor] = _Chain(tensor, cost=0)

    def _is_kept_until(self, root: Tensor, reader: Node) -> bool:
        """Whether a root lives until a reader runs anyway, or nearly."""
        return root in self._always_kept or self._time[self._readers[root][-1]] + MIN_GAP > self._time[reader]

    def _chain_to(self, tensor: Tensor) -> _Chain | None:
        """Returns a cheap way to compute a tensor again, if all its large inputs come from one root."""
        compute = tensor.node.definition
        size = typical(tensor.size)
        if not isinstance(compute, Compute) or tensor in self._always_kept or size < MIN_ELEMENTS:
            return None
        large = [x for x in tensor.node.inputs if x.array is None and typical(x.size) > NEGLIGIBLE_SHARE * size]
        if not all(x in self._chains for x in large):
            return None
        roots = {self._chains[x].root for x in large}
        if len(roots) != 1:
            return None
        cost = self._cost(compute) + sum(self._chains[x].cost for x in large)
        if cost > MAX_COST or not self._copies_round_alike(tensor, compute):
            return None
        return _Chain(roots.pop(), int(cost))

    def _copies_round_alike(self, tensor: Tensor, compute: Compute) -> bool:
        """A multiplication could become an FMA in just one copy, and the gradient of a maximum would then miss it."""
        return compute.body.op != "mul" or all(
            self._is_factor(reader.definition, reader.definition.operands[reader.inputs.index(tensor)])
            for reader in self._readers[tensor]
            if isinstance(reader.definition, Compute)
        )


def _cost(compute: Compute) -> float:
    is_costly = compute.reducer or FAILURE in compute.body.sources or selectors(compute.body)
    return math.inf if is_costly else arithmetic(compute.body) + 1


def _is_factor(reader: Compute, source: Buffer) -> bool:
    """Whether all that a compute does with an operand is to multiply it."""
    loads = {load for load in reader.loads if load.value == source}
    return reader.body not in loads and all(e.op == "mul" or loads.isdisjoint(e.args) for e in walk(reader.body))
