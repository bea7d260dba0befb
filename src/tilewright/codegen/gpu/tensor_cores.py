"""Takes a `dot` loop with the tensor cores, where a warp's loops have the shape of their instruction.

That shape is 8 threads along the rows and 4 along the columns, each with 16 steps of the sum for 2 rows and 2 columns.
The threads keep the sums that they would anyway, but each reads only its share of the operands.
"""

from __future__ import annotations

import itertools

from tilewright.codegen.gpu.instructions import MULTIPLY, access_width
from tilewright.ir import scalar
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT16
from tilewright.ir.expr import TRUE, Expr, loads, variable
from tilewright.ir.loops import Instruction
from tilewright.ir.rewrite import substitute
from tilewright.schedule.bounds import Nest

SHAPE = [8, 4, 16, 2, 2]
_HALF = variable("half", 2)


def warp_product(nest: Nest, cell: Expr, value: Expr) -> Instruction | None:
    """In place of the last three loops."""
    loops = nest.stage.loops
    warp = [loop for loop in loops if loop.kind == "thread"][-2:] + loops[-3:]
    if [nest.bounds[loop] for loop in warp] != SHAPE or not warp[2].is_dot or value.op != "mul":
        return None
    if [loop.is_reduction for loop in warp] != [False, False, True, False, False] or len(set(warp)) < len(SHAPE):
        return None
    for n, loop in enumerate(loops):  # the threads of a warp must all get here together
        is_whole = nest.extent(loop, loops[:n]).lo == nest.bounds[loop] and nest.guard(loop, loops[:n]) is TRUE
        if not is_whole and any(outer.kind == "thread" for outer in loops[: n + 1]):
            return None
    factors = [factor.args[0] for factor in value.args if factor.op == "cast"]
    if value.dtype is not FLOAT32 or [factor.dtype for factor in factors] not in ([FLOAT16] * 2, [BFLOAT16] * 2):
        return None
    if any(load.value.scope == "stack" for load in loads(value)):  # a thread reads its neighbours' columns
        return None
    group, member, k, row, column = (nest.variables[loop] for loop in warp)
    for left, right in itertools.permutations(factors):
        if left.variables.isdisjoint((member, column)) and right.variables.isdisjoint((group, row)):
            steps = [member * 2 + _HALF + 8 * n for n in range(2)]
            sums = [substitute(cell, {row: i, column: j}) for i in range(2) for j in range(2)]
            lefts = [substitute(left, {k: step, row: i}) for step in steps for i in range(2)]
            rights = [substitute(right, {k: step, member: group // 2, column: group % 2}) for step in steps]
            return Instruction(MULTIPLY.format(left.dtype), (*sums, *map(_word, lefts + rights)))
    return None


def _word(pair: Expr) -> Expr:
    low, high = (substitute(pair, {_HALF: n}) for n in range(2))
    if pair.op == "load" and pair.value.scope == "shared" and access_width(pair, _HALF) == 2:
        return scalar.word(low, 2)
    low, high = (scalar.cast(scalar.bitcast(half, UINT16), INT32) for half in (low, high))
    return low | high << 16
