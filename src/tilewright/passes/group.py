"""Groups computes into kernels, by structure alone.

A reduction and its epilogue always go together, as a stage group. A stage group may then join the kernel that holds all
its readers, where the cost model expects that to be faster. Softmax, for example, is three stage groups:

    m[i] = max of x[i, k]        s[i] = sum of exp(x[i, k] - m[i])        y[i, j] = exp(x[i, j] - m[i]) / s[i]

Only y reads s, so s may join y's kernel. That kernel then holds both readers of m, so m may join it too. The same
search finds the norms, attention, and runs of convolutions whose results would overflow the cache.

Where the estimates with and without a stage group are close, the choice is a knob, which the tuner tries.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import xxhash

from tilewright.ir.definitions import Compute
from tilewright.ir.digest import Describer
from tilewright.ir.expr import FAILURE
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.kernel import Kernel, pruned, reading
from tilewright.ir.loops import Buffer
from tilewright.ir.panels import has_chosen_weights
from tilewright.ir.printer import formula
from tilewright.ir.reductions import is_epilogue
from tilewright.passes.merging import MergedNode, with_merged_computes
from tilewright.schedule.cost.fusion_tiles import best_fusion_tile
from tilewright.schedule.gpu.fusion import launches
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

MAX_STAGES = 15  # in one kernel
MAX_SLOWDOWN = 1.15  # a kernel that costs this many times its stage groups run apart is not grown further
LEEWAY = 0.1  # of a kernel's time; another grouping that is expected to lose less is offered to the tuner

# A cheap key that stands for a kernel: each stage's compute, and the sources that it reads. Sources number the stages
# 0, 1, 2... and the kernel's inputs -1, -2, -3...
_Wiring = tuple[tuple[Compute, tuple[int, ...]], ...]
# What kernels are expected to cost on one target, by their digests. Earlier compiles may have filled it in.
Estimates = dict[str, float]


def group_kernels(graph: Graph, target: Target, knobs: Knobs, estimates: Estimates | None = None) -> Graph:
    kernel_of, describer = functools.cache(_kernel), Describer()

    def estimate(wiring: _Wiring) -> float:
        if target.gpu:
            return launches(kernel_of(wiring), target.gpu)
        return best_fusion_tile(kernel_of(wiring), target).cycles

    @functools.cache
    def cost(wiring: _Wiring) -> float:
        if estimates is None:
            return estimate(wiring)
        if (key := describer.digest(wiring)) not in estimates:
            estimates[key] = estimate(wiring)
        return estimates[key]

    def merged(nodes: list[Node]) -> MergedNode:
        wiring, inputs = _wire(nodes)
        origins = dict.fromkeys(origin for node in nodes for origin in node.origins)
        return MergedNode(kernel_of(wiring), inputs, tuple(origins))

    def choose(costs: Mapping[_Wiring, float]) -> _Wiring:
        """Picks among kernels that end at one stage group, given what each is expected to cost."""
        best = min(costs, key=costs.__getitem__)
        close = {len(wiring): wiring for wiring in costs if costs[wiring] - costs[best] <= LEEWAY * cost(best)}
        if len(close) == 1 or target.gpu:
            return best
        stage_count = knobs.choice(knob_name(best), [len(best), *close])
        return close.get(stage_count, best)  # an equal kernel elsewhere may have had other producers

    @functools.cache
    def knob_name(wiring: _Wiring) -> str:
        stages = "\n".join(formula(buffer.name, compute) for buffer, compute in kernel_of(wiring).stages)
        return f"grouping {xxhash.xxh3_64_hexdigest(stages.encode(errors='replace'))}"

    kernels = _Grouping(graph, cost, choose).kernels()
    return with_merged_computes(graph, {last: merged(nodes) for last, nodes in kernels.items()})


def as_one_kernel(nodes: Sequence[Node]) -> Node:
    """Returns a kernel of some computes, whose result is the last one's, for a pass that needs them together."""
    wiring, inputs = _wire(nodes)
    return Node(_kernel(wiring), inputs, nodes[-1].origins)


class _Grouping:
    """Chooses the kernels by dynamic programming, which is optimal on a chain.

    Going forwards finds the best kernel to end at each stage group, net of what the groups that it absorbs would have
    cost otherwise. Going backwards then takes each such kernel whose last group no later kernel has absorbed.
    """

    def __init__(
        self, graph: Graph, cost: Callable[[_Wiring], float], choose: Callable[[Mapping[_Wiring, float]], _Wiring]
    ) -> None:
        self._choose = choose
        self._nodes = [node for node in graph.nodes if isinstance(node.definition, Compute)]
        self._readers = graph.readers()
        self._outputs = set(graph.outputs)
        self._wiring_cost = cost
        self._is_epilogue = functools.cache(is_epilogue)
        self._stage_groups: dict[Node, list[Node]] = {}  # by their last node
        self._net_costs: dict[Node, float] = {}  # a stage group's cost alone, less what it saves by ending a kernel

    def kernels(self) -> dict[Node, list[Node]]:
        """Returns the nodes of each kernel, by its last node."""
        for node in self._nodes:
            reduction = self._reduction_finished_by(node)
            if reduction is None:
                self._stage_groups[node] = [node]
            else:
                del self._stage_groups[reduction]
                self._stage_groups[node] = [reduction, node]
        candidates = {last: self._kernels_ending_at(last) for last in self._stage_groups}
        kernels: dict[Node, list[Node]] = {}
        taken: set[Node] = set()
        for last in reversed(candidates):
            if last not in taken:
                nodes_of, net_costs = candidates[last]
                kernels[last] = nodes_of[self._choose(net_costs)]
                taken.update(kernels[last])
        return kernels

    def _reduction_finished_by(self, node: Node) -> Node | None:
        """Returns the reduction whose epilogue and only reader is `node`, if there is one."""
        for source, tensor in zip(reversed(_compute(node).operands), reversed(node.inputs), strict=True):
            producer = tensor.node.definition
            is_private = len(self._readers[tensor]) == 1 and tensor not in self._outputs
            if is_private and isinstance(producer, Compute) and self._is_epilogue(_compute(node), source, producer):
                return tensor.node
        return None

    def _kernels_ending_at(self, last: Node) -> tuple[dict[_Wiring, list[Node]], dict[_Wiring, float]]:
        """Returns the nodes of each kernel that is worth a thought, and its net cost."""
        nodes = self._stage_groups[last]
        cost_apart = self._cost(nodes)
        absorbed_cost = 0.0
        wiring, _ = _wire(nodes)
        candidates, net_costs = {wiring: nodes}, {wiring: cost_apart}
        while (producer := self._next_producer(nodes)) is not None:
            nodes = sorted(self._stage_groups[producer] + nodes, key=lambda node: node.serial)
            absorbed_cost += self._net_costs[producer]
            cost_apart += self._cost(self._stage_groups[producer])
            wiring, _ = _wire(nodes)
            cost = self._wiring_cost(wiring)
            if cost - absorbed_cost >= min(net_costs.values()) and cost > MAX_SLOWDOWN * cost_apart:
                break
            candidates[wiring], net_costs[wiring] = nodes, cost - absorbed_cost
        self._net_costs[last] = min(net_costs.values())
        return candidates, net_costs

    def _cost(self, nodes: Sequence[Node]) -> float:
        wiring, _ = _wire(nodes)
        return self._wiring_cost(wiring)

    def _next_producer(self, nodes: list[Node]) -> Node | None:
        """Returns the last node of the latest stage group that may join a kernel, if there is room for it."""
        producers = [tensor.node for node in nodes for tensor in node.inputs if self._may_join(tensor, nodes)]
        latest = max(producers, key=lambda node: node.serial, default=None)
        if latest is None or len(self._stage_groups[latest]) + len(nodes) > MAX_STAGES:
            return None
        return latest

    def _may_join(self, tensor: Tensor, nodes: list[Node]) -> bool:
        """Whether the stage group that produces a tensor may join the kernel of `nodes`."""
        if tensor.node not in self._stage_groups or tensor.node in nodes or tensor in self._outputs:
            return False
        readers = self._readers[tensor]
        if len(readers) > len(nodes) or not all(reader in nodes for reader in readers):
            return False
        members = self._stage_groups[tensor.node]
        # Only a run knows how many experts are chosen, so such a product must be free to share out any of its axes.
        if any(has_chosen_weights(_compute(node)) for node in (*nodes, *members)):
            return False
        # A stage inside another computes only what is read, but one that can fail must look at every element.
        return not any(FAILURE in _compute(member).body.sources for member in members)


def _compute(node: Node) -> Compute:
    assert isinstance(node.definition, Compute)
    return node.definition


def _wire(nodes: Sequence[Node]) -> tuple[_Wiring, list[Tensor]]:
    """Returns the wiring of a kernel of these nodes, and its inputs."""
    numbers = {node.output: i for i, node in enumerate(nodes)}
    inputs = list(dict.fromkeys(tensor for node in nodes for tensor in node.inputs if tensor not in numbers))
    numbers.update((tensor, -1 - i) for i, tensor in enumerate(inputs))
    wiring = [(_compute(node), tuple([numbers[tensor] for tensor in node.inputs])) for node in nodes]
    return tuple(wiring), inputs


def _kernel(wiring: _Wiring) -> Kernel:
    buffers = {i: Buffer(f"t{i}", compute.shape, compute.dtype) for i, (compute, _) in enumerate(wiring)}
    for compute, sources in wiring:
        for operand, source in zip(compute.operands, sources, strict=True):
            buffers.setdefault(source, operand._replace(name=f"a{-1 - source}"))
    stages = tuple(
        (buffers[i], reading(compute, [buffers[source] for source in sources]))
        for i, (compute, sources) in enumerate(wiring)
    )
    inputs = tuple(buffer for source, buffer in buffers.items() if source < 0)
    output = buffers[len(wiring) - 1]
    return pruned(Kernel(inputs, stages, (output,)))
