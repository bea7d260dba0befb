"""Builds control flow from Python functions, which may use any tensor of the enclosing graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tilewright.errors import UnsupportedError
from tilewright.ir import scalar
from tilewright.ir.appends import with_appends
from tilewright.ir.builder import (
    Scope,
    bind_size,
    compute,
    current_scope,
    emit,
    fresh_symbol,
    placeholder,
    require,
    scope,
)
from tilewright.ir.cost import arithmetic
from tilewright.ir.definitions import Branch, Compute, Loop
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import TRUE, Expr, Size, as_size, index, symbols_in
from tilewright.ir.graph import Constant, Graph, Input, Node, Tensor, Type, copy, is_effect, reachable

MAX_COPIED_COST = 4  # instructions for each element, of a compute that depends on sizes

LoopBody = Callable[[Tensor, list[Tensor]], tuple[Expr, Sequence[Tensor], Sequence[Tensor]]]
_T = TypeVar("_T")
_U = TypeVar("_U")

_lessons: ContextVar[dict[Hashable, Any]] = ContextVar("lessons")


def require_of_data(condition: Expr, message: str, *sizes: Size) -> None:
    """Like `require`, for a condition that may read tensors."""
    require(scalar.eq(bind_size(scalar.cast(condition, INDEX)), 1) if condition.sources else condition, message, *sizes)


@dataclass(frozen=True)
class Arm(Generic[_T]):
    """One side of a branch, built apart, so that the two can be compared before either joins the graph."""

    scope: Scope
    value: _T

    @staticmethod
    def of(build: Callable[[], _U]) -> Arm[_U]:
        with scope() as inner:
            return Arm(inner, build())

    def extended(self, build: Callable[[_T], _U]) -> Arm[_U]:
        rest = Arm.of(lambda: build(self.value))
        return Arm(replace(self.scope, effects=self.scope.effects + rest.scope.effects), rest.value)

    def inline(self) -> _T:
        """Makes the arm run unconditionally."""
        current_scope().effects.extend(self.scope.effects)
        current_scope().known.update(self.scope.known)
        return self.value


def branch(
    condition: Expr, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
) -> Sequence[Tensor]:
    """The results of one function or the other. They must agree in type and rank, but not in size."""
    if condition.is_const:
        return then() if condition.value else otherwise()
    return join_arms(condition, Arm.of(then), Arm.of(otherwise))


def join_arms(condition: Expr, then: Arm[Sequence[Tensor]], otherwise: Arm[Sequence[Tensor]]) -> Sequence[Tensor]:
    """`branch`, for arms that are already built."""
    flag = compute((), lambda: condition)
    regions, captured = [], []
    for arm in (then, otherwise):
        region, outer = _region(arm.scope, (), arm.value)
        regions.append(region)
        captured += outer
    first, second = (region.outputs for region in regions)
    if [(t.rank, t.dtype) for t in first] != [(t.rank, t.dtype) for t in second]:
        raise UnsupportedError(
            f"the branches must agree in type and rank, but give {[t.type for t in first]} "
            f"and {[t.type for t in second]}"
        )
    fresh: dict[tuple[Size, Size], Expr] = {}

    def either(a: Size, b: Size) -> Size:
        if a != b and (a, b) not in fresh:
            fresh[a, b] = fresh_symbol()
        return a if a == b else fresh[a, b]

    results = tuple(Type(tuple(map(either, a.shape, b.shape)), a.dtype) for a, b in zip(first, second, strict=True))
    return emit(Branch(regions[0], regions[1], results, tuple(fresh.values())), [flag, *captured]).outputs


@contextlib.contextmanager
def lessons(subject: Hashable) -> Iterator[dict[Hashable, Any]]:
    """Notes on a loop that last while an enclosing loop builds it again.

    A body is built until what it carries settles. Starting afresh each time would be exponential in the nesting.
    """
    here = _lessons.get({}).setdefault(("at", current_scope().origins), {})
    token = _lessons.set(here)
    try:
        yield here.setdefault(("about", subject), {})
    finally:
        _lessons.reset(token)


def loop(limit: Size, condition: Expr, initial: Sequence[Tensor], body: LoopBody) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `body` at most `limit` times, while the condition holds; returns the carried values and the stacked ones.

    `body(iteration, carried)` gives the next condition, the next carried values, and values to stack along a new
    first axis. It is called again, with a symbol in its place, whenever it changes a size of a carried value.
    """
    limit = index(limit)
    head = [compute((), lambda: scalar.cast(limit, INT64)), compute((), lambda: condition)]
    with lessons(tuple((t.rank, t.dtype) for t in initial)) as notes:
        changing: set[tuple[int, int]] = notes.setdefault("changing", set())
        while True:
            dynamic_sizes = {place: fresh_symbol() for place in sorted(changing)}
            with scope() as inner:
                iteration = placeholder("iteration", (), INT64)
                carried = [
                    placeholder("carried", [dynamic_sizes.get((n, a), size) for a, size in enumerate(t.shape)], t.dtype)
                    for n, t in enumerate(initial)
                ]
                proceed, updated, stacked = body(iteration, list(carried))
                outputs = [compute((), lambda: proceed), *updated, *stacked]  # noqa: B023
            changing |= _changed_sizes(carried, updated)
            if len(changing) == len(dynamic_sizes):
                break
    fresh = list(dynamic_sizes.values())
    region, captured = _region(inner, [iteration, *carried], outputs)
    if changing:
        region = with_appends(region, carried, region.outputs[1 : 1 + len(carried)])
    inside = {*fresh, *(symbol for node in inner.effects for symbol in node.definition.binds)}

    def outside(size: Size | None) -> Size:
        if size is not None and inside.isdisjoint(symbols_in([size])):
            return size
        fresh.append(fresh_symbol())
        return fresh[-1]

    results = [tensor.type for tensor in carried]
    if stacked:
        counted = condition is TRUE and proceed is TRUE and not limit.sources and limit.lo < 2**31
        count = outside(as_size(scalar.maximum(scalar.cast(limit, INDEX), 0)) if counted else None)
        results += [Type((count, *map(outside, tensor.shape)), tensor.dtype) for tensor in stacked]
    found = emit(Loop(region, len(carried), tuple(results), tuple(fresh)), [*head, *initial, *captured]).outputs
    return list(found[: len(carried)]), list(found[len(carried) :])


def _changed_sizes(carried: Sequence[Tensor], updated: Sequence[Tensor]) -> set[tuple[int, int]]:
    """The position and axis of each size that an iteration may change."""
    if [(t.rank, t.dtype) for t in updated] != [(t.rank, t.dtype) for t in carried]:
        raise UnsupportedError(
            f"a loop must keep the type and rank of what it carries, but turns "
            f"{[t.type for t in carried]} into {[t.type for t in updated]}"
        )
    return {
        (n, axis)
        for n, (old, new) in enumerate(zip(carried, updated, strict=True))
        for axis in range(old.rank)
        if old.shape[axis] != new.shape[axis]
    }


def _is_worth_copying(node: Node) -> bool:
    """Whether the passes could fold a node or inline it. Any other would only be run again on each iteration."""
    definition = node.definition
    if isinstance(definition, Compute):
        return not node.symbols or (not definition.reducer and arithmetic(definition.body) <= MAX_COPIED_COST)
    return isinstance(definition, Constant)


def _region(inner: Scope, parameters: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
    """A closed graph of what was built in a scope, and the outer tensors that its last inputs stand for.

    What follows from weights and sizes alone is copied in instead, where the passes gain by seeing it.
    """
    roots = [tensor.node for tensor in outputs] + inner.effects
    fixed: set[Node] = set()

    def worth_following(node: Node) -> bool:
        return node.serial > inner.serial or not node.definition.regions

    for node in reachable(roots, lambda node: [tensor.node for tensor in node.inputs] if worth_following(node) else []):
        if _is_worth_copying(node) and all(tensor.node in fixed for tensor in node.inputs):
            fixed.add(node)

    def belongs(node: Node) -> bool:
        return node.serial > inner.serial or node in fixed

    new = {tensor: tensor for tensor in parameters}
    captured: list[Tensor] = []

    def inside(tensor: Tensor) -> Tensor:
        if tensor not in new:
            new[tensor] = Node(Input("captured", tensor.type), ()).output
            captured.append(tensor)
        return new[tensor]

    effects = []
    for node in reachable(roots, lambda node: [tensor.node for tensor in node.inputs] if belongs(node) else []):
        if belongs(node) and not isinstance(node.definition, Input):
            copied = copy(node, [inside(tensor) for tensor in node.inputs])
            new.update(zip(node.outputs, copied.outputs, strict=True))
            if is_effect(copied):
                effects.append(copied)
    results = tuple(inside(tensor) for tensor in outputs)
    return Graph((*parameters, *(new[tensor] for tensor in captured)), results, tuple(effects)), captured
