"""Chooses the register tile of a contraction: the rows and columns of sums that stay in registers."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.intrinsics import Intrinsic
from tilewright.target import InstructionSet, Target

MAX_ROWS = 14
MAX_VECTORS = 8
FMA_LATENCY = 4
L2_BYTES_PER_CYCLE = 32
TILE_OVERHEAD = 20  # cycles to enter and leave the innermost loop

Counts = Any  # a number, or an array of them for many cases at once


class RegisterTile(NamedTuple):
    rows: int
    columns: int
    cycles: float  # for the whole product


def in_steps(depth: int, intrinsic: Intrinsic | None, target: Target) -> tuple[int, Target]:
    """The depth and target of a product of floats that would take as long."""
    if intrinsic is None:
        return depth, target
    return depth // intrinsic.k, replace(target, isa=replace(target.isa, has_fma=intrinsic.accumulates))


def register_tiles(
    rows: int, columns: int, depth: int, lanes: int, target: Target, max_rows: int = MAX_ROWS, divides: bool = False
) -> list[RegisterTile]:
    """The tiles from the fastest, tails included. With `divides`, their widths must divide `columns`."""
    heights, widths = _candidates(target.isa)
    vectors = max(-(-columns // lanes), 1)
    allowed = (heights <= min(max(rows, 1), max_rows)) & (widths <= vectors) & ((vectors % widths == 0) | (not divides))
    cycles = _cycles(rows, vectors, depth, target.isa)
    return [
        RegisterTile(int(heights[n]), int(widths[n]) * lanes, float(cycles[n]))
        for n in cycles.argsort(kind="stable")
        if allowed[n]
    ]


def matmul_cycles(rows: Counts, columns: Counts, depth: int, lanes: int, target: Target) -> Counts:
    """The cycles that the best tile takes."""
    return _cycles(rows, -(-columns // lanes), depth, target.isa).min(axis=-1)


@functools.cache
def _candidates(isa: InstructionSet) -> tuple[np.ndarray, np.ndarray]:
    """Heights and widths that leave a register for each vector of the panel, and one or two for the work."""
    spare = isa.registers - (1 if isa.has_fma else 2)
    fits = [(m, v) for v in range(1, MAX_VECTORS + 1) for m in range(1, MAX_ROWS + 1) if (m + 1) * v <= spare]
    heights, widths = np.array(fits).T
    return heights, widths


def _cycles(rows: Counts, vectors: Counts, depth: int, isa: InstructionSet) -> np.ndarray:
    """For each candidate, along a new last axis."""
    heights, widths = _candidates(isa)
    table = _tile_cycles(depth, isa)
    down, last_height = np.divmod(np.asarray(rows)[..., None], heights)
    across, last_width = np.divmod(np.asarray(vectors)[..., None], widths)
    strips = down * table[heights, widths] + table[last_height, widths]
    return np.asarray(across * strips + down * table[heights, last_width] + table[last_height, last_width])


@functools.lru_cache(maxsize=256)
def _tile_cycles(depth: int, isa: InstructionSet) -> np.ndarray:
    """By rows and vectors: the slowest of the FMA units, their latency, the load ports and the cache of the panel."""
    rows, vectors = np.ix_(range(MAX_ROWS + 1), range(MAX_VECTORS + 1))
    multiplies = rows * vectors / (2 if isa.has_fma else 1.5)
    loads = (rows + vectors) / 2
    streaming = vectors * isa.vector_bytes / L2_BYTES_PER_CYCLE
    slowest = np.maximum(np.maximum(multiplies, loads), np.maximum(streaming, FMA_LATENCY))
    # Nothing overlaps perfectly, so fewer loads are better even when another limit is the tightest.
    step = slowest + 0.2 * loads + 0.1 * streaming + 0.2
    return np.where(rows * vectors > 0, depth * step + rows * vectors + TILE_OVERHEAD, 0.0)
