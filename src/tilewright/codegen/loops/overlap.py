"""Overlaps each register tile's epilogue with the next tile's products, where those run on a matrix unit.

That unit and the vector units work at the same time only if their instructions are close together. The sums stay in
tile registers until they are stored, so the epilogue can go on reading the last ones meanwhile:

    for tile in range(n):                       for tile in range(n + 1):
        zero                                        if tile < n: zero
        for k in range(8): multiply       ->        for k in range(8):
        store                                           if tile < n: multiply
        for row in range(32): finish                    if tile > 0: finish four rows of the tile before
                                                    if tile < n: store
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tilewright.codegen.loops.matrix_tiles import CONFIGURE
from tilewright.ir import loops, scalar
from tilewright.ir.expr import ZERO, Expr, as_size, index, variable
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ir.integers import ceil_div
from tilewright.ir.loops import Allocate, Block, For, If, Instruction, Statement
from tilewright.ir.rewrite import Rewriter


class _Nest(NamedTuple):
    """Perfectly nested serial loops, each with a bound on its steps."""

    loops: list[For]
    body: Block

    @property
    def shape(self) -> list[int]:
        return [loop.max_steps for loop in self.loops]


class _Tile(NamedTuple):
    before: Block
    products: _Nest
    after: Block
    epilogue: _Nest


def overlap_epilogues(block: Block) -> Block:
    return tuple(map(_overlap, block))


def _overlap(statement: Statement) -> Statement:
    match statement:
        case For(kind="serial", body=(Allocate() as sums,)) if (tile := _as_tile(sums.body)) is not None:
            return replace(sums, body=(_pipelined(statement, tile),))
    return loops.map_blocks(statement, overlap_epilogues)


def _as_tile(block: Block) -> _Tile | None:
    if not block or not isinstance(block[0], Instruction) or block[0].name != CONFIGURE:
        return None
    positions = [n for n, statement in enumerate(block) if isinstance(statement, For)]
    if len(positions) != 2 or positions[-1] != len(block) - 1:
        return None
    products, epilogue = (_nest(block[n : n + 1]) for n in positions)
    is_fixed = all(loop.extent is index(loop.max_steps) for loop in products.loops)
    needs_registers = any(isinstance(statement, Instruction) for statement in loops.statements(epilogue.body))
    if not products.loops or not epilogue.loops or not is_fixed or needs_registers:
        return None
    return _Tile(block[: positions[0]], products, block[positions[0] + 1 : -1], epilogue)


def _nest(block: Block) -> _Nest:
    nested = []
    while len(block) == 1 and isinstance(loop := block[0], For) and loop.kind == "serial":
        if not isinstance(loop.variable.extent, int):
            break
        nested.append(loop)
        block = loop.body
    return _Nest(nested, block)


def _pipelined(tiles: For, tile: _Tile) -> For:
    turn = variable(f"{tiles.variable.name}_turn", as_size(tiles.variable.extent + 1))
    has_products, has_epilogue = turn < tiles.extent, turn > 0
    # The clamps change nothing where they count, and keep the ranges that the simplifier has relied on.
    present = Rewriter({tiles.variable: scalar.minimum(turn, tiles.variable.extent - 1)})
    previous = Rewriter({tiles.variable: scalar.maximum(turn - 1, 0)})

    def for_present(block: Block) -> If:
        return If(has_products, loops.map_expressions(block, present))

    step = flatten([loop.variable for loop in tile.products.loops], tile.products.shape)
    rows = _share_of(tile.epilogue, step, math.prod(tile.products.shape))
    body: Block = (for_present(tile.products.body), If(has_epilogue, loops.map_expressions(rows, previous)))
    for loop in reversed(tile.products.loops):
        body = (replace(loop, body=body),)
    turns = scalar.where(tiles.extent > 0, tiles.extent + 1, 0)
    return For(turn, turns, loops.without_dead_code([for_present(tile.before), *body, for_present(tile.after)]))


def _share_of(epilogue: _Nest, step: Expr, steps: int) -> Block:
    """Returns the rows of the epilogue that go with one of so many steps."""
    rows = math.prod(epilogue.shape)
    count = ceil_div(rows, steps)
    offset = variable("share", count) if count > 1 else ZERO
    row = step * count + offset
    position = unflatten(scalar.minimum(row, rows - 1), epilogue.shape)
    at_row = Rewriter({loop.variable: i for loop, i in zip(epilogue.loops, position, strict=True)})
    exists = scalar.all_of(at_row(loop.variable < loop.extent) for loop in epilogue.loops) & (row < rows)
    return loops.over([offset], (If(exists, loops.map_expressions(epilogue.body, at_row)),))
