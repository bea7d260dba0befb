"""Groups computes into kernels, by structure alone.

A reduction always goes with its epilogue. Walking backwards, each such unit then joins the kernel that holds all its
readers, if the band model expects the two to be faster together. That is what finds softmax, the norms, attention,
and runs of convolutions whose results would overflow the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.ir.definitions import Compute
from tilewright.ir.expr import FAILURE
from tilewright.ir.graph import Graph, Node, Tensor, copy, is_effect
from tilewright.ir.kernel import Kernel, pruned, reading
from tilewright.ir.loops import Buffer
from tilewright.schedule.bands import best_band
from tilewright.schedule.units import is_epilogue
from tilewright.target import Target

MAX_STAGES = 10

# A kernel in brief: for each stage its compute, and what it reads, counting stages from 0 and operands from -1 down.
_Wiring = tuple[tuple[Compute, tuple[int, ...]], ...]


def group_kernels(graph: Graph, target: Target) -> Graph:
    readers, outputs = graph.readers(), set(graph.outputs)
    kernel_of, finishes = functools.cache(_kernel), functools.cache(is_epilogue)

    @functools.cache
    def cycles(wiring: _Wiring) -> float:
        return best_band(kernel_of(wiring), target).cycles

    def unit_of(node: Node, compute: Compute) -> list[Node]:
        for source, tensor in reversed(list(zip(compute.operands, node.inputs, strict=True))):
            producer = tensor.node.definition
            is_private = len(readers[tensor]) == 1 and tensor not in outputs
            if is_private and isinstance(producer, Compute) and finishes(compute, source, producer):
                return [tensor.node, node]
        return [node]

    def gains(unit: list[Node], group: list[Node]) -> bool:
        # A stage inside another computes only what is read, but one that can fail must look at every element.
        if len(unit + group) > MAX_STAGES or any(FAILURE in _compute(node).body.sources for node in unit):
            return False
        return cycles(_wire(unit + group)[0]) < cycles(_wire(unit)[0]) + cycles(_wire(group)[0])

    groups: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.definition, Compute) and node not in groups:
            unit, group = unit_of(node, node.definition), None
            if node.output not in outputs:
                group, *others = (groups.get(reader) for reader in readers[node.output])
                group = group if all(other is group for other in others) else None
            if group is not None and gains(unit, group):
                group[:0] = unit
                group.sort(key=lambda member: member.serial)
            else:
                group = unit
            groups.update(dict.fromkeys(unit, group))

    new = {tensor: tensor for tensor in graph.inputs}
    effects = []
    for node in graph.nodes:
        if node not in groups:
            made = copy(node, [new[t] for t in node.inputs])
            effects += [made] if is_effect(made) else []
        elif node is groups[node][-1]:
            wiring, operands = _wire(groups[node])
            origins = tuple(dict.fromkeys(origin for member in groups[node] for origin in member.origins))
            made = Node(kernel_of(wiring), [new[t] for t in operands], origins)
        else:
            continue
        new.update(zip(node.outputs, made.outputs, strict=True))
    return Graph(graph.inputs, tuple(new[t] for t in graph.outputs), tuple(effects))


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
