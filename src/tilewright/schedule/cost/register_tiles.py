"""Estimates the register tiles of a contraction: the rows and columns of sums that stay in registers.

AVX2 has 16 registers of 8 floats. A tile of 6 rows by 2 vectors keeps its sums in 12 of them, a row of the panel in 2,
and an element of the left operand in 1. Each step of K then does 12 FMAs for 8 loads, so the FMA units set its pace.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.intrinsics import Intrinsic
from tilewright.target import InstructionSet, Target

MAX_ROWS = 14
MAX_VECTORS = 8
FMA_LATENCY = 4  # cycles
FMAS_PER_CYCLE = 2
MULTIPLY_ADDS_PER_CYCLE = 1.5  # where each takes two instructions
LOADS_PER_CYCLE = 2
L2_BYTES_PER_CYCLE = 32  # for one core
TILE_OVERHEAD = 20  # cycles to enter and leave the innermost loop
STEP_OVERHEAD = 0.2  # cycles for each step of that loop
# Nothing overlaps perfectly: these shares of the time for loads and for L2 count even when another limit is tighter.
EXPOSED_LOAD_SHARE = 0.2
EXPOSED_L2_SHARE = 0.1

Counts = Any  # a number, or an array of them for many cases at once


class RegisterTile(NamedTuple):
    rows: int
    columns: int
    cycles: float  # for the whole matmul


def equivalent_float_matmul(k: int, intrinsic: Intrinsic | None, target: Target) -> tuple[int, Target]:
    """Returns the K extent and the target of a float matmul that would take as long as one that uses `intrinsic`."""
    if intrinsic is None:
        return k, target
    return k // intrinsic.k, replace(target, isa=replace(target.isa, has_fma=intrinsic.accumulates))


def register_tiles(
    rows: int, columns: int, k: int, lanes: int, target: Target, *, max_rows: int = MAX_ROWS, whole_panels: bool = False
) -> list[RegisterTile]:
    """Returns the tiles that suit a matmul, fastest first. With `whole_panels`, their widths must divide its own."""
    heights, widths = _candidates(target.isa)
    vectors = max(ceil_div(columns, lanes), 1)
    allowed = (heights <= min(max(rows, 1), max_rows)) & (widths <= vectors)
    if whole_panels:
        allowed &= vectors % widths == 0
    cycles = _cycles_by_candidate(rows, vectors, k, target.isa)
    return [
        RegisterTile(int(heights[n]), int(widths[n]) * lanes, float(cycles[n]))
        for n in cycles.argsort(kind="stable")
        if allowed[n]
    ]


def suits_squares(tile: RegisterTile, rows: int, lanes: int, isa: InstructionSet) -> bool:
    """Whether a tile suits an instruction that sums 2 x 2. Rows go in pairs, and a panel's row takes twice the room."""
    vectors = tile.columns // lanes
    fits = (round_up(tile.rows, 2) + 2) * vectors + 1 <= isa.registers
    return fits and (tile.rows % 2 == 0 or tile.rows >= rows)


def matmul_cycles(rows: Counts, columns: Counts, k: int, lanes: int, target: Target) -> Counts:
    """Returns the cycles that a matmul takes with its best register tile."""
    return _cycles_by_candidate(rows, ceil_div(columns, lanes), k, target.isa).min(axis=-1)


@functools.cache
def _candidates(isa: InstructionSet) -> tuple[np.ndarray, np.ndarray]:
    """Returns the heights, and the widths in vectors, of all the tiles that fit in the registers."""
    temporaries = 1 if isa.has_fma else 2
    fitting = [
        (height, width)
        for width in range(1, MAX_VECTORS + 1)
        for height in range(1, MAX_ROWS + 1)
        if height * width + width + temporaries <= isa.registers  # the sums, and one row of the panel
    ]
    heights, widths = np.array(fitting).T
    return heights, widths


def _cycles_by_candidate(rows: Counts, vectors: Counts, k: int, isa: InstructionSet) -> np.ndarray:
    """Returns the cycles of a matmul, short tiles at its edges included, with the candidates along a new last axis."""
    heights, widths = _candidates(isa)
    tile_cycles = _tile_cycles(k, isa)
    full_tiles, last_height = np.divmod(np.asarray(rows)[..., None], heights)
    full_panels, last_width = np.divmod(np.asarray(vectors)[..., None], widths)
    per_panel = full_tiles * tile_cycles[heights, widths] + tile_cycles[last_height, widths]
    right_edge = full_tiles * tile_cycles[heights, last_width]
    corner = tile_cycles[last_height, last_width]
    return np.asarray(full_panels * per_panel + right_edge + corner)


@functools.lru_cache(maxsize=256)
def _tile_cycles(k: int, isa: InstructionSet) -> np.ndarray:
    """Returns the cycles of one tile, in a table that is indexed by its rows and its vectors.

    A step of K goes at the pace of the slowest among the FMA units, their latency, the load ports and L2.
    """
    rows, vectors = np.ix_(range(MAX_ROWS + 1), range(MAX_VECTORS + 1))
    sums = rows * vectors
    multiplies = sums / (FMAS_PER_CYCLE if isa.has_fma else MULTIPLY_ADDS_PER_CYCLE)
    loads = (rows + vectors) / LOADS_PER_CYCLE
    streaming = vectors * isa.vector_bytes / L2_BYTES_PER_CYCLE
    slowest = np.maximum(np.maximum(multiplies, loads), np.maximum(streaming, FMA_LATENCY))
    step = slowest + EXPOSED_LOAD_SHARE * loads + EXPOSED_L2_SHARE * streaming + STEP_OVERHEAD
    return np.where(sums > 0, k * step + sums + TILE_OVERHEAD, 0.0)  # each sum takes a cycle to store
