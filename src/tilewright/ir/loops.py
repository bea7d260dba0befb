"""Statements: the form of routines, and of every kernel once its schedule is applied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from tilewright.ir import scalar
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Shape, Size, index
from tilewright.ir.reducer import Reducer

UNBOUNDED = 2**62  # the extent of a variable whose loop has no bound in sizes alone
# On a GPU a task is a block, and a "thread" loop is shared among its threads. On a CPU that is a plain loop.
LoopKind = Literal["serial", "parallel", "unrolled", "vector", "thread"]
# "global" memory is the caller's; "constant" is too, but holds weights, with room to read a vector past their end.
# "thread" and "stack" memory belong to one task, the latter small enough to become registers.
# On a GPU "shared" memory belongs to a block, and each of its threads has its own "stack".
Scope = Literal["global", "constant", "thread", "stack", "shared"]


class Buffer(NamedTuple):
    """A row-major array, known by its name within one definition or kernel."""

    name: str
    shape: Shape
    dtype: DType
    scope: Scope = "global"
    has_spare_lanes: bool = False  # whether its rows are padded to whole vectors, which are written whole

    def __repr__(self) -> str:
        return self.name

    def at(self, *indices: Size) -> Expr:
        return scalar.load(self, [index(i) for i in indices])

    @property
    def size(self) -> Size:
        return scalar.product(self.shape)


@dataclass(frozen=True)
class For:
    """Runs `variable` from 0 up to `extent`, which is at most the variable's own. A vector loop holds only stores."""

    variable: Expr
    extent: Expr
    body: Block
    kind: LoopKind = "serial"

    @property
    def max_steps(self) -> int:
        """The most steps that the loop can take. It must be bounded, as unrolled and vector loops are."""
        return int(min(self.extent.hi, self.variable.hi + 1))


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Block


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer
    body: Block


@dataclass(frozen=True)
class Store:
    """Writes `value` to the element that the load `target` reads, or merges it in with `reducer`."""

    target: Expr
    value: Expr
    reducer: Reducer | None = None

    @property
    def buffer(self) -> Buffer:
        buffer: Buffer = self.target.value
        return buffer


@dataclass(frozen=True)
class Prefetch:
    """A hint that the element at `offset` will be needed. It may lie outside the buffer."""

    buffer: Buffer
    offset: Expr


@dataclass(frozen=True)
class Instruction:
    """What only some targets do. `codegen/gpu/instructions.py` and `codegen/loops/matrix_tiles.py` define each."""

    name: str
    args: tuple[Expr, ...] = ()


Leaf: TypeAlias = Store | Prefetch | Instruction
Statement: TypeAlias = For | While | If | Allocate | Leaf
Block: TypeAlias = tuple[Statement, ...]


def over(axes: Sequence[Expr], body: Block) -> Block:
    """Puts `body` inside a serial loop for each axis. An axis of size one is the constant zero, and needs no loop."""
    for axis in reversed(axes):
        if not axis.is_const:
            body = (For(axis, index(axis.extent), body),)
    return body


def with_allocations(buffers: Sequence[Buffer], block: Block) -> Block:
    """Allocates buffers around a block, with the first outermost."""
    for buffer in reversed(buffers):
        block = (Allocate(buffer, block),)
    return block


def children(statement: Statement) -> Block:
    """Returns the statements directly inside one, from both sides of an `If`."""
    if isinstance(statement, If):
        return statement.body + statement.otherwise
    return () if isinstance(statement, Leaf) else statement.body


def statements(block: Block) -> Iterator[Statement]:
    """Yields every statement of a block, at any depth, outer ones first."""
    stack = list(reversed(block))
    while stack:
        yield (statement := stack.pop())
        if not isinstance(statement, Leaf):
            stack += reversed(children(statement))


def expressions(block: Block) -> Iterator[Size]:
    """Yields every expression that a block evaluates, and the sizes of what it allocates."""
    for statement in statements(block):
        match statement:
            case For():
                yield statement.extent
            case While() | If():
                yield statement.condition
            case Allocate():
                yield from statement.buffer.shape
            case Store():
                yield statement.target
                yield statement.value
            case Prefetch():
                yield statement.offset
            case Instruction():
                yield from statement.args


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """Applies `change` to the blocks directly inside a statement."""
    if isinstance(statement, If):
        return If(statement.condition, change(statement.body), change(statement.otherwise))
    if isinstance(statement, For):
        return For(statement.variable, statement.extent, change(statement.body), statement.kind)
    return statement if isinstance(statement, Leaf) else replace(statement, body=change(statement.body))


def map_expressions(block: Sequence[Statement], change: Callable[[Expr], Expr]) -> Block:
    """Applies `change` to each expression of a block, and drops the branches and loops that then cannot run."""
    result: list[Statement] = []
    for statement in block:
        match statement:
            case For():
                extent = change(statement.extent)
                if extent.hi > 0:
                    result.append(
                        For(statement.variable, extent, map_expressions(statement.body, change), statement.kind)
                    )
            case While():
                result.append(While(change(statement.condition), map_expressions(statement.body, change)))
            case If():
                condition = change(statement.condition)
                if condition.is_const:
                    result += map_expressions(statement.body if condition.value else statement.otherwise, change)
                else:
                    then = map_expressions(statement.body, change)
                    result.append(If(condition, then, map_expressions(statement.otherwise, change)))
            case Allocate():
                result.append(Allocate(statement.buffer, map_expressions(statement.body, change)))
            case Store():
                result.append(Store(change(statement.target), change(statement.value), statement.reducer))
            case Prefetch():
                result.append(Prefetch(statement.buffer, change(statement.offset)))
            case Instruction():
                result.append(Instruction(statement.name, tuple(map(change, statement.args))))
    return tuple(result)


def without_dead_code(block: Sequence[Statement]) -> Block:
    """Drops the loops that have no steps, and replaces each `If` on a constant by the side that it takes."""
    return map_expressions(block, lambda e: e)
