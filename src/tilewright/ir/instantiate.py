"""Copies a graph onto other tensors, with their sizes in place of its own symbols."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tilewright.errors import ModelError, literally
from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Compute, Loop, Scatter, Sort
from tilewright.ir.expr import ZERO, Expr, Shape, as_size, index, symbols_in, variable
from tilewright.ir.graph import Check, Constant, Graph, Node, Tensor, Type, is_effect
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import rebuild


def instantiate(graph: Graph, arguments: Mapping[Tensor, tuple[str, Tensor]]) -> dict[Tensor, Tensor]:
    """The copy of each tensor, built in the current scope. `arguments` has a name and a tensor for each input."""
    sizes: dict[Expr, Expr] = {}
    for old, (name, new) in arguments.items():
        if (old.rank, old.dtype) != (new.rank, new.dtype):
            raise ModelError(f"{name!r} must be {old.type}, but is {new.type}")
        for axis, (size, found) in enumerate(zip(old.shape, new.shape, strict=True)):
            wanted = sizes.setdefault(size, index(found)) if isinstance(size, Expr) else size
            message = literally(f"axis {axis} of {name!r}")
            builder.require(scalar.eq(wanted, found), message + " must have size {}, but has {}", wanted, found)
    resize = _Resizer(sizes)
    copies = {old: as_shape(new, resize.shape(old.shape)) for old, (_, new) in arguments.items()}
    for node in graph.nodes:
        if isinstance(node.definition, Check):
            check = resize.any(node.definition)
            with builder.originating(*node.origins):
                builder.require(check.condition, check.message, *check.sizes)
        elif is_effect(made := resize.node(node, copies)):
            builder.current_scope().effects.append(made)
    return copies


def with_fresh_symbols(loop: Loop) -> Loop:
    """A loop that binds other symbols, so that it can run while those of the original are in use."""
    sizes = (size for kind in loop.results for size in kind.shape)
    kept = {size: size for size in symbols_in([*loop.uses, *sizes]) if size not in loop.fresh}
    renamed: Loop = _Resizer(kept).any(loop)
    return renamed


def as_shape(x: Tensor, shape: Shape) -> Tensor:
    """`x` under a shape that is known to equal its own."""
    return x if x.shape == shape else builder.compute(shape, lambda *i: x[i])


class _Resizer:
    """Replaces symbols wherever they stand. Those that it is not given are bound in the graph, and get new names."""

    def __init__(self, sizes: Mapping[Expr, Expr]) -> None:
        self._symbols = dict(sizes)
        self._done: dict[tuple[Expr, bool], Expr] = {}

    def shape(self, shape: Shape) -> Shape:
        return tuple(as_size(self._expr(size, False)) if isinstance(size, Expr) else size for size in shape)

    def node(self, node: Node, copies: dict[Tensor, Tensor]) -> Node:
        """Copies a node onto the copies of its inputs, and adds its outputs to those."""
        is_constant = isinstance(node.definition, Constant)
        definition = node.definition if is_constant else self.any(node.definition)
        made = Node(definition, [copies[tensor] for tensor in node.inputs], node.origins)
        copies.update(zip(node.outputs, made.outputs, strict=True))
        return made

    def any(self, value: Any, has_axes: bool = False) -> Any:
        """Any part of a definition. Where it `has_axes`, rather than loops, one of size one is plain zero."""
        match value:
            case Expr():
                return self._expr(value, has_axes)
            case Buffer() | Type():
                return self._array(value)
            case tuple():
                return tuple(self.any(item, has_axes) for item in value)
            case Graph():
                return self._region(value)
            case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
                has_axes = isinstance(value, Compute | Scatter)
                fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
                changes = {
                    name: self.shape(old) if name in ("shape", "reduce_shape", "domain") else self.any(old, has_axes)
                    for name, old in fields.items()
                }
                if isinstance(value, Sort):
                    (changes["count"],) = self.shape((value.count,))
                return dataclasses.replace(value, **changes)
        return value

    def _array(self, array: Buffer | Type) -> Buffer | Type:
        if isinstance(array, Buffer) and array.scope == "constant":  # it may be fed now, and `simplify` marks it anew
            array = array._replace(scope="global")
        return array._replace(shape=self.shape(array.shape))

    def _region(self, graph: Graph) -> Graph:
        copies: dict[Tensor, Tensor] = {}
        made = [self.node(node, copies) for node in (*(tensor.node for tensor in graph.inputs), *graph.nodes)]
        inputs, outputs = (tuple(copies[t] for t in side) for side in (graph.inputs, graph.outputs))
        return Graph(inputs, outputs, tuple(filter(is_effect, made)))

    def _expr(self, e: Expr, has_axes: bool) -> Expr:
        if e.op == "symbol":
            if e not in self._symbols:
                self._symbols[e] = builder.fresh_symbol(e.typical)
            return self._symbols[e]
        if e.op == "var":
            (extent,) = self.shape((e.extent,))
            return ZERO if has_axes and extent == 1 else variable(e.name, extent)
        if e.op == "load" or e.args:
            if (e, has_axes) not in self._done:
                args = [self._expr(arg, has_axes) for arg in e.args]
                self._done[e, has_axes] = (
                    scalar.load(self._array(e.value), args) if e.op == "load" else rebuild(e, args)
                )
            return self._done[e, has_axes]
        return e
