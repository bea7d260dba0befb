"""Fuses the stage groups of a kernel, by computing them all inside tiles of its result.

    parallel for each fusion tile of the result:
        the early groups compute what the tile needs, which stays in L2
        for each L1 tile in it:
            the last groups compute what that needs, which stays in L1

The cost model proposes both sizes of tile. The loop over L1 tiles is left out where it would gain nothing. The tuner
may also leave the first groups at the root, or have the early ones slide along with the L1 tiles.
"""

from __future__ import annotations

from tilewright.ir.integers import round_up
from tilewright.ir.kernel import Kernel
from tilewright.schedule.cost.fusion_tiles import FusionTile, best_fusion_tile
from tilewright.schedule.cost.l1_tiles import L1Tile, l1_tiles
from tilewright.schedule.cost.stages import WHOLE_AXIS, regions_of, stage_models
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Level
from tilewright.target import Target

MAX_L1_TILE_OPTIONS = 12


def fuse_groups(kernel: Kernel, groups: list[StageGroup], target: Target, knobs: Knobs) -> None:
    """Tiles the last group, and computes the others inside its tiles, unless the chosen tile is the whole result."""
    root = groups[-1]
    result, threads = root.consumer, root.threads
    best = best_fusion_tile(kernel, target)
    sizes = choose_fusion_tile(best, knobs)
    tiled_axes = axes_to_tile(root, sizes, best)
    if not tiled_axes:
        return

    stages = stage_models(kernel, target)
    regions = regions_of(stages, sizes)
    fused = groups[knobs.choice("groups at the root", range(len(groups) - 1)) :]
    for group in fused:
        group.restrict_to(regions[group.consumer.buffer])
        group.threads = 1  # a fusion tile is already one thread's task
    fusion_loops = [split_off_tiles(root, n, round_up(sizes[n], best.alignments[n])) for n in tiled_axes]
    l1_tile = _choose_l1_tile(l1_tiles(kernel, sizes, best.alignments, target), knobs)
    l1_loops = [] if l1_tile is None else [split_off_tiles(root, l1_tile.axis, l1_tile.size)]
    result.reorder(*fusion_loops, *l1_loops, *root.loops)
    if threads > 1:
        for loop in fusion_loops:
            result.parallel(loop)

    fusion_tile = Level(result, fusion_loops[-1])
    in_l1_tile = [group for group in fused if l1_tile is not None and group.consumer.buffer in l1_tile.regions]
    early = [group for group in fused[:-1] if group not in in_l1_tile]
    if l1_tile is not None:
        _place_in_l1_tiles(in_l1_tile, l1_tile, fusion_tile, l1_loops[-1])
    if l1_tile is not None and early and knobs.choice("slide", (False, True)):
        windows = regions_of(stages, (*sizes[: l1_tile.axis], l1_tile.size, *sizes[l1_tile.axis + 1 :]))
        for group in early:
            group.restrict_to(windows[group.consumer.buffer])
            group.consumer.compute_at(result, l1_loops[-1])
            group.consumer.store_at(result, fusion_tile.axis)
    else:
        for group in early:
            group.consumer.compute_at(result, fusion_tile.axis)


def choose_fusion_tile(best: FusionTile, knobs: Knobs) -> tuple[int, ...]:
    # "band0", "band1" and so on are the sizes of the fusion tile along each axis.
    return tuple(knobs.choice(f"band{n}", (size, *best.options[n])) for n, size in enumerate(best.sizes))


def _place_in_l1_tiles(groups: list[StageGroup], l1_tile: L1Tile, fusion_tile: Level, l1_loop: Axis) -> None:
    for group in groups:
        group.restrict_to(l1_tile.regions[group.consumer.buffer])
        group.around_l1_tiles = fusion_tile
        group.in_l1_tiles = frozenset(l1_tile.regions)
        if group.consumer is not fusion_tile.stage:
            group.consumer.compute_at(fusion_tile.stage, l1_loop)


def axes_to_tile(root: StageGroup, sizes: tuple[int, ...], best: FusionTile) -> list[int]:
    axes = root.consumer.axes
    tiled = []
    for n, axis in enumerate(axes):
        # A dynamic axis may turn out to be long, so it is tiled wherever it can be, unless the vectors run along it.
        may_be_long = not isinstance(axis.extent, int) and best.alignments[n] != WHOLE_AXIS and axis is not axes[-1]
        if sizes[n] < root.sizes[n] or may_be_long:
            tiled.append(n)
    return tiled


def split_off_tiles(group: StageGroup, axis: int, size: int) -> Axis:
    """Returns a new loop over tiles of an axis, and leaves the group the loop within a tile."""
    tiles, group.loops[axis] = group.consumer.split(group.loops[axis], size)
    return tiles


def _choose_l1_tile(candidates: list[L1Tile], knobs: Knobs) -> L1Tile | None:
    by_shape = {(tile.axis, tile.size): tile for tile in candidates[:MAX_L1_TILE_OPTIONS]}
    worthwhile = [shape for shape, tile in by_shape.items() if tile.saved_cycles > 0]
    chosen = knobs.choice("strip", [*worthwhile, None, *by_shape])  # "strip" is the L1 tile, as its axis and size
    return None if chosen is None else by_shape[chosen]
