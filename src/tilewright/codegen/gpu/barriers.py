"""Places buffers in a block's shared memory, and barriers between the statements that meet there.

All the threads go through the statements outside the thread loops together, so barriers stand only there.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tilewright.codegen.gpu.instructions import BARRIER, WIDEST_ACCESS, touched, written
from tilewright.ir import loops
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Statement


class _Accesses(NamedTuple):
    touched: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()

    def joined(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.touched | other.touched, self.written | other.written)


def shared_layout(block: Block, start: int = 0) -> dict[Buffer, range]:
    """The bytes of each buffer. Those that are never alive together overlap."""
    layout: dict[Buffer, range] = {}
    for statement in block:
        end = start
        if isinstance(statement, Allocate) and (buffer := statement.buffer).scope == "shared":
            end += -(-typical(buffer.size) * buffer.dtype.bytes // WIDEST_ACCESS) * WIDEST_ACCESS
            layout[buffer] = range(start, end)
        if not isinstance(statement, loops.Leaf):
            layout |= shared_layout(statement.body + (statement.otherwise if isinstance(statement, If) else ()), end)
    return layout


class Barriers:
    def __init__(self, layout: dict[Buffer, range], slotted: Collection[Buffer]) -> None:
        """The uses of one `slotted` buffer have their barriers already."""
        self._layout, self._slotted = layout, slotted

    def placed(self, block: Block) -> Block:
        return self._block(block, _Accesses())[0]

    def _block(self, block: Block, since: _Accesses) -> tuple[Block, _Accesses]:
        """`since` are the uses since the last barrier, which it also returns."""
        placed: list[Statement] = []
        for statement in block:
            if isinstance(statement, Instruction):
                since = _Accesses() if statement == BARRIER else since
            elif isinstance(statement, For) and statement.kind == "thread":
                uses = _Accesses(*(frozenset(find((statement,))) & self._layout.keys() for find in (touched, written)))
                if self._meet(since.written, uses.touched) or self._meet(since.touched, uses.written):
                    placed.append(BARRIER)
                    since = _Accesses()
                since = since.joined(uses)
            else:
                statement, since = self._compound(statement, since)
            placed.append(statement)
        return tuple(placed), since

    def _compound(self, statement: Statement, since: _Accesses) -> tuple[Statement, _Accesses]:
        if isinstance(statement, If):
            (body, one), (otherwise, other) = (self._block(arm, since) for arm in (statement.body, statement.otherwise))
            return If(statement.condition, body, otherwise), one.joined(other)
        assert isinstance(statement, For | Allocate)
        body, after = self._block(statement.body, since)
        if isinstance(statement, For):  # a step follows another, and there may be none
            while (both := since.joined(after)) != since:
                since = both
                body, after = self._block(body, since)
            after = after if statement.extent.lo > 0 else since
        return loops.map_blocks(statement, lambda _: body), after

    def _meet(self, some: Collection[Buffer], others: Collection[Buffer]) -> bool:
        return any(
            self._layout[a].start < self._layout[b].stop
            and self._layout[b].start < self._layout[a].stop
            and not (a == b and a in self._slotted)
            for a in some
            for b in others
        )
