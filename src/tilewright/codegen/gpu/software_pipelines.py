"""Fills shared memory for later iterations of a loop during the present one.

Where the GPU can, a plain copy goes on in the background, several iterations ahead. With three pipeline stages:

    for i in n:                       start copy(0); start copy(1)
        tile = copy(i)         ->     for i in n:
        work(tile)                        wait for copy(i); barrier
                                          start copy(i + 2) into slot (i + 2) % 3
                                          work(slot i % 3)

Any other fill has two slots. It is read into registers before an iteration's work, and finished and stored after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tilewright.codegen.gpu import instructions
from tilewright.codegen.gpu.early_reads import map_leaves, split_off_reads
from tilewright.codegen.gpu.instructions import BARRIER, COMMIT, as_padded_load, written
from tilewright.codegen.gpu.limits import check_private
from tilewright.codegen.gpu.vectors import with_wide_accesses
from tilewright.ir import loops, scalar
from tilewright.ir.expr import ONE, ZERO, Expr, index
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Statement, Store, with_allocations
from tilewright.ir.rewrite import Rewriter
from tilewright.target import Gpu

MIN_BACKGROUND_BYTES = 4  # the least that cp.async copies
DOUBLE_BUFFER_SLOTS = 2


@dataclass
class SoftwarePipeliner:
    pipeline_stages: Mapping[Buffer, int]  # of each buffer that is to be filled ahead
    gpu: Gpu
    slotted: set[Buffer] = field(default_factory=set)  # the buffers that replace those, whose barriers are placed here

    def fill_ahead(self, block: Block) -> Block:
        return _joined(self._statement(statement) for statement in block)

    def _statement(self, statement: Statement) -> Block:
        if isinstance(statement, For) and statement.kind == "thread":  # there can be no barrier inside it
            return (statement,)
        statement = loops.map_blocks(statement, self.fill_ahead)
        return self._pipelined(statement) if isinstance(statement, For) else (statement,)

    def _pipelined(self, loop: For) -> Block:
        buffers, body = _hoist_allocations(loop.body)
        fills = {buffer: _writers(body, buffer) for buffer in buffers if buffer in self.pipeline_stages}
        if not fills:
            return (loop,)
        work = tuple(statement for statement in body if fills.keys().isdisjoint(written((statement,))))

        copies = {buffer: copy for buffer, fill in fills.items() if (copy := self._as_background_copies(fill))}
        other_fills = _joined(fill for buffer, fill in fills.items() if buffer not in copies)
        registers: list[Buffer] = []
        reads, stores = split_off_reads(other_fills, registers)
        for buffer in registers:
            check_private(buffer)

        ahead = max((self.pipeline_stages[buffer] - 1 for buffer in copies), default=0)
        slots = {}
        for buffer in fills:
            count = ahead + 1 if buffer in copies else DOUBLE_BUFFER_SLOTS
            slots[buffer] = buffer._replace(shape=(count, *buffer.shape))
        self.slotted.update(slots.values())

        at = _Iterations(loop, slots).at
        i = loop.variable
        # Weights start first, as they need not wait for the kernel before this one.
        weight_copies = _joined(copy for copy in copies.values() if _reads_only_weights(copy))
        other_copies = _joined(copy for copy in copies.values() if not _reads_only_weights(copy))
        prologue = _joined(at(index(n), weight_copies) for n in range(ahead))
        prologue += _joined((*at(index(n), other_copies), COMMIT) for n in range(ahead))
        prologue += at(ZERO, other_fills)

        head: Block = (BARRIER,)
        if copies:
            wait = Instruction(instructions.AWAIT_COPIES, (index(ahead - 1),))
            head = (wait, BARRIER, *at(i + ahead, weight_copies + other_copies), COMMIT)
        steady_state = For(i, loop.extent, (*head, *at(i + 1, reads), *at(i, work), *at(i + 1, stores)), loop.kind)
        allocated = [slots.get(buffer, buffer) for buffer in buffers] + registers
        return with_allocations(allocated, (*prologue, steady_state, BARRIER))

    def _as_background_copies(self, fill: Block) -> Block | None:
        """Returns None unless the whole of a fill can go on in the background."""
        if not self.gpu.copies_in_background:
            return None
        copies = map_leaves(with_wide_accesses(fill), lambda leaf, _: (_as_background_copy(leaf) or leaf,))
        leaves = [statement for statement in loops.statements(copies) if isinstance(statement, loops.Leaf)]
        if all(isinstance(leaf, Instruction) and leaf.name == instructions.BACKGROUND_COPY for leaf in leaves):
            return copies
        return None


@dataclass
class _Iterations:
    """Moves statements of a loop's body from one iteration to another."""

    loop: For
    slots: Mapping[Buffer, Buffer]  # for each pipelined buffer, one with a first axis of slots

    def at(self, iteration: Expr, block: Block) -> Block:
        """Returns the statements as an iteration runs them, on its own slots, if the loop has that iteration."""

        def in_slot(buffer: Buffer, indices: list[Expr]) -> Expr:
            if buffer not in self.slots:
                return scalar.load(buffer, indices)
            slotted = self.slots[buffer]
            return slotted.at(iteration % slotted.shape[0], *indices)

        moved = loops.map_expressions(block, Rewriter({self.loop.variable: iteration}, in_slot))
        if iteration is self.loop.variable or not moved:
            return moved
        # Rebuilding the statement folds a condition that is constant.
        return loops.map_expressions((If(iteration < self.loop.extent, moved),), lambda e: e)


def _as_background_copy(leaf: Statement) -> Instruction | None:
    if isinstance(leaf, Instruction):
        target, source, condition, count = leaf.args
    elif isinstance(leaf, Store) and (padded_load := as_padded_load(leaf.value)):
        target, count = leaf.target, ONE
        source, condition = padded_load
    else:
        return None
    is_global_to_shared = target.value.scope == "shared" and source.value.scope in ("global", "constant")
    if not is_global_to_shared or count.value * source.dtype.bytes < MIN_BACKGROUND_BYTES:
        return None
    return Instruction(instructions.BACKGROUND_COPY, (target, source, condition, count))


def _hoist_allocations(block: Block) -> tuple[list[Buffer], Block]:
    """Returns the buffers that a block allocates outside all its loops, and the block without those allocations."""
    buffers: list[Buffer] = []
    rest: list[Statement] = []
    for statement in block:
        if isinstance(statement, Allocate):
            inner_buffers, body = _hoist_allocations(statement.body)
            buffers += [statement.buffer, *inner_buffers]
            rest += body
        else:
            rest.append(statement)
    return buffers, tuple(rest)


def _writers(block: Block, buffer: Buffer) -> Block:
    return tuple(statement for statement in block if buffer in written((statement,)))


def _reads_only_weights(block: Block) -> bool:
    return not any(buffer.scope == "global" for buffer in instructions.touched(block))


def _joined(blocks: Iterable[Block]) -> Block:
    return tuple(statement for block in blocks for statement in block)
