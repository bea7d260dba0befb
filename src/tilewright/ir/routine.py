"""Writes a routine: sequential loops, for work that is not one value per index.

    r = RoutineBuilder()
    sums = r.result(x.shape, x.dtype)
    running = r.variable(scalar.const(0, x.dtype))
    with r.loop(x.shape[0]) as i:
        running.set(running.value + x[i])
        sums[i] = running.value
    (y,) = r.finish()

An expression reads memory when the statement that holds it runs, not when Python builds it: keep an old value in a
variable. Every element of a result must be written, and no element read before it is.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import Operands, checked_shape, emit
from tilewright.ir.definitions import Gradient, Routine
from tilewright.ir.dtypes import BOOL, INDEX, DType
from tilewright.ir.expr import Expr, Size, Value, index, variable
from tilewright.ir.graph import Tensor
from tilewright.ir.loops import UNBOUNDED, Allocate, Block, Buffer, For, If, Statement, Store, While


class Array:
    """Memory that a routine may read and write."""

    def __init__(self, builder: RoutineBuilder, buffer: Buffer) -> None:
        self._builder = builder
        self.buffer = buffer

    def __getitem__(self, key: Size | Sequence[Size]) -> Expr:
        indices = key if isinstance(key, Sequence) else (key,)
        return self.buffer.at(*(scalar.cast(index(i), INDEX) for i in indices))

    def __setitem__(self, key: Size | Sequence[Size], value: Value) -> None:
        self._builder.store(self[key], value)

    @property
    def value(self) -> Expr:
        """The value of a variable."""
        return self[()]

    def set(self, value: Value) -> None:
        self[()] = value


class RoutineBuilder:
    def __init__(self, inputs: Sequence[Tensor] = ()) -> None:
        """A routine with a gradient lists its `inputs`, so that it knows their order."""
        self._operands = Operands(inputs)
        self._results: list[Buffer] = []
        self._blocks: list[list[Statement | Buffer]] = [[]]  # a buffer lives until the end of its block
        self._numbers = itertools.count()

    def result(self, shape: Sequence[Size], dtype: DType) -> Array:
        self._results.append(Buffer(f"y{len(self._results)}", checked_shape(shape), dtype))
        return Array(self, self._results[-1])

    def scratch(self, shape: Sequence[Size], dtype: DType) -> Array:
        """Working memory, until the end of the enclosing block. It may hold indices."""
        buffer = Buffer(f"t{next(self._numbers)}", checked_shape(shape), dtype, "thread" if shape else "stack")
        self._blocks[-1].append(buffer)
        return Array(self, buffer)

    def variable(self, initial: Value) -> Array:
        initial = scalar.expression(initial)
        cell = self.scratch((), initial.dtype)
        cell.set(initial)
        return cell

    def let(self, value: Expr) -> Expr:
        """The value that an expression has now."""
        return self.variable(value).value

    def store(self, target: Expr, value: Value) -> None:
        value = scalar.expression(value, target.dtype)
        if INDEX in (value.dtype, target.dtype):
            value = scalar.cast(value, target.dtype)
        if value.dtype is not target.dtype:
            raise TypeError(f"cannot store {value.dtype} in an array of {target.dtype}")
        self._blocks[-1].append(Store(self._operands.close(target), self._operands.close(value)))

    def swap(self, first: Expr, second: Expr) -> None:
        """Exchanges two elements of memory."""
        displaced = self.let(first)
        self.store(first, second)
        self.store(second, displaced)

    def fail(self, message: str) -> None:
        """Makes the run an error. The routine itself goes on, so it must still stay in range."""
        self.variable(scalar.fail(message, BOOL))

    @contextlib.contextmanager
    def loop(self, extent: Size, parallel: bool = False) -> Iterator[Expr]:
        """Counts up to `extent`, which is evaluated once. Only a loop that holds the whole routine can be parallel."""
        extent = self._operands.close(scalar.cast(index(extent), INDEX))
        fixed = not extent.sources and all(v.op == "symbol" for v in extent.variables)
        i = variable(f"n{next(self._numbers)}", extent if fixed else UNBOUNDED)
        self._blocks.append([])
        yield i
        body = self._end_block()
        self._blocks[-1].append(For(i, extent, body, "parallel" if parallel else "serial"))

    @contextlib.contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._end_block()
        self._blocks[-1].append(While(self._operands.close(condition), body))

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._end_block()
        self._blocks[-1].append(If(self._operands.close(condition), body))

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just ended."""
        first = self._blocks[-1].pop()
        assert isinstance(first, If)
        self._blocks.append([])
        yield
        body = self._end_block()
        self._blocks[-1].append(If(first.condition, first.body, body))

    def finish(self, gradient: Gradient | None = None, *, suits_gpu: bool = False) -> tuple[Tensor, ...]:
        routine = Routine(self._operands.buffers, tuple(self._results), self._end_block(), gradient, suits_gpu)
        return emit(routine, self._operands.tensors).outputs

    def _end_block(self) -> Block:
        block: Block = ()
        for item in reversed(self._blocks.pop()):
            block = (Allocate(item, block),) if isinstance(item, Buffer) else (item, *block)
        return block
