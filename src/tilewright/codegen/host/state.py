"""The steps that receive a model's state, and that say where its new values are.

Each state's memory is a block, which the runtime lends to the run. The new value is in that block still if it was
updated in place, and otherwise in a second one. `runtime/c/state.c` then keeps the new value, or restores the old.
"""

from __future__ import annotations

from tilewright.codegen.host import steps
from tilewright.codegen.host.memory import Memory
from tilewright.codegen.host.program import ProgramBuilder, size_in_bytes
from tilewright.codegen.host.steps import NO_SITE, Place
from tilewright.ir import scalar
from tilewright.ir.expr import Expr, index
from tilewright.ir.graph import Tensor
from tilewright.ir.state import StateInput
from tilewright.runtime.state_table import IS_SET, NEXT_BLOCK, NEXT_SHAPE, SHAPE


def read_state_sizes(builder: ProgramBuilder, number: int, state: StateInput) -> list[Expr]:
    """Returns the sizes that a state has, or is to start with."""
    entry = Place("state", number)
    is_new = scalar.eq(builder.read(entry.word(IS_SET)), 0)
    return [scalar.where(is_new, start, builder.read(entry.word(SHAPE + n))) for n, start in enumerate(state.start)]


def start_if_new(builder: ProgramBuilder, number: int, state: StateInput, memory: Memory) -> None:
    is_new = scalar.eq(builder.read(Place("state", number).word(IS_SET)), 0)
    with builder.nested() as start:
        if state.initial is None:
            builder.reserve(NO_SITE, memory, state.type)
            builder.emit(steps.Clear(memory.place, size_in_bytes(state.type)))
        else:
            stored = Memory(Place("weights", offset=builder.program.weights.place([state.initial])))
            builder.copy(NO_SITE, memory, stored, state.type)
    builder.emit(steps.HostIf(is_new, start, []))


def hand_back(builder: ProgramBuilder, number: int, value: Tensor, memory: Memory) -> None:
    entry = Place("state", number)
    builder.emit(steps.Write(entry.word(NEXT_BLOCK), index(memory.place.number)))
    for axis, size in enumerate(value.shape):
        builder.emit(steps.Write(entry.word(NEXT_SHAPE + axis), index(size)))
