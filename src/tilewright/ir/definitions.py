"""The few kinds of work that a node can do. Every operator is built from these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tilewright.ir import loops, scalar
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.expr import FAILURE, ZERO, Expr, Shape, Size, loads, variable
from tilewright.ir.graph import Definition, Graph, Tensor, Type
from tilewright.ir.indexing import flatten, offset_of
from tilewright.ir.loops import Block, Buffer
from tilewright.ir.reducer import Reducer


def axes_of(shape: Sequence[Size], prefix: str = "i") -> tuple[Expr, ...]:
    """The variables of a definition over `shape`: "i0", "i1" and so on, with plain zero for a size of one."""
    return tuple([ZERO if size == 1 else variable(f"{prefix}{n}", size) for n, size in enumerate(shape)])


def operand(position: int, tensor: Tensor) -> Buffer:
    return Buffer(f"a{position}", tensor.shape, tensor.dtype, "global" if tensor.array is None else "constant")


@dataclass(frozen=True)
class Compute(Definition):
    """A value for each index of `shape`: `body`, combined over `reduce_shape` if there is a reducer."""

    operands: tuple[Buffer, ...]
    shape: Shape
    body: Expr
    reduce_shape: Shape = ()
    reducer: Reducer | None = None
    is_detached: bool = False  # no gradient goes through it: the model says so, or it would cancel

    @property
    def dtype(self) -> DType:
        return self.body.dtype

    @functools.cached_property
    def types(self) -> tuple[Type, ...]:
        return (Type(self.shape, self.dtype),)

    @property
    def uses(self) -> Iterable[Size]:
        return (self.body, *self.reduce_shape)

    @functools.cached_property
    def axes(self) -> tuple[Expr, ...]:
        return axes_of(self.shape)

    @functools.cached_property
    def reduce_axes(self) -> tuple[Expr, ...]:
        return axes_of(self.reduce_shape, "r")

    @functools.cached_property
    def loads(self) -> list[Expr]:
        return loads(self.body)

    @property
    def is_padding(self) -> bool:
        """Whether it only surrounds its one operand with a constant."""
        body = self.body
        is_choice = body.op == "select" and sorted(arg.op for arg in body.args[1:]) == ["const", "load"]
        if self.reducer or not is_choice:
            return False
        return not body.args[0].sources and len(self.loads) == 1 and FAILURE not in body.sources

    @property
    def is_reshape(self) -> bool:
        """Whether it only holds all the elements of an operand, in the same order."""
        body = self.body
        if self.reducer or body.op != "load" or body.value.size != scalar.product(self.shape):
            return False
        return offset_of(body) is flatten(self.axes, self.shape)


@dataclass(frozen=True)
class Scatter(Definition):
    """A copy of the first operand in which, for each point of `domain` in order where `condition` holds, the element
    at `indices` is replaced by `value`, or combined with it."""

    operands: tuple[Buffer, ...]
    domain: Shape
    indices: tuple[Expr, ...]
    value: Expr
    condition: Expr
    reducer: Reducer | None

    @property
    def types(self) -> tuple[Type, ...]:
        return (Type(self.operands[0].shape, self.operands[0].dtype),)

    @property
    def uses(self) -> Iterable[Size]:
        return (*self.domain, *self.indices, self.value, self.condition)


@dataclass(frozen=True)
class Scan(Definition):
    """A recurrence along one axis. Its stage, whose body is a "scan", is wrapped so that no pass rearranges it."""

    stage: Compute

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return self.stage.operands

    @property
    def types(self) -> tuple[Type, ...]:
        return self.stage.types

    @property
    def uses(self) -> Iterable[Size]:
        return self.stage.uses


@dataclass(frozen=True)
class Sort(Definition):
    """For each row of a matrix of integer keys, the positions of the `count` lowest, by key and then by position."""

    keys: Type
    count: Size

    @property
    def types(self) -> tuple[Type, ...]:
        return (Type((self.keys.shape[0], self.count), INT64),)


@dataclass(frozen=True, eq=False)
class Deferred(Definition):
    """Weights that an elementwise compute makes of stored arrays. No pass needs their values.

    So they are worked out only into their place in the compiled model, and are never held beside all the arrays.
    """

    compute: Compute
    arrays: tuple[np.ndarray, ...]

    @property
    def types(self) -> tuple[Type, ...]:
        return self.compute.types


@dataclass(frozen=True)
class Append(Definition):
    """The first `kept` rows of one input along `axis`, followed by all the rows of another.

    Every earlier axis has size one, so the kept rows are the start of the first input's memory.
    """

    type: Type
    axis: int
    kept: Size

    @property
    def types(self) -> tuple[Type, ...]:
        return (self.type,)

    @property
    def uses(self) -> Iterable[Size]:
        return (self.kept,)

    @property
    def kept_shape(self) -> Shape:
        return (self.kept, *self.type.shape[self.axis + 1 :])


class Backward(NamedTuple):
    """What the gradient of a routine with one result is made from."""

    inputs: Sequence[Tensor]
    result: Tensor
    seed: Tensor  # the result's gradient
    like: Callable[[Callable[..., Tensor]], Sequence[Tensor]]  # the gradients of an equal function of the inputs


Gradient = Callable[[Backward], Sequence[Tensor]]  # of each input


@dataclass(frozen=True)
class Routine(Definition):
    """Sequential loops that fill `results`, as merging or non-maximum suppression needs."""

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    body: Block
    gradient: Gradient | None = field(default=None, compare=False)
    suits_gpu: bool = False  # whether it is one parallel loop of many short steps, whose scratch memory is small

    @property
    def types(self) -> tuple[Type, ...]:
        return tuple(Type(result.shape, result.dtype) for result in self.results)

    @property
    def uses(self) -> Iterable[Size]:
        return loops.expressions(self.body)


@dataclass(frozen=True)
class Bind(Definition):
    """Gives a symbol the value of an int64 scalar, which must not be negative."""

    symbol: Expr

    @property
    def binds(self) -> Sequence[Expr]:
        return (self.symbol,)


@dataclass(frozen=True)
class Let(Definition):
    """Gives a symbol the value of a formula of other symbols."""

    symbol: Expr
    value: Expr

    @property
    def uses(self) -> Iterable[Size]:
        return (self.value,)

    @property
    def binds(self) -> Sequence[Expr]:
        return (self.symbol,)


class _FindsSizes(Definition):
    """Its results may have sizes that are known only once it has run."""

    results: tuple[Type, ...]
    fresh: tuple[Expr, ...]

    @property
    def types(self) -> tuple[Type, ...]:
        return self.results

    @property
    def binds(self) -> Sequence[Expr]:
        return self.fresh


@dataclass(frozen=True, eq=False)
class HostCall(_FindsSizes):
    """Calls Python, for work on text and encoded images only. Each of `fresh` stands alone as a size of some result."""

    function: Callable[..., Sequence[np.ndarray]]
    results: tuple[Type, ...]
    fresh: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Branch(_FindsSizes):
    """Runs one of two graphs. The inputs are a bool scalar, then those of `then`, then those of `otherwise`.

    Each of `fresh` stands alone as a size of some result, where the two graphs disagree.
    """

    then: Graph
    otherwise: Graph
    results: tuple[Type, ...]
    fresh: tuple[Expr, ...]

    @functools.cached_property
    def uses(self) -> Iterable[Size]:
        return (*self.then.symbols, *self.otherwise.symbols)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_regions(self, regions: Sequence[Graph]) -> Definition:
        return replace(self, then=regions[0], otherwise=regions[1])


@dataclass(frozen=True, eq=False)
class Loop(_FindsSizes):
    """Runs `body` while its condition holds, up to a limit.

    inputs:        limit (int64), condition (bool), the carried values, the values that the body captures
    body inputs:   iteration (int64), the carried values, the captured values
    body outputs:  condition, the carried values, the values to stack
    outputs:       the carried values, the stacks

    Each of `fresh` stands alone as a size of some output: a carried size that changes, the number of iterations, or
    a size of a stacked value that is known only inside the body (zero if the body never runs).
    """

    body: Graph
    carried: int
    results: tuple[Type, ...]
    fresh: tuple[Expr, ...]

    @functools.cached_property
    def uses(self) -> Iterable[Size]:
        return self.body.symbols

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Graph]) -> Definition:
        return replace(self, body=regions[0])
