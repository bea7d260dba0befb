"""Chooses the register tile of a contraction: the rows and columns of sums that stay in registers."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilewright.target import Target

MAX_ROWS = 14
FMA_LATENCY = 4
L2_BYTES_PER_CYCLE = 32
TILE_OVERHEAD = 20  # cycles to enter and leave the innermost loop


class Tile(NamedTuple):
    rows: int
    columns: int
    cycles: float  # for the whole product


@functools.lru_cache(maxsize=4096)
def register_tile(
    rows: int,
    columns: int,
    depth: int,
    element_bytes: int,
    target: Target,
    max_rows: int = MAX_ROWS,
    divides: bool = False,
) -> Tile:
    """The tile that takes the fewest cycles, tails included. With `divides`, its width must divide `columns`."""
    lanes = target.lanes(element_bytes)
    vectors = -(-columns // lanes)
    spare = target.isa.registers - (1 if target.isa.has_fma else 2)
    candidates = []
    for width in range(1, min(vectors, 8) + 1):
        if divides and vectors % width:
            continue
        for height in range(1, min(rows, max_rows, spare // width - 1) + 1):
            cycles = sum(
                row_count * column_count * _tile_cycles(m, v, depth, target)
                for m, row_count in _pieces(rows, height)
                for v, column_count in _pieces(vectors, width)
            )
            candidates.append(Tile(height, width * lanes, cycles))
    return min(candidates, key=lambda tile: tile.cycles, default=Tile(1, lanes, 0.0))


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    return [(size, total // size), (total % size, int(total % size > 0))]


def _tile_cycles(rows: int, vectors: int, depth: int, target: Target) -> float:
    """The slowest of the FMA units, their latency, the load ports and the cache that the weights stream from."""
    multiplies = rows * vectors / (2 if target.isa.has_fma else 1.5)
    loads = (rows + vectors) / 2
    streaming = vectors * target.isa.vector_bytes / L2_BYTES_PER_CYCLE
    # Nothing overlaps perfectly, so fewer loads are better even when another limit is the tightest.
    step = max(multiplies, FMA_LATENCY, loads, streaming) + 0.1 * (loads + streaming) + 0.2
    return depth * step + rows * vectors + TILE_OVERHEAD
