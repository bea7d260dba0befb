"""The tiles that a product can have on a GPU, and an estimate of the time that each takes.

Only those that fit the GPU's threads, registers and shared memory are offered, so every setting of the knobs runs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.schedule.gpu.rates import PLAIN_RATES, TENSOR_CORE_RATES, Rates
from tilewright.schedule.gpu.shared import BANK_GROUP
from tilewright.schedule.gpu.spreading import power_above
from tilewright.target import Gpu

MAX_THREADS = 512
MAX_PARTS = 32
MAX_SPLIT_BLOCKS = 4  # for each multiprocessor; more are no reason to split a sum
MAX_OFFERED = 30_000
LAUNCH_CYCLES = 4000
REGISTERS, SCHEDULERS = 1 << 16, 4  # of a multiprocessor


class MatmulTile(NamedTuple):
    """For one block. Its `groups` of threads each take a share of every step."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    groups: int
    step: int  # of the sum, whose operands are in shared memory together
    depth: int  # of the pipeline
    parts: int  # of the sum, that different blocks take

    @property
    def threads(self) -> int:
        return self.groups * (self.rows // self.thread_rows) * (self.columns // self.thread_columns)


class MatmulProblem(NamedTuple):
    """The sizes of a product, and what is settled about its tile."""

    batch: int
    rows: int
    columns: int
    length: int
    operand_bytes: int
    sum_bytes: int
    has_tensor_cores: bool
    shared_bytes: int
    may_split: bool = False
    threads: int | None = None  # if it has a block with other stages, which then computes all these rows and columns


def choose_tile(product: MatmulProblem, gpu: Gpu, choice: Callable[[str, Sequence[int]], int]) -> MatmulTile | None:
    """Settles one field after another, each among the tiles that are left, from the fastest."""
    tiles = ranked_tiles(product, gpu)
    for n, name in enumerate(MatmulTile._fields if len(tiles) else ()):
        tiles = tiles[tiles[:, n] == choice(name.replace("_", " "), list(dict.fromkeys(tiles[:, n].tolist())))]
    return MatmulTile(*tiles[0].tolist()) if len(tiles) else None


@functools.lru_cache(maxsize=256)
def ranked_tiles(product: MatmulProblem, gpu: Gpu) -> np.ndarray:
    tiles = _all_tiles(product.has_tensor_cores, gpu.copies_in_background)
    tile, p = _fields(tiles), product
    least_rows, least_columns, least_step = (16, 16, 16) if p.has_tensor_cores else (4, 8, 8)
    steps = -(-p.length // (tile.parts * tile.step))
    may_split = p.may_split & (p.length % (tile.parts * tile.step) == 0)
    fits = (
        (tile.rows <= max(power_above(p.rows), least_rows))
        & (tile.columns <= max(power_above(p.columns), least_columns))
        & (tile.step <= max(power_above(p.length), least_step))
        & (tile.threads <= min(p.threads or MAX_THREADS, gpu.max_threads))
        & ((tile.depth > 1) == (steps > 1))
        & (tile.depth <= steps + 1)
        & (footprint(tile, p) <= p.shared_bytes)
        & ((tile.parts == 1) | (may_split & (_block_count(tile, p) <= MAX_SPLIT_BLOCKS * gpu.multiprocessors)))
    )
    if p.threads:  # a tile that reached beyond the block's rows would compute other blocks' too
        fits &= power_above(p.rows) % tile.rows == 0
    tiles = tiles[fits]
    fastest = np.argsort(cycles(_fields(tiles), p, gpu), kind="stable")[:MAX_OFFERED]
    return np.take(tiles, fastest, 0).astype(np.int16)


def footprint(tile: Any, p: MatmulProblem) -> Any:
    """An upper bound on the bytes of shared memory, whichever way the operands lie."""
    slack = 2 * BANK_GROUP
    operands = sum(
        n * tile.step * p.operand_bytes + np.maximum(n, tile.step) * slack for n in (tile.rows, tile.columns)
    )
    rows, columns = (_rounded(p.rows, tile.rows), _rounded(p.columns, tile.columns)) if p.threads else tile[:2]
    parts = (tile.groups > 1) * tile.groups * tile.rows * tile.columns * p.sum_bytes
    return rows * (columns * p.sum_bytes + slack) + np.maximum(operands * tile.depth, parts) + 4 * slack


def cycles(tile: Any, p: MatmulProblem, gpu: Gpu, rates: Rates | None = None) -> Any:
    """Of the busiest multiprocessor. In a step its arithmetic, shared memory and fetching overlap, but not wholly."""
    r = rates or (TENSOR_CORE_RATES if p.has_tensor_cores else PLAIN_RATES)
    count = _block_count(tile, p)
    blocks = count if p.threads else -(-count // gpu.multiprocessors)
    sums, warps = tile.thread_rows * tile.thread_columns, -(-tile.threads // 32)
    operands, held = tile.thread_rows + tile.thread_columns, footprint(tile, p)
    registers = sums * p.sum_bytes // 4 + 4 * operands + 32
    room = np.minimum(gpu.shared_bytes // held, REGISTERS // (registers * 32 * warps))
    together = 1 if p.threads else np.clip(room, 1, blocks)
    rounds, steps, length = -(-blocks // together), -(-p.length // (tile.parts * tile.step)), tile.step // tile.groups
    fetched = (tile.rows + tile.columns) * tile.step * p.operand_bytes
    reads = warps * length * (r.row_read * tile.thread_rows + r.column_read * tile.thread_columns)
    issued = warps * length * sums * r.multiply + reads * r.read_issue + fetched * r.copy_issue + warps * r.step
    turns = -(-warps * together // SCHEDULERS)  # of the busiest scheduler
    issued = issued * turns * SCHEDULERS / (warps * together) * (1 + r.stall / turns)
    crowd = 1 if p.threads else np.minimum(count / gpu.multiprocessors / blocks, 1)
    fetching, waiting = fetched * (r.fetch + r.crowded_fetch * crowd), r.latency / np.maximum(tile.depth - 1, 1)
    step = _overlapped(issued * blocks, reads * blocks, fetching * blocks, waiting * rounds * (steps > 1))
    results = tile.rows * tile.columns
    finish = results * (r.result * blocks + r.result_turn * rounds / tile.threads + r.part * (tile.groups - 1) * blocks)
    start = (r.start + fetching * together * (r.first_fetch + r.deep_fetch * (tile.depth - 1))) * rounds
    # With room for a second block, the next kernel starts early.
    crowding = r.crowding * np.minimum(held * together / gpu.shared_bytes, 1) + r.warp * warps * blocks
    partial_bytes = tile.parts * p.batch * p.rows * p.columns * p.sum_bytes
    gathering = (tile.parts > 1) * (r.launch + partial_bytes * r.gather / gpu.multiprocessors)
    return start + steps * step + finish + crowding + gathering


def _block_count(tile: Any, p: MatmulProblem) -> Any:
    return p.batch * tile.parts * -(-p.rows // tile.rows) * -(-p.columns // tile.columns)


def _overlapped(*times: Any) -> Any:
    return np.cbrt(sum(time**3.0 for time in times))


def _rounded(size: int, multiple: Any) -> Any:
    return -(-size // multiple) * multiple


def _fields(tiles: np.ndarray) -> Any:
    """A tile of arrays, to weigh them all at once."""
    return MatmulTile(*np.ascontiguousarray(tiles.T, np.int64))


@functools.cache
def _all_tiles(has_tensor_cores: bool, is_deep: bool) -> np.ndarray:
    def powers(first: int, last: int) -> list[int]:
        return [1 << n for n in range(first.bit_length() - 1, last.bit_length())]

    if has_tensor_cores:
        layouts = itertools.product((8, 16, 32), (4, 8, 12, 16, 32), (2, 4, 6, 8), (2, 4, 6, 8, 12, 16))
    else:
        layouts = itertools.product(powers(2, 32), (2, 4, 6, 8, 12, 16, 32), range(1, 9), (2, 4, 8))
    shapes = [
        (down * rows, across * columns, rows, columns, groups, groups * length)
        for down, across, rows, columns in layouts
        for groups in powers(1, 16)
        if (threads := groups * down * across) % 32 == 0 and threads <= MAX_THREADS and down * rows <= 128
        for length in (powers(16, 128) if has_tensor_cores else powers(4, 32))
        if 8 <= groups * length <= 256 and length * rows * columns <= (4096 if has_tensor_cores else 1024)
    ]
    parts = [odd * n for odd in (1, 3, 9) for n in powers(1, MAX_PARTS) if odd * n <= MAX_PARTS]  # as lengths divide
    rest = np.array(list(itertools.product((1, 2, 3, 4) if is_deep else (1, 2), parts)))
    return np.hstack([np.repeat(shapes, len(rest), 0), np.tile(rest, (len(shapes), 1))])
