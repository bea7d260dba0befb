"""Finds the stages that can finish a reduction while its results are still in registers."""

from __future__ import annotations

from tilewright.ir.definitions import Compute
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.ordered import is_ordered


def is_epilogue(reader: Compute, source: Buffer, producer: Compute) -> bool:
    """Whether a compute takes each result of a reduction at its own index, so that it can finish it in registers."""
    return (
        bool(producer.reduce_shape)
        and reader.reducer is None
        and not is_ordered(reader)
        and not is_ordered(producer)
        and reader.shape == producer.shape
        and [load.args for load in reader.loads if load.value == source] == [reader.axes]
    )


def epilogues(kernel: Kernel) -> dict[Buffer, Buffer]:
    """For each stage that is an epilogue, its reduction: the last, if it could finish several."""
    found = {}
    for source, producer in kernel.stages:
        readers = [stage for stage in kernel.stages if source in stage[1].operands]
        if source not in kernel.results and len(readers) == 1 and is_epilogue(readers[0][1], source, producer):
            found[readers[0][0]] = source
    return found
