"""The graph: tensors in SSA form, each the output of one node, with nested graphs for control flow.

A node pairs its inputs with a *definition*, which is a closed value that names its operands by position. Equal layers
have equal definitions, so a pass that remembers its answer for one has it for all.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.dtypes import INDEX, DType
from tilewright.ir.expr import Expr, Shape, Size, index, symbols_in
from tilewright.ir.indexing import flatten


class Type(NamedTuple):
    shape: Shape
    dtype: DType

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Origin(NamedTuple):
    """The node of the user's model that something came from."""

    name: str
    operator: str
    may_fail: bool = False  # on some data, so that an error in a fused kernel names just these
    may_stay_wide: bool = False  # whether its 16-bit floats may pass to the next node without being rounded
    may_round_data: bool = False  # to bytes, where that is multiplied by four-bit weights

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"


class Definition:
    """What a node does."""

    @property
    def types(self) -> tuple[Type, ...]:
        """The types of its outputs."""
        return ()

    @property
    def uses(self) -> Iterable[Size]:
        """Expressions that hold every symbol it needs, beyond those in the shapes of its inputs and outputs."""
        return ()

    @property
    def binds(self) -> Sequence[Expr]:
        """The symbols that get their value here."""
        return ()

    @property
    def regions(self) -> tuple[Graph, ...]:
        return ()

    def with_regions(self, regions: Sequence[Graph]) -> Definition:
        return self


@dataclass(frozen=True, eq=False)
class Input(Definition):
    name: str
    type: Type

    @property
    def types(self) -> tuple[Type, ...]:
        return (self.type,)


@dataclass(frozen=True, eq=False)
class Constant(Definition):
    array: np.ndarray
    dtype: DType

    @property
    def types(self) -> tuple[Type, ...]:
        return (Type(self.array.shape, self.dtype),)


@dataclass(frozen=True)
class Check(Definition):
    """Stops the run unless a condition on sizes holds. Each `{}` in the message shows one of `sizes`."""

    condition: Expr
    message: str
    sizes: tuple[Size, ...] = ()

    @property
    def uses(self) -> Iterable[Size]:
        return (self.condition, *self.sizes)


_serials = itertools.count()


def next_serial() -> int:
    return next(_serials)


class Node:
    """One use of a definition. Nodes run in the order of their creation, which `serial` records."""

    __slots__ = ("definition", "inputs", "origins", "outputs", "serial")

    def __init__(self, definition: Definition, inputs: Sequence[Tensor], origins: tuple[Origin, ...] = ()) -> None:
        self.definition = definition
        self.inputs = tuple(inputs)
        self.origins = origins
        self.serial = next(_serials)
        self.outputs = tuple([Tensor(self, *kind) for kind in definition.types])

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @property
    def symbols(self) -> list[Expr]:
        return symbols_in([*self.definition.uses, *(size for t in self.inputs + self.outputs for size in t.shape)])


class Tensor:
    """A value in the graph. Indexing it gives an expression for one element."""

    __slots__ = ("contents", "dtype", "node", "shape")

    def __init__(self, node: Node, shape: Shape, dtype: DType) -> None:
        self.node = node
        self.shape = shape
        self.dtype = dtype
        # The elements, if they are few and depend on sizes alone. This is how shape arithmetic vanishes from a model.
        self.contents: tuple[Expr, ...] | None = None

    def __repr__(self) -> str:
        return f"<tensor {self.type}>"

    def __getitem__(self, key: Size | Sequence[Size]) -> Expr:
        indices = [scalar.cast(index(i), INDEX) for i in (key if isinstance(key, Sequence) else (key,))]
        if len(indices) != self.rank:
            raise IndexError(f"a tensor of rank {self.rank} was given {len(indices)} indices")
        if self.contents:
            if len(self.contents) == 1:
                return self.contents[0]
            if (position := flatten(indices, self.shape)).is_const:
                return scalar.choose(position, self.contents)
        return scalar.load(self, indices)

    __iter__ = None  # or Python would iterate through __getitem__ for ever

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return scalar.product(self.shape)

    @property
    def array(self) -> np.ndarray | None:
        """The values, if the tensor is stored."""
        definition = self.node.definition
        return definition.array if isinstance(definition, Constant) else None


@dataclass(eq=False)
class Graph:
    """The nodes that `outputs` need, in order. `effects` offers checks, which stay, and nodes that bind symbols."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    effects: tuple[Node, ...] = ()
    nodes: list[Node] = field(init=False)

    def __post_init__(self) -> None:
        binders = {symbol: node for node in self.effects for symbol in node.definition.binds}
        checks = [node for node in self.effects if isinstance(node.definition, Check)]

        def needs(node: Node) -> list[Node]:
            bound = [binders[symbol] for symbol in node.symbols if symbol in binders] if binders else []
            return [tensor.node for tensor in node.inputs] + bound

        live = reachable([tensor.node for tensor in self.outputs] + checks, needs)
        self.nodes = [node for node in live if not isinstance(node.definition, Input)]
        kept = set(live)
        self.effects = tuple(node for node in self.effects if node in kept)

    def readers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor."""
        found: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.inputs}
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                found[tensor].append(node)
            for tensor in node.outputs:
                found[tensor] = []
        return found

    @property
    def symbols(self) -> list[Expr]:
        """Every symbol that the graph mentions."""
        shapes = [size for tensor in self.inputs + self.outputs for size in tensor.shape]
        return symbols_in([*shapes, *(symbol for node in self.nodes for symbol in node.symbols)])


def reachable(roots: Iterable[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The roots and all that they need, in running order."""
    found = set(roots)
    stack = list(found)
    while stack:
        for needed in needs(stack.pop()):
            if needed not in found:
                found.add(needed)
                stack.append(needed)
    return sorted(found, key=lambda node: node.serial)


def is_effect(node: Node) -> bool:
    return isinstance(node.definition, Check) or bool(node.definition.binds)


def transform(graph: Graph, visit: Callable[[Node, list[Tensor]], Sequence[Tensor] | None]) -> Graph:
    """A new graph, built node by node. `visit` gets each node with its new inputs, and returns its new outputs, or
    None to copy it. A node that checks or binds sizes must be copied, or become one node that does the same."""
    new = {tensor: tensor for tensor in graph.inputs}
    effects = []
    for node in graph.nodes:
        inputs = [new[tensor] for tensor in node.inputs]
        outputs = visit(node, inputs)
        replacement = copy(node, inputs) if outputs is None else outputs[0].node
        if is_effect(node):
            effects.append(replacement)
        new.update(zip(node.outputs, replacement.outputs if outputs is None else outputs, strict=True))
    return Graph(graph.inputs, tuple(new[tensor] for tensor in graph.outputs), tuple(effects))


def copy(node: Node, inputs: Sequence[Tensor]) -> Node:
    copied = Node(node.definition, inputs, node.origins)
    for new, old in zip(copied.outputs, node.outputs, strict=True):
        new.contents = old.contents
    return copied
