"""Finds room for a long-lived tensor in an output that is not yet written."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright.codegen.host.memory import Memory, Space
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.kernel import Alias, Kernel

MIN_BYTES = 8 << 20  # of an output that is worth reusing
MIN_LIFE = 32  # in nodes; a tensor that is soon done with is better off in memory that is in cache


class OutputReuse:
    def __init__(self, graph: Graph, outputs: Mapping[Tensor, Memory]) -> None:
        """`outputs` has the memory of the tensors that are written straight into the model's outputs."""
        self.spaces: dict[Tensor, Space] = {}
        for tensor, memory in outputs.items():
            if memory.place.area == "output" and isinstance(tensor.size, int) and tensor.node.inputs:
                size = tensor.size * tensor.dtype.bytes
                if size >= MIN_BYTES:
                    self.spaces[tensor] = Space(memory.place, limit=size)
        self._times = {node: time for time, node in enumerate(graph.nodes)} if self.spaces else {}
        self._last_read = _last_reads(graph, self._times)

    def take(self, tensor: Tensor) -> Memory | None:
        """Returns memory in an output that is written only after the last read of `tensor`, if there is any."""
        if not self.spaces or not isinstance(tensor.size, int) or not isinstance(tensor.node.definition, Kernel):
            return None
        last_read = self._last_read.get(tensor, math.inf)
        if last_read - self._times[tensor.node] < MIN_LIFE:
            return None
        for output, space in self.spaces.items():
            is_aligned = tensor.dtype.bytes <= output.dtype.bytes
            if is_aligned and last_read < self._times[output.node]:
                memory = space.take(tensor.size * tensor.dtype.bytes)
                if memory is not None:
                    return memory
        return None


def _last_reads(graph: Graph, times: Mapping[Node, int]) -> dict[Tensor, float]:
    """Returns the time at which each tensor is last read, itself or through an alias."""
    last_read: dict[Tensor, float] = dict.fromkeys(graph.outputs, math.inf)
    for node, time in reversed(list(times.items())):
        end = last_read.get(node.output, time) if isinstance(node.definition, Alias) else time
        for tensor in node.inputs:
            last_read[tensor] = max(last_read.get(tensor, end), end)
    return last_read
