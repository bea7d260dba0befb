"""What operators are written with: `compute`, reductions, `scan`, `scatter`, constants, and dynamic sizes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.errors import ModelError, UnsupportedError, literally
from tilewright.ir import polynomial, scalar
from tilewright.ir.definitions import Bind, Compute, HostCall, Let, Scan, Scatter, axes_of, operand
from tilewright.ir.dtypes import BY_NAME, FLOAT64, INDEX, INT64, DType, dtype_of
from tilewright.ir.expr import (
    FAILURE,
    FALSE,
    TRUE,
    TYPICAL_SIZE,
    Expr,
    Shape,
    Size,
    Value,
    as_size,
    index,
    intern,
    symbol,
    variable,
    walk,
)
from tilewright.ir.graph import Check, Constant, Definition, Input, Node, Origin, Tensor, Type, is_effect, next_serial
from tilewright.ir.indexing import flatten, typical
from tilewright.ir.loops import Buffer
from tilewright.ir.ordered import Recurrence
from tilewright.ir.reducer import SUM, CustomReducer, Reducer
from tilewright.ir.rewrite import Rewriter

MAX_RANK = 32
MAX_ELEMENTS = 2**56  # so that counts of bytes never overflow
MAX_CONTENTS = 64  # the contents of larger tensors are not tracked
MAX_CONTENTS_DEPTH = 24
MAX_SYMBOLS = 8  # in a size that is worth keeping as a formula


@dataclass
class Scope:
    """The graph under construction."""

    effects: list[Node] = field(default_factory=list)
    origins: tuple[Origin, ...] = ()
    serial: int = field(default_factory=next_serial)  # older nodes belong to an enclosing graph
    symbol_numbers: Iterator[int] = field(default_factory=itertools.count)
    known: dict[Any, Any] = field(default_factory=dict)  # checks made and sizes bound so far


_scope: ContextVar[Scope] = ContextVar("scope")
_axis_numbers = itertools.count()


@contextlib.contextmanager
def scope() -> Iterator[Scope]:
    """Collects the checks and bindings that operators make, for `Graph`."""
    outer = _scope.get(None)
    inner = (
        Scope(origins=outer.origins, symbol_numbers=outer.symbol_numbers, known=dict(outer.known)) if outer else Scope()
    )
    token = _scope.set(inner)
    try:
        yield inner
    finally:
        _scope.reset(token)


def has_scope() -> bool:
    return _scope.get(None) is not None


def current_scope() -> Scope:
    return _scope.get()


@contextlib.contextmanager
def originating(*origins: Origin) -> Iterator[None]:
    """Marks the nodes built inside as coming from these."""
    current = _scope.get()
    outer, current.origins = current.origins, origins
    try:
        yield
    finally:
        current.origins = outer


def rounding_as_written() -> contextlib.AbstractContextManager[None]:
    """Marks the nodes built inside as asking for each rounding to 16 bits, so that no pass may leave one out."""
    return originating(*(origin._replace(may_stay_wide=False) for origin in _scope.get().origins))


def rounding_data(is_allowed: bool) -> contextlib.AbstractContextManager[None]:
    """Says of the products built inside whether their data may be rounded to bytes, if their weights have four bits."""
    return originating(*(origin._replace(may_round_data=is_allowed) for origin in _scope.get().origins))


def emit(definition: Definition, inputs: Sequence[Tensor]) -> Node:
    current = _scope.get(None)
    origins = current.origins if current else ()
    stage = definition.stage if isinstance(definition, Scan) else definition
    if isinstance(stage, Compute) and FAILURE in stage.body.sources:
        origins = tuple(origin._replace(may_fail=True) for origin in origins)
    node = Node(definition, inputs, origins)
    if is_effect(node):
        _scope.get().effects.append(node)
    return node


def placeholder(name: str, shape: Sequence[Size], dtype: DType) -> Tensor:
    return Node(Input(name, Type(checked_shape(shape), dtype)), ()).output


def constant(values: Any, dtype: DType | None = None) -> Tensor:
    array = np.asarray(values, None if dtype is None else dtype.numpy)
    if dtype is None and array.dtype.name not in BY_NAME:
        raise UnsupportedError(f"elements of type {array.dtype} are not supported")
    tensor = Node(Constant(array, dtype or dtype_of(array)), ()).output
    if array.size <= (8 if tensor.dtype.is_float else MAX_CONTENTS):
        tensor.contents = tuple([scalar.const(x, tensor.dtype) for x in array.flat])
    return tensor


def literal(values: Sequence[Value], shape: Sequence[int] | None = None, dtype: DType = INT64) -> Tensor:
    """A small tensor, by default a vector, of expressions that depend on sizes alone."""
    shape = (len(values),) if shape is None else tuple(shape)
    contents = tuple([scalar.cast(scalar.expression(value, dtype), dtype) for value in values])
    if all(e.is_const for e in contents):
        tensor = constant(np.array([e.value for e in contents], dtype.numpy).reshape(shape), dtype)
    else:
        tensor = emit(Compute((), shape, scalar.choose(flatten(axes_of(shape), shape), contents)), ()).output
    tensor.contents = contents
    return tensor


def reduce_axis(extent: Size) -> Expr:
    return variable(f"k{next(_axis_numbers)}", extent)


def reduce(reducer: Reducer, value: Expr, axes: Sequence[Expr]) -> Expr:
    """Combines `value` over some `reduce_axis`."""
    wide = scalar.cast(value, accumulator_type(reducer, value.dtype))
    reducer.combine(wide, wide)  # refuses a type that cannot be combined
    return scalar.cast(intern("reduce", wide.dtype, (wide,), (reducer, tuple(axes))), value.dtype)


def accumulator_type(reducer: Reducer, dtype: DType) -> DType:
    """A built-in reducer takes a low-precision type in its working type."""
    if isinstance(reducer, CustomReducer):
        return dtype
    return INT64 if dtype is INDEX else dtype.working


def total(value: Expr, axes: Sequence[Expr]) -> Expr:
    return reduce(SUM, value, axes)


def compute(shape: Sequence[Size], element: Callable[..., Value]) -> Tensor:
    """The tensor whose element at each index is `element(*indices)`. An index, as a value, becomes an int64."""
    shape = checked_shape(shape)
    axes = axes_of(shape)
    return _compute(shape, axes, scalar.expression(element(*axes)))


def opened(node: Node, at: Sequence[Expr]) -> Expr:
    """The body of a compute at some indices, reading the node's inputs."""
    definition = node.definition
    assert isinstance(definition, Compute)
    tensors = dict(zip(definition.operands, node.inputs, strict=True))
    axes = {axis: i for axis, i in zip(definition.axes, at, strict=True) if not axis.is_const}
    return Rewriter(axes, lambda source, indices: tensors[source][indices])(definition.body)


def detached(x: Tensor) -> Tensor:
    """The result of a compute, marked as one that gradients do not go through."""
    made = x.node.definition
    return emit(replace(made, is_detached=True), x.node.inputs).output if isinstance(made, Compute) else x


def scatter(
    base: Tensor,
    domain: Sequence[Size],
    update: Callable[..., tuple[Sequence[Size], Expr, Value]],
    reducer: Reducer | None = None,
) -> Tensor:
    """`base` with updates. For each point of `domain` in turn, `update` gives indices, a value, and if it applies.

    Indices must be in range wherever the update applies.
    """
    domain = checked_shape(domain)
    where, value, condition = update(*axes_of(domain))
    if value.dtype is not base.dtype:
        raise TypeError(f"the updates are {value.dtype}, but the data is {base.dtype}")
    operands = Operands([base])
    indices = tuple(operands.close(scalar.cast(index(i), INDEX)) for i in where)
    value, condition = operands.close(value), operands.close(scalar.expression(condition))
    return emit(Scatter(operands.buffers, domain, indices, value, condition, reducer), operands.tensors).output


def scan(
    shape: Sequence[Size],
    axis: int,
    initial: Expr,
    step: Callable[..., Expr],
    dtype: DType | None = None,
    *,
    reverse: bool = False,
) -> Tensor:
    """The state after each step along an axis, as `dtype`. `step(state, *indices)` gives the next state.

    Each position along the other axes has a state of its own, which starts as the constant `initial`.
    """
    shape = checked_shape(shape)
    axes, state = axes_of(shape), scalar.parameter(0, initial.dtype)
    operands = Operands()
    following = operands.close(hoist_reductions(step(state, *axes), axes))
    recurrence = Recurrence(initial, following, scalar.cast(state, dtype or state.dtype), axis, reverse)
    stage = Compute(operands.buffers, shape, recurrence.body)
    return emit(Scan(stage), operands.tensors).output


def require(condition: Expr | bool, message: str, *sizes: Size) -> None:
    """Insists on a condition on sizes: now if it is known, else on each run. Each `{}` in the message shows a size."""
    condition = scalar.expression(condition)
    if condition is FALSE:
        raise ModelError(message.format(*sizes))
    if condition is not TRUE and condition not in (known := _scope.get().known):
        known[condition] = True
        emit(Check(condition, message, sizes), ())


def fresh_symbol(typical_value: int = TYPICAL_SIZE) -> Expr:
    return symbol(f"?{next(_scope.get().symbol_numbers)}", typical_value)


def bind_size(value: Expr) -> Size:
    """A size from an integer expression that may read tensors. A negative value is an error."""
    if not value.sources:
        size = scalar.cast(value, INDEX)
        require(size >= 0, "a size is negative: {}", size)
        return as_size(size)
    known = _scope.get().known
    if value not in known:
        known[value] = fresh_symbol(typical(value))
        emit(Bind(known[value]), [compute((), lambda: scalar.cast(value, INT64))])
    bound: Expr = known[value]
    return bound


def abbreviated(size: Size) -> Size:
    """A size, which must not be negative, under a symbol of its own if it depends on many others.

    Every later proof and kernel pays for each term of a size, so a sum over all of a model's inputs must not spread.
    """
    if not isinstance(size, Expr) or len(size.variables) <= MAX_SYMBOLS:
        return size
    least, known = int(max(size.lo, 0)), _scope.get().known  # a symbol is known only to be at least zero
    if size not in known:
        known[size] = fresh_symbol(typical(size - least))
        emit(Let(known[size], size - least), ())
    name: Expr = known[size]
    return name + least


def host_call(
    function: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[Tensor],
    results: Sequence[tuple[Sequence[Size | None], DType]],
) -> tuple[Tensor, ...]:
    """Calls `function` on each run, with strings as object arrays. None stands for a size that the function decides.

    It must be one of the runtime's `TEXT_FUNCTIONS`, or a partial of one with plain keywords.
    """
    types = [Type(tuple(fresh_symbol() if size is None else size for size in shape), dtype) for shape, dtype in results]
    fresh = [
        index(new)
        for kind, (shape, _) in zip(types, results, strict=True)
        for new, size in zip(kind.shape, shape, strict=True)
        if size is None
    ]
    return emit(HostCall(function, tuple(types), tuple(fresh)), inputs).outputs


def checked_shape(shape: Sequence[Size]) -> Shape:
    sizes = tuple([as_size(size) for size in shape])
    if len(sizes) > MAX_RANK:
        raise UnsupportedError(f"a tensor has rank {len(sizes)}, and the limit is {MAX_RANK}")
    for size in sizes:
        if isinstance(size, Expr) and (size.sources or any(v.op == "var" for v in size.variables)):
            raise TypeError(f"the size {size} depends on data: pass it through bind_size")
        if isinstance(size, Expr) or size < 0:
            require(scalar.le(0, size), "a size is negative: {}", size)
    if math.prod(size for size in sizes if isinstance(size, int) and size) > MAX_ELEMENTS:
        raise ModelError(f"a tensor of shape {list(sizes)} is too large to address")
    current = _scope.get(None)
    if current and sizes not in current.known and not all(isinstance(size, int) for size in sizes):
        current.known[sizes] = True
        count = math.prod(
            (scalar.maximum(_magnitude(index(size)), 1.0) for size in sizes), start=scalar.const(1, FLOAT64)
        )
        require(count <= float(MAX_ELEMENTS), "a tensor is too large to address")
    return sizes


def _magnitude(size: Expr) -> Expr:
    """A size worked out in floating point, where it cannot wrap around."""
    total = scalar.const(0, FLOAT64)
    for monomial, coefficient in polynomial.terms(size).items():
        factors = [scalar.cast(factor, FLOAT64) for factor in polynomial.factors(monomial)]
        total += math.prod(factors, start=scalar.const(coefficient, FLOAT64))
    return total


class Operands:
    """Closes expressions: replaces the tensors that they read by operands, numbered in order of first use."""

    def __init__(self, first: Sequence[Tensor] = (), replace: dict[Expr, Expr] | None = None) -> None:
        self._buffers = {tensor: operand(n, tensor) for n, tensor in enumerate(first)}
        self.close = Rewriter(replace, self._read)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._buffers)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(self._buffers.values())

    def _read(self, source: Tensor | Buffer, indices: list[Expr]) -> Expr:
        if isinstance(source, Tensor):
            if source not in self._buffers:
                self._buffers[source] = operand(len(self._buffers), source)
            source = self._buffers[source]
        return scalar.load(source, indices)


def _compute(shape: Shape, axes: Sequence[Expr], body: Expr) -> Tensor:
    reducer: Reducer | None = None
    over: tuple[Expr, ...] = ()
    if body.op == "reduce":
        (reducer, over), body = body.value, body.args[0]
    body = hoist_reductions(body, [*axes, *over])
    if body.dtype is INDEX:
        body = scalar.cast(body, INT64)
    rename = dict(zip(axes, axes_of(shape), strict=True)) | {axis: index(0) for axis in over if axis.extent == 1}
    over = tuple(axis for axis in over if axis.extent != 1)
    reduce_shape = tuple(axis.extent for axis in over)
    rename.update(zip(over, axes_of(reduce_shape, "r"), strict=True))
    rename = {old: new for old, new in rename.items() if old is not new}
    operands = Operands(replace=rename)
    closed = operands.close(body)
    definition = Compute(operands.buffers, shape, closed, reduce_shape, reducer if over else None)
    contents = _contents(definition, operands.tensors)
    if contents is not None:
        return literal(contents, [int(index(size).value) for size in shape], closed.dtype)
    return emit(definition, operands.tensors).output


def hoist_reductions(body: Expr, axes: Sequence[Expr]) -> Expr:
    """Gives each reduction inside `body` a node of its own. It is evaluated everywhere, whatever surrounds it."""
    while reductions := [e for e in walk(body) if e.op == "reduce"]:
        outermost = reductions[-1]
        used = [axis for axis in axes if axis in outermost.variables]
        hoisted = _compute(tuple(axis.extent for axis in used), used, outermost)
        body = Rewriter({outermost: hoisted[used]})(body)
    return body


def _contents(definition: Compute, inputs: Sequence[Tensor]) -> list[Expr] | None:
    """The elements of a small result, if they follow from the contents of its inputs."""
    domain = [size for size in definition.shape + definition.reduce_shape if isinstance(size, int)]
    if (
        len(domain) < len(definition.shape + definition.reduce_shape)
        or max([math.prod(domain), *domain]) > MAX_CONTENTS
    ):
        return None
    if any(tensor.contents is None for tensor in inputs):
        return None
    tensors = dict(zip(definition.operands, inputs, strict=True))

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        contents = tensors[source].contents
        return scalar.choose(flatten(indices, source.shape), contents) if contents else scalar.const(0, source.dtype)

    def element(point: tuple[int, ...]) -> Expr:
        at = zip(definition.axes + definition.reduce_axes, point, strict=True)
        return Rewriter({axis: index(i) for axis, i in at if not axis.is_const}, read)(definition.body)

    found = []
    for outer in np.ndindex(*domain[: len(definition.shape)]):
        if definition.reducer is None:
            value = element(outer)
        else:
            value = definition.reducer.identity(definition.dtype)
            for inner in np.ndindex(*domain[len(definition.shape) :]):
                value = definition.reducer.combine(value, element(outer + inner))
        value = _without_failures(value)
        if value.depth > MAX_CONTENTS_DEPTH or value.sources:
            return None
        found.append(value)
    return found


def _without_failures(e: Expr) -> Expr:
    """Turns a failure that depends on sizes alone into a check, so that the value can serve as a size."""
    while e.op == "select" and not e.args[0].sources and "fail" in (e.args[1].op, e.args[2].op):
        condition, then, otherwise = e.args
        if then.op == "fail":
            condition, then, otherwise = ~condition, otherwise, then
        require(condition, literally(otherwise.value))
        e = then
    return e
