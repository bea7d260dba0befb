"""Finds the contractions that can take the rows and columns of a dynamic image as one run, within a fusion tile.

Layout keeps those two axes apart, so that a fusion tile can cut both. But an image that turns out to be three columns
wide would then fill only three rows of each register tile, and load all the weights again for each of its own rows.
Inside the tile the two axes can be fused after all, if the operand and the result are stored without gaps.
"""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.ir.contraction import contraction_of
from tilewright.ir.definitions import Compute
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import is_epilogue
from tilewright.schedule.cost.register_tiles import Counts
from tilewright.schedule.cost.stages import Region
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Target


def may_join_rows(buffer: Buffer, stages: Mapping[Buffer, Compute], target: Target) -> bool:
    """Whether a stage multiplies each pixel of an earlier stage by weights, for a later one.

    With an epilogue it cannot be done, as bound inference would give each register tile whole rows of the image.
    """
    compute = stages[buffer]
    contraction = contraction_of(compute)
    if contraction is None or not contraction.has_weights or contraction.left.value not in stages:
        return False
    pixel = contraction.rows[-2:]
    if len(pixel) < 2 or isinstance(pixel[-1].extent, int):
        return False
    if not pixel == compute.axes[-3:-1] == contraction.left.args[-3:-1]:
        return False
    readers = [reader for reader in stages.values() if buffer in reader.operands]
    if not readers or any(is_epilogue(reader, buffer, compute) for reader in readers):
        return False
    intrinsic = intrinsic_for(compute, contraction, target.fast_intrinsics)
    return intrinsic is None or intrinsic.scope == "vector"


def has_rows_to_join(kernel: Kernel, regions: Mapping[Buffer, Region], target: Target) -> Counts:
    """Whether a fusion tile, or each of many, gives several rows of the image to every stage that could join them."""
    stages = dict(kernel.stages)
    has_rows = True
    for buffer in stages:
        if may_join_rows(buffer, stages, target):
            has_rows = has_rows & (regions[buffer][-3] > 1)
    return has_rows
