"""The analytic default schedule, written with the same steps that a user has.

A kernel of several units is cut into bands, which the threads share; a lone unit shares out its own outer loops.
Within that, a contraction gets register tiles over packed panels, and anything else gets vectors.
"""

from __future__ import annotations

from tilewright.ir.contraction import as_contraction
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.schedule.bands import UNCUT, best_band, best_strip, stage_cycles
from tilewright.schedule.contractions import schedule_contraction
from tilewright.schedule.schedule import Level, Schedule
from tilewright.schedule.units import Unit, epilogues
from tilewright.schedule.vectors import schedule_vectors
from tilewright.target import Target

MIN_PARALLEL_CYCLES = 4000


def default_schedule(kernel: Kernel, target: Target) -> Schedule:
    schedule = Schedule(kernel)
    finished = epilogues(kernel)
    pairs = [
        (schedule[buffer.name], schedule[finished.get(buffer, buffer).name])
        for buffer, _ in kernel.stages
        if buffer not in finished.values()
    ]
    cycles = sum(stage_cycles(compute, target) for _, compute in kernel.stages)
    is_open = any(not isinstance(size, int) for _, compute in kernel.stages for size in compute.shape)
    threads = target.threads if cycles >= MIN_PARALLEL_CYCLES or is_open else 1
    units = [
        Unit(host, anchor, list(host.axes), [typical(size) for size in host.buffer.shape], [False] * len(host.axes))
        for host, anchor in pairs
    ]
    if len(units) == 1:
        units[0].threads = threads
    else:
        _cut_into_bands(kernel, units, target, threads)
    for unit in units:
        contraction = as_contraction(unit.anchor.compute)
        if contraction and contraction.columns[-1] is unit.anchor.compute.axes[-1]:
            schedule_contraction(unit, contraction, target)
        else:
            schedule_vectors(unit, target)
    return schedule


def _cut_into_bands(kernel: Kernel, units: list[Unit], target: Target, threads: int) -> None:
    band, root = best_band(kernel, target), units[-1]
    stage, outer = root.host, []
    for unit in units:
        unit.narrow(band.regions[unit.host.buffer])
    for n, (axis, granule) in enumerate(zip(stage.axes, band.granules, strict=True)):
        # An open size is always cut, as it may turn out to be large, unless it is the vectors' axis.
        if root.is_cut[n] or not (isinstance(axis.extent, int) or granule == UNCUT or axis is stage.axes[-1]):
            bands, root.loops[n] = stage.split(axis, -(-root.sizes[n] // granule) * granule)
            outer.append(bands)
    if not outer:
        for unit in units:
            unit.threads = threads
        return
    strip, inner = best_strip(kernel, band, target), []
    if strip is not None:
        strips, root.loops[strip.axis] = stage.split(root.loops[strip.axis], strip.regions[stage.buffer][strip.axis])
        inner.append(strips)
    stage.reorder(*outer, *inner, *root.loops)
    for bands in outer if threads > 1 else ():
        stage.parallel(bands)
    by_strip = {} if strip is None else strip.regions
    for unit in units:
        if unit.host.buffer in by_strip:
            unit.narrow(by_strip[unit.host.buffer])
            unit.band = Level(stage, outer[-1])
            unit.in_band = frozenset(buffer for buffer, _ in kernel.stages if buffer not in by_strip).union(
                kernel.operands
            )
        if unit is not root:
            unit.host.compute_at(stage, inner[-1] if unit.band else outer[-1])
