"""Fills shared memory for later steps of a loop during the present one.

A plain copy goes on in the background, several steps ahead, where the GPU can do that. Anything else is read into
registers before the step's work, and finished and stored after it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.codegen.gpu import instructions
from tilewright.codegen.gpu.instructions import BARRIER, as_padded_load, written
from tilewright.codegen.gpu.limits import check_private
from tilewright.codegen.gpu.reading_ahead import through_registers, with_leaves
from tilewright.codegen.gpu.vectors import with_wide_accesses
from tilewright.ir import loops, scalar
from tilewright.ir.expr import ONE, Expr, index
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Statement, Store
from tilewright.ir.rewrite import Rewriter
from tilewright.target import Gpu

MIN_BACKGROUND_BYTES = 4


@dataclass
class Pipelines:
    depths: Mapping[Buffer, int]
    gpu: Gpu
    slotted: set[Buffer] = field(default_factory=set)  # with a slot for each step; a pipeline has their barriers

    def fill_ahead(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, loop: Statement) -> Block:
        if isinstance(loop, For) and loop.kind == "thread":  # where there can be no barrier
            return (loop,)
        if not isinstance(loop := loops.map_blocks(loop, self.fill_ahead), For):
            return (loop,)
        buffers, body = _allocations(loop.body)
        fills = {b: tuple(s for s in body if b in written((s,))) for b in buffers if b in self.depths}
        if not fills:
            return (loop,)
        work = tuple(s for s in body if fills.keys().isdisjoint(written((s,))))
        copies = {b: found for b, fill in fills.items() if (found := self._in_background(fill))}
        ahead = max((self.depths[b] - 1 for b in copies), default=0)
        slots = {b: b._replace(shape=(ahead + 1 if b in copies else 2, *b.shape)) for b in fills}
        self.slotted.update(slots.values())
        i = loop.variable

        def at(step: Expr, block: Block) -> Block:
            def read(source: Buffer, indices: list[Expr]) -> Expr:
                if source not in slots:
                    return scalar.load(source, indices)
                return slots[source].at(step % slots[source].shape[0], *indices)

            moved = loops.map_expressions(block, Rewriter({i: step}, read))
            return (
                moved
                if step is i or not moved
                else loops.map_expressions((If(step < loop.extent, moved),), lambda e: e)
            )

        registers: list[Buffer] = []
        plain = tuple(s for b, fill in fills.items() if b not in copies for s in fill)
        fetch, finish = through_registers(plain, registers)
        for buffer in registers:
            check_private(buffer)
        # Weights come first, as they need not wait for the kernel before this one.
        weights = tuple(s for b in copies if _reads_only_weights(copies[b]) for s in copies[b])
        others = tuple(s for b in copies if not _reads_only_weights(copies[b]) for s in copies[b])
        start = tuple(s for n in range(ahead) for s in at(index(n), weights))
        start += tuple(s for n in range(ahead) for s in (*at(index(n), others), instructions.COMMIT))
        head: Block = (BARRIER,)
        if copies:
            wait = Instruction(instructions.AWAIT_COPIES, (index(ahead - 1),))
            head = (wait, BARRIER, *at(i + ahead, weights + others), instructions.COMMIT)
        steps = For(i, loop.extent, (*head, *at(i + 1, fetch), *at(i, work), *at(i + 1, finish)), loop.kind)
        block = (*start, *at(index(0), plain), steps, BARRIER)
        for buffer in reversed([*(slots.get(b, b) for b in buffers), *registers]):
            block = (Allocate(buffer, block),)
        return block

    def _in_background(self, fill: Block) -> Block | None:
        if not self.gpu.copies_in_background:
            return None
        copies = with_leaves(with_wide_accesses(fill), lambda leaf, _: (_background_copy(leaf) or leaf,))
        leaves = (s for s in loops.statements(copies) if isinstance(s, loops.Leaf))
        is_done = all(isinstance(s, Instruction) and s.name == instructions.BACKGROUND_COPY for s in leaves)
        return copies if is_done else None


def _background_copy(leaf: Statement) -> Instruction | None:
    if isinstance(leaf, Instruction):
        target, source, condition, count = leaf.args
    elif isinstance(leaf, Store) and (found := as_padded_load(leaf.value)):
        target, (source, condition), count = leaf.target, found, ONE
    else:
        return None
    is_inward = target.value.scope == "shared" and source.value.scope in ("global", "constant")
    if not is_inward or count.value * source.dtype.bytes < MIN_BACKGROUND_BYTES:
        return None
    return Instruction(instructions.BACKGROUND_COPY, (target, source, condition, count))


def _allocations(block: Block) -> tuple[list[Buffer], Block]:
    """The buffers that a block allocates outside all its loops, and the block without that."""
    buffers: list[Buffer] = []
    rest: list[Statement] = []
    for statement in block:
        if isinstance(statement, Allocate):
            inner, body = _allocations(statement.body)
            buffers += [statement.buffer, *inner]
            rest += body
        else:
            rest.append(statement)
    return buffers, tuple(rest)


def _reads_only_weights(block: Block) -> bool:
    return not any(buffer.scope == "global" for buffer in instructions.touched(block))
