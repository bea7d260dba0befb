"""From the loops of one task to the code that each thread of a block runs."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright.codegen.gpu.barriers import Barriers, shared_layout
from tilewright.codegen.gpu.instructions import AWAIT_INPUTS, thread_variables
from tilewright.codegen.gpu.pipelines import Pipelines
from tilewright.codegen.gpu.reading_ahead import before_inputs, with_early_reads
from tilewright.codegen.gpu.vectors import with_wide_accesses, without_needless_guards
from tilewright.codegen.loops.checks import with_ranges_checked
from tilewright.codegen.loops.math_functions import with_plain_arithmetic
from tilewright.errors import ScheduleError
from tilewright.ir import loops
from tilewright.ir.dtypes import FLOAT16
from tilewright.ir.expr import ONE, variable
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Allocate, Block, Buffer, For, Statement
from tilewright.target import Gpu

_FIRST = variable("first", 1)


def for_one_block(
    body: Block, depths: Mapping[Buffer, int], gpu: Gpu, debug: bool
) -> tuple[Block, int, dict[Buffer, int], int]:
    """The code, the number of threads, where each buffer starts in shared memory, and the size of that."""
    body = with_ranges_checked(body) if debug else without_needless_guards(body)
    pipelines = Pipelines({} if debug else depths, gpu)
    body = pipelines.applied(_within_threads(body))
    body = body if debug else with_early_reads(body)
    layout = shared_layout(body)
    body = with_plain_arithmetic(with_wide_accesses(Barriers(layout, pipelines.slotted).placed(body)), FLOAT16)
    nests = (s for s in loops.statements(body) if isinstance(s, For) and s.kind == "thread")
    threads = max((math.prod(typical(v.extent) for v in thread_variables((nest,))) for nest in nests), default=1)
    size = max((span.stop for span in layout.values()), default=0)
    if size > gpu.shared_bytes:
        raise ScheduleError(
            f"{list(layout)} take {size:,} bytes of shared memory, and a block of {gpu.name} has {gpu.shared_bytes:,}: "
            "compute them at an inner loop, or with smaller tiles"
        )
    body = before_inputs(body, (AWAIT_INPUTS,)) if gpu.overlaps_launches else body
    return body, threads, {buffer: span.start for buffer, span in layout.items()}, size


def _within_threads(block: Block) -> Block:
    """Leaves to the first thread what no thread loop shares out."""

    def within(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.kind == "thread":
            return statement
        if thread_variables((statement,)) or isinstance(statement, Allocate):
            return loops.map_blocks(statement, _within_threads)
        return For(_FIRST, ONE, (statement,), "thread")

    return tuple(map(within, block))
