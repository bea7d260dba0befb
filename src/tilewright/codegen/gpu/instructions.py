"""The instructions that loops for a GPU may hold, and the patterns that they stand for."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir import loops, polynomial, scalar
from tilewright.ir.expr import ONE, TRUE, Expr, index
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Block, Buffer, For, Instruction, Store
from tilewright.ir.rewrite import substitute

BARRIER = Instruction("barrier")  # for all the threads of a block
AWAIT_INPUTS = Instruction("await_inputs")  # until the kernels before this one have ended
COMMIT = Instruction("commit")  # ends a group of background copies
AWAIT_COPIES = "await_copies"  # (count): until no more than that many groups are unfinished
# (target, source, condition, count): neighbouring elements in one aligned access, or zeros unless the condition holds
COPY, BACKGROUND_COPY = "copy", "background_copy"
# The name of a warp's `Intrinsic` is an instruction too. It takes a thread's sums, and its words of each operand.
WIDEST_ACCESS = 16  # bytes


def written(block: Block) -> Iterator[Buffer]:
    for statement in loops.statements(block):
        if isinstance(statement, Store):
            yield statement.buffer
        elif isinstance(statement, Instruction) and statement.name in (COPY, BACKGROUND_COPY):
            yield statement.args[0].value


def touched(block: Block) -> set[Buffer]:
    """Read or written."""
    return {source for e in loops.expressions(block) for source in index(e).sources if isinstance(source, Buffer)}


def thread_variables(block: Block) -> list[Expr]:
    """From the outermost. Within one stage's loops they are the digits of a thread's number."""
    found = (s.variable for s in loops.statements(block) if isinstance(s, For) and s.kind == "thread")
    return list(dict.fromkeys(found))


def as_padded_load(value: Expr) -> tuple[Expr, Expr] | None:
    """A load and a condition, if the value is the one where the other holds, and else zero."""
    condition = TRUE
    while value.op != "load":
        if value.op == "guard" or (value.op == "select" and _is_zero(value.args[2])):
            condition, value = condition & value.args[0], value.args[1]
        elif value.op == "select" and _is_zero(value.args[1]):
            condition, value = condition & ~value.args[0], value.args[2]
        else:
            return None
    return value, condition


def access_width(load: Expr, lane: Expr) -> int:
    """How many steps of a loop one aligned access can take."""
    offset, count = offset_of(load), int(lane.hi) + 1
    if polynomial.coefficient_of(offset, lane) is not ONE:
        return 1
    first, width = substitute(offset, {lane: 0}), WIDEST_ACCESS // load.dtype.bytes
    while width > 1 and (count % width or polynomial.exact_quotient(first, index(width)) is None):
        width //= 2
    return width


def _is_zero(e: Expr) -> bool:
    return e.is_const and e is scalar.const(0, e.dtype)
