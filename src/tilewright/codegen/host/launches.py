"""What the host program needs to launch a kernel of the library on the sizes of one of its uses."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.codegen.host.steps import LaunchSizes
from tilewright.codegen.kernels import Lowered
from tilewright.codegen.library import KernelUse, flops_of
from tilewright.ir.expr import ZERO, index
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import Rewriter


@dataclass(frozen=True)
class Instance:
    name: str
    lowered: Lowered
    actual: Rewriter  # from the kernel's parameters to the graph's sizes
    launches: tuple[LaunchSizes, ...]  # one for each function


def instance_of(use: KernelUse, lowered: Lowered) -> Instance:
    definition, actual = use.entry.definition, Rewriter(use.arguments)
    flops = actual(flops_of(definition)) if isinstance(definition, Kernel) else ZERO
    buffers = definition.operands + definition.results
    traffic = actual(sum((index(buffer.size) * buffer.dtype.bytes for buffer in buffers), ZERO))
    launches = []
    for function in lowered.functions:
        arguments = tuple(map(actual, function.symbols))
        tasks, scratch_bytes = actual(index(function.tasks)), actual(function.scratch[1])
        launches.append(LaunchSizes(arguments, tasks, scratch_bytes, flops, traffic))
        flops = traffic = ZERO  # a profile counts the whole kernel's work once, with its first function
    return Instance(use.entry.name, lowered, actual, tuple(launches))
