"""The passes over the loops of a function for a GPU, in order. They give the code that each thread of a block runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

from tilewright.codegen.gpu.barriers import shared_layout, with_barriers
from tilewright.codegen.gpu.early_reads import insert_before_inputs, with_early_reads
from tilewright.codegen.gpu.instructions import AWAIT_INPUTS, thread_loops, thread_variables
from tilewright.codegen.gpu.limits import check_shared
from tilewright.codegen.gpu.software_pipelines import SoftwarePipeliner
from tilewright.codegen.gpu.vectors import with_wide_accesses, without_needless_guards
from tilewright.codegen.loops.checks import with_ranges_checked
from tilewright.codegen.loops.function import GpuFunction, as_tasks
from tilewright.codegen.loops.math_functions import with_plain_arithmetic
from tilewright.ir import loops
from tilewright.ir.dtypes import FLOAT16
from tilewright.ir.expr import ONE, variable
from tilewright.ir.indexing import typical
from tilewright.ir.instrument import run_in_order
from tilewright.ir.loops import Allocate, Block, Buffer, For, Statement
from tilewright.target import Gpu

_FIRST_THREAD = variable("first", 1)


def gpu_function(outline: Block, pipeline_stages: Mapping[Buffer, int], gpu: Gpu, debug: bool) -> GpuFunction:
    """Runs the passes on one launch. `pipeline_stages` has a count for each buffer that is to be filled ahead."""
    grid, body = as_tasks(outline)
    pipeliner = SoftwarePipeliner(pipeline_stages, gpu)
    shared: dict[Buffer, range] = {}  # the bytes of shared memory that each buffer has

    def place_barriers(body: Block) -> Block:
        shared.update(shared_layout(body))
        return with_barriers(body, shared, pipeliner.slotted)

    passes: list[Callable[[Block], Block]]
    if debug:
        passes = [with_ranges_checked, _within_threads]
    else:
        passes = [without_needless_guards, _within_threads, pipeliner.fill_ahead, with_early_reads]
    passes += [place_barriers, with_wide_accesses, partial(with_plain_arithmetic, native=FLOAT16)]
    body = run_in_order(passes, body)

    shared_bytes = max((span.stop for span in shared.values()), default=0)
    check_shared(list(shared), shared_bytes, gpu)
    threads = _thread_count(body)
    if gpu.overlaps_launches:
        body = insert_before_inputs(body, (AWAIT_INPUTS,))
    starts = {buffer: span.start for buffer, span in shared.items()}
    return GpuFunction(outline, grid, body, threads, starts, shared_bytes)


def _thread_count(body: Block) -> int:
    """A block has as many threads as its largest nest of thread loops takes."""
    counts = [math.prod(typical(i.extent) for i in thread_variables((nest,))) for nest in thread_loops(body)]
    return max(counts, default=1)


def _within_threads(block: Block) -> Block:
    """Puts each statement that no thread loop covers in a thread loop of one step, so that one thread runs it."""

    def within(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.kind == "thread":
            return statement
        if thread_loops((statement,)) or isinstance(statement, Allocate):
            return loops.map_blocks(statement, _within_threads)
        return For(_FIRST_THREAD, ONE, (statement,), "thread")

    return tuple(map(within, block))
