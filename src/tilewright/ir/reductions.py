"""What the form of a reduction says about its schedule: which way it runs through memory, and what finishes it."""

from __future__ import annotations

from tilewright.ir.contraction import is_weight, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer


def is_epilogue(reader: Compute, source: Buffer, producer: Compute) -> bool:
    """Whether a compute takes each result of a reduction at its own index, so that it can finish it in registers."""
    return (
        bool(producer.reduce_shape)
        and reader.reducer is None
        and reader.shape == producer.shape
        and [load.args for load in reader.loads if load.value == source] == [reader.axes]
    )


def is_row_reduction(compute: Compute) -> bool:
    """Whether a reduction runs along memory, so that its vectors should too."""
    if not compute.reducer or not compute.axes:
        return compute.reducer is not None
    if not compute.reduce_axes or typical(compute.reduce_shape[-1]) < min(8, typical(compute.shape[-1])):
        return False
    # Weights can be packed for vectors across rows, so only other reads can make that way gather.
    across = sum(stride(load, compute.axes[-1]) not in (ZERO, ONE) for load in compute.loads if not is_weight(load))
    along = sum(stride(load, compute.reduce_axes[-1]) not in (ZERO, ONE) for load in compute.loads)
    return along < across


def epilogues(kernel: Kernel) -> dict[Buffer, Buffer]:
    """For each stage that is an epilogue, its reduction: the last, if it could finish several."""
    found = {}
    for source, producer in kernel.stages:
        readers = [stage for stage in kernel.stages if source in stage[1].operands]
        if source not in kernel.results and len(readers) == 1 and is_epilogue(readers[0][1], source, producer):
            found[readers[0][0]] = source
    return found
