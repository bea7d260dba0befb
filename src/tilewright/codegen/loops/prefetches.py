"""Turns a stage's `prefetch` and `prefetch_rows` steps into statements.

While one step of a loop reads a span of a buffer, the span after it is fetched. The fetches are spread evenly over the
steps of the innermost loop that stays a loop. With 16 floats to a cache line, and a prefetch at `panel`:

    for panel in range(8):
        for k in range(256):
            prefetch w[panel * 4096 + 4096 + k * 16]
            for j in vector(16): ... w[panel * 4096 + k * 16 + j] ...
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from tilewright.codegen.loops.marks import is_long_product
from tilewright.codegen.loops.storage import Storage
from tilewright.ir import scalar
from tilewright.ir.expr import ZERO, Expr, index, loads
from tilewright.ir.indexing import offset_of, typical
from tilewright.ir.loops import Block, Buffer, Prefetch
from tilewright.ir.rewrite import substitute
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.cost.accesses import CACHE_LINE_BYTES
from tilewright.schedule.schedule import Axis, Stage

MAX_LINES_PER_STEP = 8  # for each buffer
MAX_LINES_PER_MATRIX_STEP = 32


def place_prefetches(stage: Stage, value: Expr, bounds: Bounds, storage: Mapping[Buffer, Storage]) -> dict[Axis, Block]:
    """Returns the prefetches of a stage that computes `value`, by the loop whose body they open."""
    levels = bounds.loops_around(stage)
    variables = [bounds.nests[level.stage].variables[level.axis] for level in levels]
    rolled = [n for n, level in enumerate(levels) if level.axis.kind in ("serial", "parallel")]
    rolled = [n for n in rolled if variables[n] is not ZERO]  # a loop of one step is left out
    most_lines = MAX_LINES_PER_MATRIX_STEP if any(map(is_long_product, stage.loops)) else MAX_LINES_PER_STEP
    prefetches: list[Prefetch] = []
    for source, level in stage.prefetches:
        buffer = storage[source.buffer].buffer
        reads = [load for load in loads(value) if load.value == buffer]
        if not reads or buffer.scope == "stack":  # simplified away, or as good as in registers
            continue
        position = levels.index(level)
        rolled_inside = [variables[n] for n in rolled if n > position]
        prefetches += _fetch_next_span(reads[0], variables[position + 1 :], rolled_inside, most_lines)
    for read in (load for load in loads(value) if load.value in stage.lookaheads and rolled):
        inside = [(variables[n], levels[n].axis.kind) for n in range(rolled[-1] + 1, len(levels))]
        prefetches += _fetch_rows_ahead(read, stage.lookaheads[read.value], inside)
    return {levels[rolled[-1]].axis: tuple(prefetches)} if prefetches else {}


def _fetch_next_span(
    read: Expr, inside: Sequence[Expr], rolled_inside: Sequence[Expr], most_lines: int
) -> list[Prefetch]:
    """`read` covers a span as the variables `inside` run. Each step of `rolled_inside` fetches a share of the next."""
    buffer: Buffer = read.value
    offset = offset_of(read)
    span_start = substitute(offset, {variable: 0 for variable in inside if variable is not ZERO})
    span = (offset - span_start).hi + 1
    step = ZERO
    step_count = 1
    for variable in rolled_inside:
        extent = typical(variable.extent)
        step = step * extent + variable
        step_count *= extent
    if not math.isfinite(span) or step_count <= 1:
        return []
    elements_per_step = math.ceil(span / step_count)
    elements_per_line = CACHE_LINE_BYTES // buffer.dtype.bytes
    lines = min(math.ceil(elements_per_step / elements_per_line), most_lines)
    first = span_start + int(span) + step * elements_per_step
    return [Prefetch(buffer, first + n * elements_per_line) for n in range(lines)]


def _fetch_rows_ahead(read: Expr, distance: int, inside: Sequence[tuple[Expr, str]]) -> list[Prefetch]:
    """Fetches ahead of each line that `read` touches as the unrolled and vector loops `inside` run."""
    buffer: Buffer = read.value
    offset = offset_of(read) + distance * index(scalar.product(buffer.shape[1:]))
    if offset.sources:
        return []
    elements_per_line = CACHE_LINE_BYTES // buffer.dtype.bytes
    steps = {
        variable: range(0, int(variable.hi) + 1, elements_per_line if kind == "vector" else 1)
        for variable, kind in inside
        if variable in offset.variables
    }
    points = itertools.islice(itertools.product(*steps.values()), MAX_LINES_PER_STEP)
    return [Prefetch(buffer, substitute(offset, dict(zip(steps, point, strict=True)))) for point in points]
