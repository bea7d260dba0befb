"""The tiles that a matmul can have on a GPU, and an estimate of the time that each takes.

Take `MatmulTile(rows=64, columns=32, thread_rows=4, thread_columns=4, k_groups=2, k_block=16, pipeline_stages=3,
split_k=1)`. A block computes 64 x 32 results, and a thread 4 x 4 of them, so 16 x 8 threads cover the tile. There are
two such groups, or 256 threads. The block copies 16 steps of K at a time to shared memory, two K blocks ahead of the
arithmetic, and each group takes 8 of those steps.

Only tiles that fit the GPU's threads and shared memory are listed, so every setting of the knobs runs. To weigh them
all at once, the functions here also take a `MatmulTile` whose fields are arrays, with an element for each tile.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.ir.integers import ceil_div, round_up
from tilewright.schedule.gpu.rates import FMA_RATES, TENSOR_CORE_RATES, Rates
from tilewright.schedule.gpu.shared_memory import BANK_GROUP_BYTES
from tilewright.schedule.gpu.spreading import WARP_THREADS, next_power_of_two
from tilewright.target import Gpu

Tiles: TypeAlias = Any  # a MatmulTile of numbers, or of arrays
PerTile: TypeAlias = Any  # a number, or an array with one for each tile

LAUNCH_CYCLES = 4000
REGISTERS = 1 << 16  # of a multiprocessor
REGISTER_BYTES = 4
REGISTERS_PER_OPERAND = 4  # as a thread reads several steps of K at once
SPARE_REGISTERS = 32  # of a thread, for addresses and counters
WARP_SCHEDULERS = 4  # of a multiprocessor

MAX_THREADS = 512
MAX_ROWS = 128
MIN_K_BLOCK, MAX_K_BLOCK = 8, 256
K_GROUPS = (1, 2, 4, 8, 16)
SPLIT_K = (1, 2, 4, 8, 16, 32, 3, 6, 12, 24, 9, 18)  # a split must divide K, which often has a factor of 3 or 9
MAX_SPLIT_K_BLOCKS = 4  # for each multiprocessor; with more blocks than that, split-K gains nothing
MAX_RANKED = 30_000  # tiles that the knobs can reach


class MatmulTile(NamedTuple):
    """The work of one block, and how its threads share it."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    k_groups: int  # sets of threads, each of which covers the whole tile for its share of every K block
    k_block: int  # the steps of K whose operands are in shared memory together
    pipeline_stages: int
    split_k: int  # the number of blocks that share K

    @property
    def threads(self) -> int:
        return self.k_groups * (self.rows // self.thread_rows) * (self.columns // self.thread_columns)


# The knob that sets each field of a MatmulTile. Tuning records store these names.
TILE_KNOBS = ("rows", "columns", "thread rows", "thread columns", "groups", "step", "depth", "parts")


class MatmulProblem(NamedTuple):
    """The sizes of a matmul, and the limits on its tile."""

    batch: int
    rows: int
    columns: int
    k_extent: int
    operand_bytes: int
    accumulator_bytes: int
    has_tensor_cores: bool
    shared_bytes: int  # the most that it may use
    may_split_k: bool = False
    # Set if the matmul is fused with other stages. One block of this many threads then computes the whole problem.
    fused_threads: int | None = None


class _TileSpace(NamedTuple):
    """The values that the tiles of one kind of arithmetic are built from."""

    threads_down: Sequence[int]
    threads_across: Sequence[int]
    thread_rows: Sequence[int]
    thread_columns: Sequence[int]
    k_per_group: Sequence[int]
    max_unrolled: int  # products that one thread adds in a K block, all of which are unrolled
    # However small the problem is, a tile may be this large.
    min_rows: int
    min_columns: int
    min_k_block: int


_FMA_SPACE = _TileSpace(
    threads_down=(2, 4, 8, 16, 32),
    threads_across=(2, 4, 6, 8, 12, 16, 32),
    thread_rows=(1, 2, 3, 4, 5, 6, 7, 8),
    thread_columns=(2, 4, 8),
    k_per_group=(4, 8, 16, 32),
    max_unrolled=1024,
    min_rows=4,
    min_columns=8,
    min_k_block=8,
)
_TENSOR_CORE_SPACE = _TileSpace(
    threads_down=(8, 16, 32),
    threads_across=(4, 8, 12, 16, 32),
    thread_rows=(2, 4, 6, 8),
    thread_columns=(2, 4, 6, 8, 12, 16),
    k_per_group=(16, 32, 64, 128),
    max_unrolled=4096,
    min_rows=16,
    min_columns=16,
    min_k_block=16,
)


def has_tile(problem: MatmulProblem, gpu: Gpu) -> bool:
    return len(ranked_tiles(problem, gpu)) > 0


def choose_tile(problem: MatmulProblem, gpu: Gpu, choice: Callable[[str, Sequence[int]], int]) -> MatmulTile:
    """Asks `choice` for one field after another, of a problem that has a tile.

    The options are that field's values in the tiles that remain, from the fastest. So the first options together give
    the fastest tile, and any others give one that fits.
    """
    remaining = ranked_tiles(problem, gpu)
    for field, knob in enumerate(TILE_KNOBS):
        values = remaining[:, field]
        options = list(dict.fromkeys(values.tolist()))
        remaining = remaining[values == choice(knob, options)]
    return MatmulTile(*remaining[0].tolist())


@functools.lru_cache(maxsize=256)
def ranked_tiles(problem: MatmulProblem, gpu: Gpu) -> np.ndarray:
    """Returns a table with a row for each tile that fits, from the fastest."""
    space = _TENSOR_CORE_SPACE if problem.has_tensor_cores else _FMA_SPACE
    # Without copies in the background, a pipeline goes through registers, which hold one K block.
    table = _all_tiles(space, max_pipeline_stages=4 if gpu.copies_in_background else 2)
    table = table[_fits(as_tiles(table), problem, space, gpu)]
    fastest = np.argsort(cycles(as_tiles(table), problem, gpu), kind="stable")[:MAX_RANKED]
    return np.take(table, fastest, axis=0).astype(np.int16)


def as_tiles(table: np.ndarray) -> Tiles:
    """Turns a table with a row for each tile into one `MatmulTile` of arrays."""
    return MatmulTile(*np.ascontiguousarray(table.T, np.int64))


@functools.cache
def _all_tiles(space: _TileSpace, max_pipeline_stages: int) -> np.ndarray:
    shapes = list(_block_shapes(space))
    stages_and_splits = np.array(list(itertools.product(range(1, max_pipeline_stages + 1), SPLIT_K)))
    # Every shape is paired with every number of pipeline stages and every split.
    return np.hstack([np.repeat(shapes, len(stages_and_splits), 0), np.tile(stages_and_splits, (len(shapes), 1))])


def _block_shapes(space: _TileSpace) -> Iterator[tuple[int, ...]]:
    """Yields the fields of a `MatmulTile` from `rows` to `k_block`."""
    layouts = itertools.product(
        space.threads_down, space.threads_across, space.thread_rows, space.thread_columns, K_GROUPS
    )
    for down, across, thread_rows, thread_columns, k_groups in layouts:
        threads = k_groups * down * across
        if threads % WARP_THREADS or threads > MAX_THREADS or down * thread_rows > MAX_ROWS:
            continue
        for k_per_group in space.k_per_group:
            k_block = k_groups * k_per_group
            unrolled = k_per_group * thread_rows * thread_columns
            if MIN_K_BLOCK <= k_block <= MAX_K_BLOCK and unrolled <= space.max_unrolled:
                yield down * thread_rows, across * thread_columns, thread_rows, thread_columns, k_groups, k_block


def _fits(tile: Tiles, problem: MatmulProblem, space: _TileSpace, gpu: Gpu) -> PerTile:
    suits_sizes = (
        (tile.rows <= max(next_power_of_two(problem.rows), space.min_rows))
        & (tile.columns <= max(next_power_of_two(problem.columns), space.min_columns))
        & (tile.k_block <= max(next_power_of_two(problem.k_extent), space.min_k_block))
    )
    if problem.fused_threads:  # a tile that reached beyond the block's rows would compute other blocks' rows too
        suits_sizes &= next_power_of_two(problem.rows) % tile.rows == 0

    has_threads = tile.threads <= min(problem.fused_threads or MAX_THREADS, gpu.max_threads)
    has_memory = footprint(tile, problem) <= problem.shared_bytes

    k_blocks = _k_block_count(tile, problem)
    suits_pipeline = ((tile.pipeline_stages > 1) == (k_blocks > 1)) & (tile.pipeline_stages <= k_blocks + 1)

    divides_k = problem.k_extent % (tile.split_k * tile.k_block) == 0
    has_few_blocks = _block_count(tile, problem) <= MAX_SPLIT_K_BLOCKS * gpu.multiprocessors
    suits_split = (tile.split_k == 1) | (problem.may_split_k & divides_k & has_few_blocks)
    return suits_sizes & has_threads & has_memory & suits_pipeline & suits_split


def footprint(tile: Tiles, problem: MatmulProblem) -> PerTile:
    """Returns an upper bound on a block's bytes of shared memory, whichever way round the operands are stored."""
    row_padding = 2 * BANK_GROUP_BYTES
    alignment = 4 * row_padding

    def operand_bytes(size: PerTile) -> PerTile:
        return size * tile.k_block * problem.operand_bytes + np.maximum(size, tile.k_block) * row_padding

    if problem.fused_threads:
        rows, columns = round_up(problem.rows, tile.rows), round_up(problem.columns, tile.columns)
    else:
        rows, columns = tile.rows, tile.columns
    results = rows * (columns * problem.accumulator_bytes + row_padding)
    operands = (operand_bytes(tile.rows) + operand_bytes(tile.columns)) * tile.pipeline_stages
    group_results = np.where(tile.k_groups > 1, tile.k_groups * tile.rows * tile.columns * problem.accumulator_bytes, 0)
    # The K groups add up their results after the last operands have been read, in the same memory.
    return results + np.maximum(operands, group_results) + alignment


def cycles(tile: Tiles, problem: MatmulProblem, gpu: Gpu, rates: Rates | None = None) -> PerTile:
    """Estimates the cycles that the busiest multiprocessor takes."""
    if rates is None:
        rates = TENSOR_CORE_RATES if problem.has_tensor_cores else FMA_RATES
    cost = _TileCost(tile, problem, gpu, rates)
    main_loop = _k_block_count(tile, problem) * cost.k_block()
    return cost.prologue() + main_loop + cost.epilogue() + cost.occupancy() + cost.split_k()


class _TileCost:
    """The terms of `cycles`. Each is for all the blocks of the busiest multiprocessor, which run in waves."""

    def __init__(self, tile: Tiles, problem: MatmulProblem, gpu: Gpu, rates: Rates) -> None:
        self.tile = tile
        self.problem = problem
        self.gpu = gpu
        self.rates = rates
        self.warps: PerTile = ceil_div(tile.threads, WARP_THREADS)  # of a block
        self.shared_bytes = footprint(tile, problem)
        self.accumulators = tile.thread_rows * tile.thread_columns  # of a thread

        all_blocks = _block_count(tile, problem)
        if problem.fused_threads:  # one block takes the tiles in turn
            self.blocks = all_blocks
            self.resident_blocks: PerTile = 1
            busy_share = 1
        else:
            self.blocks = ceil_div(all_blocks, gpu.multiprocessors)
            self.resident_blocks = np.clip(self._blocks_that_fit(), 1, self.blocks)
            busy_share = np.minimum(all_blocks / gpu.multiprocessors / self.blocks, 1)
        self.waves: PerTile = ceil_div(self.blocks, self.resident_blocks)

        self.fetched_bytes = (tile.rows + tile.columns) * tile.k_block * problem.operand_bytes  # for one K block
        self.fetch_cycles = self.fetched_bytes * (rates.fetch + rates.contended_fetch * busy_share)

    def _blocks_that_fit(self) -> PerTile:
        thread_registers = (
            self.accumulators * self.problem.accumulator_bytes // REGISTER_BYTES
            + REGISTERS_PER_OPERAND * (self.tile.thread_rows + self.tile.thread_columns)
            + SPARE_REGISTERS
        )
        block_registers = thread_registers * WARP_THREADS * self.warps
        return np.minimum(self.gpu.shared_bytes // self.shared_bytes, REGISTERS // block_registers)

    def prologue(self) -> PerTile:
        """Each wave starts its blocks and fills their pipelines."""
        rates = self.rates
        exposed_share = rates.first_fetch_share + rates.prefetch_share * (self.tile.pipeline_stages - 1)
        return (rates.block_start + self.fetch_cycles * self.resident_blocks * exposed_share) * self.waves

    def k_block(self) -> PerTile:
        """Issuing instructions, reading shared memory, fetching and waiting all overlap, but not wholly."""
        tile, rates = self.tile, self.rates
        warp_steps = self.warps * (tile.k_block // tile.k_groups)
        reads = warp_steps * (rates.row_read * tile.thread_rows + rates.column_read * tile.thread_columns)
        issue = (
            warp_steps * self.accumulators * rates.fma
            + reads * rates.read_issue_share
            + self.fetched_bytes * rates.copy_issue
            + self.warps * rates.barrier
        )
        latency = rates.fetch_latency / np.maximum(tile.pipeline_stages - 1, 1)
        # The prologue has paid for the first K block's wait.
        waiting = np.where(_k_block_count(tile, self.problem) > 1, latency * self.waves, 0)
        return _soft_maximum(
            self._on_busiest_scheduler(issue) * self.blocks,
            reads * self.blocks,
            self.fetch_cycles * self.blocks,
            waiting,
        )

    def _on_busiest_scheduler(self, issue: PerTile) -> PerTile:
        """Stretches the time to issue, as warps may not divide evenly among the schedulers, and few hide no stalls."""
        resident_warps = self.warps * self.resident_blocks
        busiest_warps = ceil_div(resident_warps, WARP_SCHEDULERS)
        unbalanced = issue * busiest_warps * WARP_SCHEDULERS / resident_warps
        return unbalanced * (1 + self.rates.stall_share / busiest_warps)

    def epilogue(self) -> PerTile:
        """The K groups' results are added up, finished and stored."""
        tile, rates = self.tile, self.rates
        throughput = rates.result * self.blocks
        latency = rates.result_per_thread * self.waves / tile.threads
        combining = rates.group_result * (tile.k_groups - 1) * self.blocks
        return tile.rows * tile.columns * (throughput + latency + combining)

    def occupancy(self) -> PerTile:
        """Warps take time to start, and the next kernel can start early only in shared memory that is free."""
        used_share = np.minimum(self.shared_bytes * self.resident_blocks / self.gpu.shared_bytes, 1)
        return self.rates.full_shared_memory * used_share + self.rates.warp_start * self.warps * self.blocks

    def split_k(self) -> PerTile:
        """A second kernel adds up the partial results, if K is split."""
        problem, splits = self.problem, self.tile.split_k
        partial_bytes = splits * problem.batch * problem.rows * problem.columns * problem.accumulator_bytes
        reading = partial_bytes * self.rates.split_k_byte / self.gpu.multiprocessors
        return np.where(splits > 1, self.rates.split_k_launch + reading, 0)


def _block_count(tile: Tiles, problem: MatmulProblem) -> PerTile:
    return problem.batch * tile.split_k * ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns)


def _k_block_count(tile: Tiles, problem: MatmulProblem) -> PerTile:
    """Returns how many K blocks one block of threads goes through."""
    return ceil_div(problem.k_extent, tile.split_k * tile.k_block)


def _soft_maximum(*times: PerTile) -> PerTile:
    """Returns the 3-norm, which lies between the longest of the times and their sum."""
    return np.cbrt(sum(time**3.0 for time in times))
