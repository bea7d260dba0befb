"""The checked mode: each read and write is tested against its buffer's shape, and each read for having been written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright.ir import loops, scalar
from tilewright.ir.definitions import axes_of
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import FALSE, TRUE, Expr, index
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Statement, Store
from tilewright.ir.rewrite import rebuild

_SINK = Buffer("sink", (), BOOL, "stack")


def checked(
    blocks: Sequence[Block], written: Sequence[Buffer], results: Sequence[Buffer]
) -> tuple[list[Block], list[Buffer]]:
    """Returns the blocks with checks, and a shadow of each buffer in `written`, which flags the elements written."""
    tracked = {*written, *(s.buffer for block in blocks for s in loops.statements(block) if isinstance(s, Allocate))}
    checker = _Checker(tracked)
    before = tuple(statement for buffer in written for statement in _mark_unwritten(buffer))
    after = tuple(statement for result in results for statement in _require_written(result))
    return [before, *map(checker.block, blocks), after], list(map(_shadow, written))


def with_ranges_checked(block: Block) -> Block:
    """Adds only the checks of range, for a GPU, whose shared memory has no room for shadows."""
    return _Checker(set()).block(block)


def _shadow(buffer: Buffer) -> Buffer:
    return buffer._replace(name=f"{buffer.name}_written", dtype=BOOL)


def _for_each_element(buffer: Buffer, action: Callable[[Sequence[Expr]], Statement]) -> Block:
    axes = axes_of(buffer.shape, f"{buffer.name}_")
    return loops.over(axes, (action(axes),))


def _mark_unwritten(buffer: Buffer) -> Block:
    return _for_each_element(buffer, lambda at: Store(scalar.load(_shadow(buffer), at), FALSE))


def _require_written(result: Buffer) -> Block:
    return _for_each_element(
        result, lambda at: _trap(~_shadow(result).at(*at), "an element of the result is never written")
    )


def _trap(condition: Expr, message: str) -> Statement:
    return Allocate(_SINK, (Store(_SINK.at(), scalar.guard(condition, scalar.fail(message, BOOL))),))


def _is_in_range(load: Expr) -> Expr:
    """Builds the test without simplifying, since the ranges that the simplifier trusts are what is being checked."""
    return scalar.all_of(
        scalar.binary("lt", index(-1), i) & scalar.binary("lt", i, index(size))
        for i, size in zip(load.args, load.value.shape, strict=True)
    )


class _Checker:
    def __init__(self, tracked: set[Buffer]) -> None:
        self._tracked = tracked
        self._done: dict[Expr, Expr] = {}

    def block(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        statement = loops.map_blocks(statement, self.block)
        match statement:
            case For():
                kind: loops.LoopKind = statement.kind if statement.kind in ("parallel", "thread") else "serial"
                yield replace(statement, extent=self._value(statement.extent), kind=kind)
            case loops.While() | If():
                yield replace(statement, condition=self._value(statement.condition))
            case Allocate(buffer) if buffer in self._tracked:
                yield Allocate(buffer, (Allocate(_shadow(buffer), _mark_unwritten(buffer) + statement.body),))
            case Allocate():
                yield statement
            case Store():
                target = scalar.load(statement.buffer, [self._value(i) for i in statement.target.args])
                write: Block = (Store(target, self._value(statement.value), statement.reducer),)
                if statement.buffer in self._tracked:
                    flag = scalar.load(_shadow(statement.buffer), target.args)
                    write = (*write, Store(flag, TRUE))
                    if statement.reducer:
                        write = (_trap(~flag, "an element is updated before it is written"), *write)
                yield If(_is_in_range(target), write, (_trap(TRUE, "a write is out of range"),))

    def _value(self, e: Expr) -> Expr:
        if e.sources and e not in self._done:
            live, effect = (self._value(e.args[0]), e.args[1]) if e.op == "guard" else (TRUE, e)
            if effect.op == "load":
                self._done[e] = self._read(scalar.load(effect.value, [self._value(i) for i in effect.args]), live)
            else:
                self._done[e] = rebuild(e, [self._value(arg) for arg in e.args]) if e.args else e
        return self._done.get(e, e)

    def _read(self, load: Expr, live: Expr) -> Expr:
        inside = _is_in_range(load)
        faults = {"a read is out of range": live & ~inside}
        if load.value in self._tracked:
            is_written = scalar.guard(live & inside, scalar.load(_shadow(load.value), load.args))
            faults["an element is read before it is written"] = live & inside & ~is_written
        value = scalar.guard(live & inside, load)
        for message, condition in faults.items():
            value = scalar.where(condition, scalar.guard(condition, scalar.fail(message, load.dtype)), value)
        return value
