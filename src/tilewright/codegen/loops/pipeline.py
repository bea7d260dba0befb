"""The passes over the loops of a function for a CPU, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.codegen.loops.code_size import is_affordable, rolled
from tilewright.codegen.loops.function import Function, as_tasks
from tilewright.codegen.loops.interior import version_interior
from tilewright.codegen.loops.math_functions import with_plain_arithmetic
from tilewright.codegen.loops.overlap import overlap_epilogues
from tilewright.codegen.loops.partition import partition
from tilewright.codegen.loops.specialize import specialize
from tilewright.codegen.loops.unroll import unroll
from tilewright.codegen.loops.unswitch import unswitch
from tilewright.ir import loops
from tilewright.ir.instrument import run_in_order
from tilewright.ir.loops import Block
from tilewright.target import Target


def loop_passes(target: Target) -> Sequence[Callable[[Block], Block]]:
    return (
        overlap_epilogues,  # keeps a matrix unit and the vector units busy at once
        unswitch,  # moves what seldom happens out of the inner loops
        partition,  # settles the conditions along a row of vectors, such as a Concat's
        specialize,  # gives each shape of tail a version of its own
        with_plain_arithmetic,  # writes exp, log and the conversions of minifloats as arithmetic
        partial(unroll, target=target),  # writes out unrolled loops, and cuts vectors to the target's width
        version_interior,  # drops the tests for padding away from an image's borders
    )


def cpu_function(outline: Block, target: Target) -> Function:
    """Runs the passes. While the result is too long to compile, it tries again with fewer loops unrolled."""
    while True:
        grid, body = as_tasks(run_in_order(loop_passes(target), outline))
        shorter = rolled(outline, target)
        if shorter == outline or is_affordable(body):
            return Function(outline, grid, loops.without_dead_code(body))
        outline = shorter
