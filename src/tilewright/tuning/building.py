"""The first half of a trial: from a schedule's steps to machine code. Both ends are small, plain data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.codegen.weights import Packing, WeightBlob
from tilewright.driver.build import Build
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.ir.program import Port, Program
from tilewright.runtime.executable import Executable
from tilewright.runtime.threads import Threads
from tilewright.schedule.calls import Step
from tilewright.schedule.trace import replay
from tilewright.target import Target
from tilewright.tuning.workload import Workload

WeightLayout = tuple[tuple[tuple[Buffer, ...], Packing | None], ...]


@dataclass(frozen=True)
class Built:
    """An executable without its weights, and how to lay those out. Equal ones have the same code."""

    executable: Executable = field(compare=False)
    layout: WeightLayout
    code: Hashable
    threads: Threads | None = None  # to run it on, if not the usual ones


def build(workload: Workload, steps: Sequence[Step], target: Target) -> Built:
    blanks = {b: np.broadcast_to(np.zeros((), b.dtype.numpy), tuple(map(typical, b.shape))) for b in workload.weights}
    graph = workload.graph(blanks)
    program = Program(graph, _ports(graph.inputs), _ports(graph.outputs))
    pipeline = Build(program, target, scheduler=lambda kernel, _: replay(kernel, steps))
    pipeline.graph = graph  # it is a kernel already, so no pass may touch it
    weights, pipeline.host.weights = pipeline.host.weights, WeightBlob()
    buffers = {id(blank): buffer for buffer, blank in blanks.items()}
    layout = tuple((tuple(buffers[id(blank)] for blank in sources), packing) for sources, packing in weights.placed)
    executable = pipeline.executable()
    return Built(executable, layout, (executable.objects, executable.device))


def laid_out(layout: WeightLayout, arrays: Mapping[Buffer, np.ndarray]) -> np.ndarray:
    """The weights that a built executable lacks."""
    weights = WeightBlob()
    for sources, packing in layout:
        weights.place([arrays[source] for source in sources], packing)
    return weights.pack_weights()


def _ports(tensors: Sequence[Tensor]) -> tuple[Port, ...]:
    """Named by position. A kernel sees strings as their numbers, and so does a trial."""
    ports = []
    for n, tensor in enumerate(tensors):
        dtype = BY_NAME[tensor.dtype.numpy.name] if tensor.dtype.kind == "string" else tensor.dtype
        ports.append(Port(str(n), dtype, tuple(map(str, tensor.shape))))
    return tuple(ports)
