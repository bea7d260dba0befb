"""A digest of all that a program's compiled form depends on, for the cache to know a graph or a kernel by."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import xxhash

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, walk
from tilewright.ir.graph import Definition, Graph
from tilewright.ir.program import Program
from tilewright.ir.reducer import CustomReducer, Reducer


def digest_of(program: Program) -> str:
    interface = (program.inputs, program.outputs, program.defaults, program.state_pairs)
    parts = (program.graph, interface, program.strings, program.is_grouped)
    return Describer().digest(parts)


class Describer:
    """Writes values as text that tells any two apart. What is shared is described once, and then by its digest."""

    def __init__(self) -> None:
        self._expressions: dict[Expr, str] = {}
        self._definitions: dict[int, str] = {}  # by identity, as equal ones would be slow to find
        self._kept: list[Definition] = []  # so that no identity is used again

    def digest(self, value: object) -> str:
        return _hashed(self.text(value))

    def text(self, value: object) -> str:
        match value:
            case None | bool() | int() | float() | str() | bytes() | DType():
                return ascii(value)
            case Expr():
                return self._expression(value)
            case tuple() | list():
                return f"({', '.join(map(self.text, value))})"
            case Mapping():
                return self.text(list(value.items()))
            case np.ndarray():
                return _array(value)
            case Graph():
                return self._graph(value)
            case CustomReducer():
                return self.text((value.initial, value.formula))
            case Reducer():
                return value.name
            case functools.partial():  # of a host call, whose function is one of a fixed table
                return self.text((value.func, value.args, value.keywords))
            case Definition() if id(value) in self._definitions:
                return self._definitions[id(value)]
            case Definition():
                self._kept.append(value)
                return self._definitions.setdefault(id(value), _hashed(self._fields(value)))
        return getattr(value, "__qualname__", None) or self._fields(value)

    def _fields(self, value: object) -> str:
        assert dataclasses.is_dataclass(value), f"a {type(value).__name__} has no digest"
        fields = [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
        return type(value).__name__ + self.text(fields)

    def _expression(self, root: Expr) -> str:
        for e in walk(root) if root not in self._expressions else ():
            if e not in self._expressions:
                operands = [self._expressions[arg] for arg in e.args]
                self._expressions[e] = _hashed(f"{e.op} {e.dtype} {self.text(e.value)} {operands}")
        return self._expressions[root]

    def _graph(self, graph: Graph) -> str:
        numbers = {tensor: n for n, tensor in enumerate(graph.inputs)}
        lines = [self.text(tensor.node.definition) for tensor in graph.inputs]
        for node in graph.nodes:
            lines.append(self.text((node.definition, [numbers[tensor] for tensor in node.inputs], node.origins)))
            for tensor in node.outputs:
                numbers[tensor] = len(numbers)
        return _hashed(f"{lines} {[numbers[tensor] for tensor in graph.outputs]}")


def _array(array: np.ndarray) -> str:
    if array.dtype.hasobject:
        return ascii(array.tolist())
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype.name}{array.shape} {xxhash.xxh3_128_hexdigest(contents.data)}"


def _hashed(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
