"""Lays out a block's shared memory, and places barriers between the nests that conflict there.

Two nests of thread loops conflict if one writes bytes that the other reads or writes. Only outside the thread loops do
all the threads run the same statements, so barriers stand only there:

    for step in n:
        barrier                  (the last step's reads must end before this one writes)
        for thread: tile[...] = ...
        barrier                  (the writes must end before the reads begin)
        for thread: ... = tile[...]
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tilewright.codegen.gpu.instructions import BARRIER, WIDEST_ACCESS_BYTES, touched, written
from tilewright.ir import loops
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import typical
from tilewright.ir.integers import round_up
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Statement


class _Accesses(NamedTuple):
    touched: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()

    def union(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.touched | other.touched, self.written | other.written)


def shared_layout(block: Block, start: int = 0) -> dict[Buffer, range]:
    """Returns the bytes of each shared buffer. As on a stack, those that are never live together overlap."""
    layout: dict[Buffer, range] = {}
    for statement in block:
        if isinstance(statement, loops.Leaf):
            continue
        end = start
        if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
            buffer = statement.buffer
            end += round_up(typical(buffer.size) * buffer.dtype.bytes, WIDEST_ACCESS_BYTES)
            layout[buffer] = range(start, end)
        layout |= shared_layout(statement.body, end)
        if isinstance(statement, If):
            layout |= shared_layout(statement.otherwise, end)
    return layout


def with_barriers(block: Block, layout: dict[Buffer, range], slotted: Collection[Buffer]) -> Block:
    """Inserts the barriers. A software pipeline has already placed those between the uses of one `slotted` buffer."""
    placed, _ = _BarrierPlacer(layout, slotted).block(block, _Accesses())
    return _outside_conditions(placed)


def _outside_conditions(block: Block) -> Block:
    """Moves barriers out of conditions, as PoCL takes minutes to compile a few of those."""
    result: list[Statement] = []
    for statement in block:
        if not isinstance(statement, loops.Leaf) and BARRIER in loops.statements((statement,)):
            statement = loops.map_blocks(statement, _outside_conditions)
            if isinstance(statement, If) and not statement.otherwise and not statement.condition.sources:
                result += _guarded(statement.body, statement.condition)
                continue
        result.append(statement)
    return tuple(result)


def _guarded(block: Block, condition: Expr) -> Block:
    """Puts all but a block's barriers under a condition."""

    def guarded(statement: Statement) -> Statement:
        if isinstance(statement, Allocate):
            return Allocate(statement.buffer, _guarded(statement.body, condition))
        return statement if statement == BARRIER else If(condition, (statement,))

    return tuple(map(guarded, block))


class _BarrierPlacer:
    """Each method takes the accesses since the last barrier, and returns those that are pending after its code."""

    def __init__(self, layout: dict[Buffer, range], slotted: Collection[Buffer]) -> None:
        self._layout = layout
        self._slotted = slotted

    def block(self, block: Block, pending: _Accesses) -> tuple[Block, _Accesses]:
        placed: list[Statement] = []
        for statement in block:
            if isinstance(statement, Instruction):
                if statement == BARRIER:
                    pending = _Accesses()
            elif isinstance(statement, For) and statement.kind == "thread":
                accesses = self._accesses(statement)
                if self._conflict(pending, accesses):
                    placed.append(BARRIER)
                    pending = _Accesses()
                pending = pending.union(accesses)
            else:
                statement, pending = self._compound(statement, pending)
            placed.append(statement)
        return tuple(placed), pending

    def _compound(self, statement: Statement, pending: _Accesses) -> tuple[Statement, _Accesses]:
        if isinstance(statement, If):
            body, after_body = self.block(statement.body, pending)
            otherwise, after_otherwise = self.block(statement.otherwise, pending)
            return If(statement.condition, body, otherwise), after_body.union(after_otherwise)
        assert isinstance(statement, For | Allocate)
        body, after = self.block(statement.body, pending)
        if isinstance(statement, For):
            # What one iteration leaves pending precedes the next, so repeat until that adds nothing.
            while pending.union(after) != pending:
                pending = pending.union(after)
                body, after = self.block(body, pending)
            if statement.extent.lo <= 0:  # the loop may not run at all
                after = pending
        return loops.map_blocks(statement, lambda _: body), after

    def _accesses(self, nest: For) -> _Accesses:
        shared = frozenset(self._layout)
        return _Accesses(shared.intersection(touched((nest,))), shared.intersection(written((nest,))))

    def _conflict(self, earlier: _Accesses, later: _Accesses) -> bool:
        return self._any_overlap(earlier.written, later.touched) or self._any_overlap(earlier.touched, later.written)

    def _any_overlap(self, some: Collection[Buffer], others: Collection[Buffer]) -> bool:
        return any(self._overlap(one, other) for one in some for other in others)

    def _overlap(self, one: Buffer, other: Buffer) -> bool:
        if one == other and one in self._slotted:
            return False
        first, second = self._layout[one], self._layout[other]
        return first.start < second.stop and second.start < first.stop
