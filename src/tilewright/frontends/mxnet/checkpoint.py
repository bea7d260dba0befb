"""Translates a symbol and its parameters, node by node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright.errors import Error, InputError, ModelError, UnsupportedError
from tilewright.frontends.faults import translating, unsupported
from tilewright.frontends.interface import Shapes, distinct_names, input_tensor
from tilewright.frontends.mxnet import operators  # noqa: F401  (importing the operators registers them)
from tilewright.frontends.mxnet.arrays import read_arrays
from tilewright.frontends.mxnet.call import HANDLERS, MxnetCall
from tilewright.frontends.mxnet.symbol import SymbolNode, SymbolOutput, read_symbol
from tilewright.frontends.mxnet.variables import input_ports
from tilewright.frontends.typical_sizes import planned_sizes
from tilewright.ir import builder
from tilewright.ir.graph import Graph, Origin, Tensor
from tilewright.ir.program import Program, dense_port
from tilewright.operators.views import reshape


def read_checkpoint(symbol: Path, params: Path, shapes: Shapes, outputs: Sequence[str] | None = None) -> Program:
    """With `outputs`, the nodes that they do not need are never looked at."""
    model = read_symbol(symbol)
    heads = model.heads if outputs is None else [model.find(name) for name in outputs]
    if not heads:
        raise InputError("outputs must name at least one value")
    nodes = model.needed_for(heads)
    if unknown := {n.operator: n.name for n in nodes[::-1] if not n.is_variable and n.operator not in HANDLERS}:
        raise UnsupportedError(f"{symbol}: {unsupported(sorted(unknown.items()))}")
    arrays = read_arrays(params)
    ports = input_ports(model, nodes, arrays, shapes, params)
    with builder.scope() as scope:
        planned = planned_sizes(ports, typical={})
        inputs = {port.name: input_tensor(port, planned) for port in ports}
        importer = _MxnetImporter(inputs, arrays, model.numpy_shapes)
        try:
            for node in nodes:
                importer.add(node)
            results = tuple(map(importer.value, heads))
        except Error as error:
            raise type(error)(f"{symbol}: {error}") from error.__cause__
    graph = Graph(tuple(inputs.values()), results, tuple(scope.effects))
    names = distinct_names([head.name for head in heads]) if outputs is None else outputs
    results_ports = tuple(map(dense_port, names, results))
    return Program(graph, tuple(ports), results_ports, names=importer.names, weights=importer.weights)


class _MxnetImporter:
    def __init__(self, inputs: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray], numpy_shapes: bool) -> None:
        self.names = {tensor: name for name, tensor in inputs.items()}
        self.weights: dict[Tensor, str] = {}
        self._variables, self._arrays, self._numpy_shapes = dict(inputs), arrays, numpy_shapes
        self._values: dict[SymbolNode, Sequence[Tensor]] = {}

    def value(self, entry: SymbolOutput) -> Tensor:
        values = self._values[entry.node]
        if entry.position >= len(values):
            raise ModelError(f"output {entry.position} of {entry.node.name!r} is read, but it has {len(values)}")
        return values[entry.position]

    def add(self, node: SymbolNode) -> None:
        if node.is_variable:
            self._values[node] = [self._variable(node.name)]
            return
        with translating(Origin(node.name, node.operator)):
            self._values[node] = self._translate(node)

    def _variable(self, name: str) -> Tensor:
        if name not in self._variables:
            tensor = self._variables[name] = builder.constant(self._arrays[name])
            tensor.contents, self.weights[tensor] = None, name  # folded into no formula, so that it can be replaced
        return self._variables[name]

    def _translate(self, node: SymbolNode) -> list[Tensor]:
        call = MxnetCall(node.operator, node.attributes, list(map(self.value, node.inputs)), self._numpy_shapes)
        result = HANDLERS[node.operator](call)
        call.refuse_unread()
        results = []
        for position, tensor in enumerate([result] if isinstance(result, Tensor) else result):
            if not tensor.rank and all(x.rank for x in call.inputs):  # these operators make no scalars of their own
                tensor = reshape(tensor, [1])
            if tensor in self.names or tensor in self.weights:
                tensor = _renamed(tensor)
            self.names[tensor] = SymbolOutput(node, position).name
            results.append(tensor)
        return results


def _renamed(tensor: Tensor) -> Tensor:
    """A copy to bear a second name. The passes remove it."""
    return builder.compute(tensor.shape, lambda *i: tensor[i])
