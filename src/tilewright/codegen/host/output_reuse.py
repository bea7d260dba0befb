"""Finds room for a long-lived tensor in an output that is not yet written."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright.codegen.host.memory import Memory, Space
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.kernel import Alias, Kernel

MIN_BYTES = 8 << 20  # of an output that lends
MIN_LIFE = 32  # nodes; a tensor that is soon done with is better off in memory that is in cache


class OutputReuse:
    def __init__(self, graph: Graph, outputs: Mapping[Tensor, Memory]) -> None:
        """`outputs` has the memory of the tensors that are written straight into the model's outputs."""
        self.spaces = {
            tensor: Space(memory.place, tensor.size * tensor.dtype.bytes)
            for tensor, memory in outputs.items()
            if memory.place.area == "output" and isinstance(tensor.size, int) and tensor.node.inputs
            if tensor.size * tensor.dtype.bytes >= MIN_BYTES
        }
        self._times = {node: time for time, node in enumerate(graph.nodes if self.spaces else ())}
        self._last_read: dict[Tensor, float] = dict.fromkeys(graph.outputs, math.inf)
        for node, time in reversed(self._times.items()):
            end = self._last_read.get(node.output, time) if isinstance(node.definition, Alias) else time
            for tensor in node.inputs:
                self._last_read[tensor] = max(self._last_read.get(tensor, end), end)

    def take(self, tensor: Tensor) -> Memory | None:
        end = self._last_read.get(tensor, math.inf)
        if not self.spaces or not isinstance(tensor.size, int) or not isinstance(tensor.node.definition, Kernel):
            return None
        for output, space in self.spaces.items() if end - self._times[tensor.node] >= MIN_LIFE else ():
            is_free = end < self._times[output.node] and tensor.dtype.bytes <= output.dtype.bytes
            if is_free and (memory := space.take(tensor.size * tensor.dtype.bytes)):
                return memory
        return None
