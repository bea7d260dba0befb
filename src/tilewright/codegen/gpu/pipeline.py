"""The passes over the loops of a function for a GPU, in order. They give the code that each thread of a block runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

from tilewright.codegen.gpu.barriers import Barriers, shared_layout
from tilewright.codegen.gpu.double_buffering import Pipelines
from tilewright.codegen.gpu.instructions import AWAIT_INPUTS, thread_variables
from tilewright.codegen.gpu.reading_ahead import before_inputs, with_early_reads
from tilewright.codegen.gpu.vectors import with_wide_accesses, without_needless_guards
from tilewright.codegen.loops.checks import with_ranges_checked
from tilewright.codegen.loops.function import GpuFunction, as_tasks
from tilewright.codegen.loops.math_functions import with_plain_arithmetic
from tilewright.errors import ScheduleError
from tilewright.ir import loops
from tilewright.ir.dtypes import FLOAT16
from tilewright.ir.expr import ONE, variable
from tilewright.ir.indexing import typical
from tilewright.ir.instrument import run_in_order
from tilewright.ir.loops import Allocate, Block, Buffer, For, Statement
from tilewright.target import Gpu

_FIRST = variable("first", 1)


def gpu_function(outline: Block, depths: Mapping[Buffer, int], gpu: Gpu, debug: bool) -> GpuFunction:
    """`depths` has the number of pipeline stages of each buffer that is filled ahead."""
    grid, body = as_tasks(outline)
    pipelines = Pipelines(depths, gpu)
    shared: dict[Buffer, range] = {}  # the bytes of shared memory that each buffer has

    def place_barriers(body: Block) -> Block:
        shared.update(shared_layout(body))
        return Barriers(shared, pipelines.slotted).placed(body)

    passes: list[Callable[[Block], Block]]
    if debug:
        passes = [with_ranges_checked, _within_threads]
    else:
        passes = [without_needless_guards, _within_threads, pipelines.fill_ahead, with_early_reads]
    passes += [place_barriers, with_wide_accesses, partial(with_plain_arithmetic, native=FLOAT16)]
    body = run_in_order(passes, body)

    shared_bytes = max((span.stop for span in shared.values()), default=0)
    if shared_bytes > gpu.shared_bytes:
        raise ScheduleError(
            f"{list(shared)} take {shared_bytes:,} bytes of shared memory, and a block of {gpu.name} has "
            f"{gpu.shared_bytes:,}: compute them at an inner loop, or with smaller tiles"
        )
    threads = _thread_count(body)
    if gpu.overlaps_launches:
        body = before_inputs(body, (AWAIT_INPUTS,))
    starts = {buffer: span.start for buffer, span in shared.items()}
    return GpuFunction(outline, grid, body, threads, starts, shared_bytes)


def _thread_count(body: Block) -> int:
    """A block has as many threads as its largest nest of thread loops takes."""
    nests = [loop for loop in loops.statements(body) if isinstance(loop, For) and loop.kind == "thread"]
    return max((math.prod(typical(v.extent) for v in thread_variables((nest,))) for nest in nests), default=1)


def _within_threads(block: Block) -> Block:
    """Leaves to the first thread what no thread loop shares out."""

    def within(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.kind == "thread":
            return statement
        if thread_variables((statement,)) or isinstance(statement, Allocate):
            return loops.map_blocks(statement, _within_threads)
        return For(_FIRST, ONE, (statement,), "thread")

    return tuple(map(within, block))
