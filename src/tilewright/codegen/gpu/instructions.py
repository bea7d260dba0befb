"""The instructions that loops for a GPU may hold, and the questions that the passes ask about those loops."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir import loops, polynomial, scalar
from tilewright.ir.expr import FAILURE, ONE, TRUE, Expr, index
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Block, Buffer, For, Instruction, Store
from tilewright.ir.rewrite import substitute

BARRIER = Instruction("barrier")  # for all the threads of a block
AWAIT_INPUTS = Instruction("await_inputs")  # waits until the kernels before this one have ended
COMMIT = Instruction("commit")  # ends a group of background copies
AWAIT_COPIES = "await_copies"  # takes a count, and waits until no more than that many groups are unfinished
# These two take (target, source, condition, count). They copy `count` neighbouring elements in one aligned access, or
# write zeros where the condition is false.
COPY = "copy"
BACKGROUND_COPY = "background_copy"
# The name of a warp's `Intrinsic` is an instruction too. It takes a thread's accumulators, and then its 32-bit words of
# each operand.

WIDEST_ACCESS_BYTES = 16


def written(block: Block) -> Iterator[Buffer]:
    for statement in loops.statements(block):
        if isinstance(statement, Store):
            yield statement.buffer
        elif isinstance(statement, Instruction) and statement.name in (COPY, BACKGROUND_COPY):
            yield statement.args[0].value


def touched(block: Block) -> set[Buffer]:
    """Returns the buffers that are read or written."""
    return {source for e in loops.expressions(block) for source in index(e).sources if isinstance(source, Buffer)}


def may_fail(block: Block) -> bool:
    """Whether some statement can report a run-time error."""
    return any(FAILURE in index(e).sources for e in loops.expressions(block))


def thread_loops(block: Block) -> list[For]:
    return [loop for loop in loops.statements(block) if isinstance(loop, For) and loop.kind == "thread"]


def thread_variables(block: Block) -> list[Expr]:
    """Returns the thread loops' variables, from the outermost. In a nest, they are the digits of a thread's number."""
    return list(dict.fromkeys(loop.variable for loop in thread_loops(block)))


def as_padded_load(value: Expr) -> tuple[Expr, Expr] | None:
    """Returns the load and the condition, if `value` amounts to `load if condition else 0`."""
    condition = TRUE
    while value.op != "load":
        if value.op == "guard" or (value.op == "select" and _is_zero(value.args[2])):
            condition, value = condition & value.args[0], value.args[1]
        elif value.op == "select" and _is_zero(value.args[1]):
            condition, value = condition & ~value.args[0], value.args[2]
        else:
            return None
    return value, condition


def lane_count(lane: Expr) -> int:
    """Returns the most steps that the variable of a loop can take."""
    return int(lane.hi) + 1


def access_width(load: Expr, lane: Expr) -> int:
    """Returns how many steps of the loop over `lane` one aligned access can cover."""
    offset = offset_of(load)
    if polynomial.coefficient_of(offset, lane) is not ONE:
        return 1
    start = substitute(offset, {lane: 0})
    width = WIDEST_ACCESS_BYTES // load.dtype.bytes
    while width > 1 and (lane_count(lane) % width or polynomial.exact_quotient(start, index(width)) is None):
        width //= 2
    return width


def _is_zero(e: Expr) -> bool:
    return e.is_const and e is scalar.const(0, e.dtype)
