"""What the host program needs to launch a kernel of the library on the sizes of one of its uses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.codegen.host.steps import LaunchSizes
from tilewright.codegen.kernels import KernelInterface
from tilewright.codegen.library import KernelUse, flops_of
from tilewright.ir.expr import ZERO, Expr, index
from tilewright.ir.graph import Type
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import Rewriter


@dataclass(frozen=True)
class Instance:
    """A kernel of the library, with its sizes in terms of the graph's symbols."""

    name: str
    interface: KernelInterface
    temporaries: tuple[Type, ...]
    launches: tuple[LaunchSizes, ...]  # one for each function
    few_rows: tuple[Expr, Instance] | None  # a condition, and the version to launch instead if it holds


def instance_of(use: KernelUse, kernels: Mapping[str, KernelInterface]) -> Instance:
    definition, interface = use.entry.definition, kernels[use.entry.name]
    actual = Rewriter(use.arguments)  # from the kernel's parameters to the graph's sizes
    flops = actual(flops_of(definition)) if isinstance(definition, Kernel) else ZERO
    buffers = definition.operands + definition.results
    traffic = actual(sum((index(buffer.size) * buffer.dtype.bytes for buffer in buffers), ZERO))
    launches = []
    for position, signature in enumerate(interface.signatures):
        arguments = tuple(map(actual, signature.symbols))
        tasks, scratch_bytes = actual(signature.tasks), actual(signature.scratch_bytes)
        if position == interface.base_copy:  # it may not run
            launches.append(LaunchSizes(arguments, tasks, scratch_bytes, ZERO, ZERO))
            continue
        launches.append(LaunchSizes(arguments, tasks, scratch_bytes, flops, traffic))
        flops = traffic = ZERO  # a profile counts the whole kernel's work once, with its first function
    temporaries = tuple(Type(actual.shape(buffer.shape), buffer.dtype) for buffer in interface.temporaries)
    few_rows = None
    if use.few_rows is not None:
        condition, version = use.few_rows
        few_rows = condition, instance_of(version, kernels)
    return Instance(use.entry.name, interface, temporaries, tuple(launches), few_rows)
