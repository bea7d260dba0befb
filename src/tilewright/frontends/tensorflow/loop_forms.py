"""Finds what a While does with each value that it carries.

TensorFlow has only one kind of loop, so a recurrent layer looks like this:

    while t < steps:                    # t is a counter, and steps a bound, so the number of trips is known
        x = inputs[t]                   # a read of the trip's row, from a list that never changes
        h = tanh(x @ w + h @ u)         # x @ w can be done for all the rows at once, before the loop
        outputs[t] = h                  # a write that nothing reads, so the loop can stack h instead
        t += 1
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from tilewright.frontends.tensorflow.dataflow import Edge, Function, TfNode


class _ListAccess(NamedTuple):
    """Where an operator has its list among its inputs, and the attributes that it may have. The index is input 1."""

    position: int
    attributes: tuple[str, ...]


_READS = {"TensorListGetItem": _ListAccess(0, ("element_dtype",)), "TensorArrayReadV3": _ListAccess(2, ("dtype",))}
_WRITES = {
    "TensorListSetItem": _ListAccess(0, ("resize_if_index_out_of_bounds",)),
    "TensorArrayWriteV3": _ListAccess(3, ()),
}
_INDEX, _ITEM = 1, 2  # among the inputs of a read or a write


class Bound(NamedTuple):
    counter: int
    limit: Edge  # of the condition


class Access(NamedTuple):
    """A read or write of a list, at a counter. Both are given as positions among the loop's values."""

    node: TfNode
    list: int
    counter: int

    @property
    def item(self) -> Edge:
        return self.node.inputs[_ITEM]


class LoopForm:
    def __init__(self, test: Function, body: Function) -> None:
        self._test, self._body = test, body
        pairs = list(enumerate(zip(body.parameters, body.results, strict=True)))
        self.fixed = {position for position, (old, new) in pairs if old == new}
        self.counters = {position for position, (old, new) in pairs if self._adds_one(old, new)}

    def bounds(self) -> list[Bound] | None:
        """Returns the limits of the counters, if the condition is only that each is below its own."""
        fixed, pending, found = self._fixed_edges(self._test), list(self._test.results), []
        while pending:
            node = self._test.producer(pending.pop())
            if node is None or node.attributes or len(node.inputs) != 2:
                return None
            counter = _position(self._test, node.inputs[0])
            if node.operator == "LogicalAnd":
                pending += node.inputs
            elif node.operator == "Less" and counter in self.counters and node.inputs[1] in fixed:
                found.append(Bound(counter, node.inputs[1]))
            else:
                return None
        return found

    def reads(self) -> list[Access]:
        return [access for access in self._accesses(_READS) if access.list in self.fixed]

    def writes(self) -> list[Access]:
        """Returns the writes that are all that the loop does with their list."""
        uses, tested = Counter(self._body.edges_read), set(self._test.edges_read)
        return [
            access
            for access in self._accesses(_WRITES)
            if self._body.results[access.list] == Edge(access.node.name)
            and uses[self._body.parameters[access.list]] == uses[Edge(access.node.name)] == 1
            and self._test.parameters[access.list] not in tested
        ]

    def products(self, read: Access) -> list[TfNode]:
        """Returns the matrix products of what is read with something that never changes."""
        fixed = self._fixed_edges(self._body)
        return [
            node
            for node in self._body.steps
            if node.operator == "MatMul"
            and not node.attributes.get("transpose_a")
            and node.inputs[0] == Edge(read.node.name)
            and node.inputs[1] in fixed
        ]

    def _adds_one(self, old: Edge, new: Edge) -> bool:
        node = self._body.producer(new)
        if node is None or node.operator not in ("Add", "AddV2") or node.attributes or node.inputs[0] != old:
            return False
        step = self._body.producer(node.inputs[1])
        one = None if step is None else step.stored
        return one is not None and one.dtype.name in ("int32", "int64") and one.shape == () and one.item() == 1

    def _accesses(self, operators: dict[str, _ListAccess]) -> list[Access]:
        found = []
        for node in self._body.steps:
            if (kind := operators.get(node.operator)) is not None and node.attributes.keys() <= set(kind.attributes):
                access = Access(node, *(_position(self._body, node.inputs[n]) for n in (kind.position, _INDEX)))
                if access.list >= 0 and access.counter in self.counters:
                    found.append(access)
        return found

    def _fixed_edges(self, function: Function) -> set[Edge]:
        """Returns the edges that have the same value on every trip."""
        fixed = {function.parameters[position] for position in self.fixed}
        for node in function.steps:
            if not node.is_stateful and fixed.issuperset(node.inputs):
                fixed.update(Edge(node.name, output) for output in range(len(node.output_types)))
        return fixed


def _position(function: Function, edge: Edge) -> int:
    """Returns which parameter an edge is, or else -1."""
    return function.parameters.index(edge) if edge in function.parameters else -1
