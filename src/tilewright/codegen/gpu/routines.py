"""Runs a routine on a GPU, with a thread for each step of its parallel loop."""

from __future__ import annotations

from tilewright.codegen.gpu.limits import check_private
from tilewright.ir import loops, scalar
from tilewright.ir.expr import Expr, as_size, index, variable
from tilewright.ir.loops import Allocate, Block, Buffer, For
from tilewright.ir.rewrite import Rewriter
from tilewright.target import Gpu

BLOCK_THREADS = 64  # few, as a routine's steps are long and diverge


def over_threads(routine: Block, gpu: Gpu) -> Block:
    (loop,) = routine
    assert isinstance(loop, For)
    count = min(BLOCK_THREADS, gpu.max_threads)
    blocks = scalar.ceildiv(loop.extent, count)
    block, thread = variable("block", as_size(blocks)), variable("thread", count)

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        return scalar.load(_private(source), indices)

    body = loops.map_expressions(
        _with_private_scratch(loop.body), Rewriter({loop.variable: block * count + thread}, read)
    )
    threads = For(thread, scalar.minimum(loop.extent - block * count, index(count)), body, "thread")
    return (For(block, blocks, (threads,), "parallel"),)


def _with_private_scratch(block: Block) -> Block:
    renamed = [Allocate(_private(s.buffer), s.body) if isinstance(s, Allocate) else s for s in block]
    return tuple(loops.map_blocks(statement, _with_private_scratch) for statement in renamed)


def _private(buffer: Buffer) -> Buffer:
    if buffer.scope != "thread":
        return buffer
    check_private(buffer)
    return buffer._replace(scope="stack")
