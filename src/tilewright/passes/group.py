"""Groups computes into kernels, by structure alone.

A reduction always goes with its epilogue. Such a unit may then join the kernel that holds all its readers,
where the band model expects that to be faster. That is what finds softmax, the norms, attention,
and runs of convolutions whose results would overflow the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewright.ir.definitions import Compute
from tilewright.ir.expr import FAILURE
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.kernel import Kernel, pruned, reading
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import is_epilogue
from tilewright.passes.merging import Merged, with_merged_computes
from tilewright.schedule.cost.fusion_tiles import best_fusion_tile
from tilewright.schedule.gpu.fusion import launches
from tilewright.target import Target

MAX_STAGES = 15
HOPELESS = 1.15  # a kernel this much slower than its parts is not grown further

# A kernel in brief: for each stage its compute, and what it reads, counting stages from 0 and operands from -1 down.
_Wiring = tuple[tuple[Compute, tuple[int, ...]], ...]


def group_kernels(graph: Graph, target: Target) -> Graph:
    kernel_of = functools.cache(_kernel)

    def cost(wiring: _Wiring) -> float:
        return (
            launches(kernel_of(wiring), target.gpu)
            if target.gpu
            else best_fusion_tile(kernel_of(wiring), target).cycles
        )

    groups = _Grouping(graph, functools.cache(cost)).groups()

    def merged(group: list[Node]) -> Merged:
        wiring, operands = _wire(group)
        return kernel_of(wiring), operands, tuple(dict.fromkeys(origin for node in group for origin in node.origins))

    return with_merged_computes(graph, {node: merged(group) for node, group in groups.items()})


class _Grouping:
    def __init__(self, graph: Graph, cycles: Callable[[_Wiring], float]) -> None:
        self._nodes = [node for node in graph.nodes if isinstance(node.definition, Compute)]
        self._readers, self._outputs = graph.readers(), set(graph.outputs)
        self._cycles = cycles
        self._finishes = functools.cache(is_epilogue)
        self._stage_groups: dict[Node, list[Node]] = {}  # by their last node
        self._claims: dict[Node, float] = {}  # a unit's cycles alone, less what it can save as the end of a kernel

    def groups(self) -> dict[Node, list[Node]]:
        """The kernels, by their last node. Going forwards finds the best to end at each unit, net of what its members
        could have saved elsewhere; going backwards then takes those that remain. On a chain that is optimal."""
        for node in self._nodes:
            self._stage_groups[node] = self._stage_group(node)
            if len(self._stage_groups[node]) > 1:
                del self._stage_groups[self._stage_groups[node][0]]
        best = {node: self._best_group(node) for node in self._stage_groups}
        groups, taken = dict[Node, list[Node]](), set[Node]()
        for node in reversed(best):
            if node not in taken:
                groups[node] = best[node]
                taken.update(best[node])
        return groups

    def _stage_group(self, node: Node) -> list[Node]:
        for source, tensor in reversed(list(zip(_compute(node).operands, node.inputs, strict=True))):
            producer = tensor.node.definition
            is_private = len(self._readers[tensor]) == 1 and tensor not in self._outputs
            if is_private and isinstance(producer, Compute) and self._finishes(_compute(node), source, producer):
                return [tensor.node, node]
        return [node]

    def _best_group(self, last: Node) -> list[Node]:
        best = group = self._stage_groups[last]
        least = apart = self._cycles(_wire(group)[0])
        credit = 0.0
        while (producer := self._next_producer(group)) is not None:
            group = sorted(self._stage_groups[producer] + group, key=lambda node: node.serial)
            credit += self._claims[producer]
            apart += self._cycles(_wire(self._stage_groups[producer])[0])
            cycles = self._cycles(_wire(group)[0])
            if cycles - credit < least:
                best, least = group, cycles - credit
            elif cycles > HOPELESS * apart:
                break
        self._claims[last] = least
        return best

    def _next_producer(self, group: list[Node]) -> Node | None:
        """The latest unit that only this group reads."""
        producers = [
            t.node
            for node in group
            for t in node.inputs
            if t.node in self._stage_groups
            and t.node not in group
            and t not in self._outputs
            and len(self._readers[t]) <= len(group)
            and all(reader in group for reader in self._readers[t])
            # A stage inside another computes only what is read, but one that can fail must look at every element.
            and not any(FAILURE in _compute(member).body.sources for member in self._stage_groups[t.node])
        ]
        latest = max(producers, key=lambda node: node.serial, default=None)
        return latest if latest is not None and len(self._stage_groups[latest] + group) <= MAX_STAGES else None


def _compute(node: Node) -> Compute:
    assert isinstance(node.definition, Compute)
    return node.definition


def _wire(nodes: Sequence[Node]) -> tuple[_Wiring, list[Tensor]]:
    numbers = {node.output: n for n, node in enumerate(nodes)}
    operands = list(dict.fromkeys(t for node in nodes for t in node.inputs if t not in numbers))
    numbers.update((tensor, -1 - n) for n, tensor in enumerate(operands))
    return tuple([(_compute(node), tuple([numbers[t] for t in node.inputs])) for node in nodes]), operands


def _kernel(wiring: _Wiring) -> Kernel:
    buffers = {n: Buffer(f"t{n}", compute.shape, compute.dtype) for n, (compute, _) in enumerate(wiring)}
    for compute, sources in wiring:
        for operand, n in zip(compute.operands, sources, strict=True):
            buffers.setdefault(n, operand._replace(name=f"a{-1 - n}"))
    stages = tuple(
        (buffers[n], reading(compute, [buffers[source] for source in sources]))
        for n, (compute, sources) in enumerate(wiring)
    )
    return pruned(Kernel(tuple(buffer for n, buffer in buffers.items() if n < 0), stages, (stages[-1][0],)))
