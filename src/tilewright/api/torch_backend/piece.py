"""One part of a graph as a compiled model, called on PyTorch's own memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, optimization_hint

from tilewright.api import model
from tilewright.api.graph import ModelGraph
from tilewright.api.torch_backend.partition import Part
from tilewright.api.torch_backend.watching import Watch
from tilewright.frontends.torch.arrays import as_array, as_tensor
from tilewright.frontends.torch.call import Handler, tensor_of
from tilewright.frontends.torch.inputs import Feed, receive
from tilewright.frontends.torch.translator import Translator
from tilewright.ir import builder
from tilewright.ir import graph as ir
from tilewright.ir.program import Program, dense_port
from tilewright.ir.weights import with_inputs_stored
from tilewright.operators.views import transpose
from tilewright.runtime import forking


class Piece(torch.nn.Module):  # type: ignore[misc]
    """Weights are compiled in at the first call. Once one changes, all are fed, so it compiles twice at most."""

    def __init__(self, part: Part, handlers: Mapping[str, Handler], weights: Collection[Node]) -> None:
        super().__init__()
        self._feeds = [Feed(node, node.name, _memory_order(node)) for node in part.inputs]
        orders = list(map(_memory_order, part.outputs))
        with builder.scope() as scope:
            translator = Translator(handlers)
            inputs = receive(translator, self._feeds, {})
            translator.translate(part.nodes)
            self.refused = translator.refused
            if self.refused:
                return
            values = (tensor_of(translator.values[node]) for node in part.outputs)
            outputs = list(map(transpose, values, orders))
        self._program = Program(
            ir.Graph(tuple(inputs), tuple(outputs), tuple(scope.effects)),
            tuple(map(dense_port, (node.name for node in part.inputs), inputs)),
            tuple(map(dense_port, (node.name for node in part.outputs), outputs)),
        )
        self._results = [
            (getattr(node.meta["val"], "dtype", None), tuple(np.argsort(order)))
            for node, order in zip(part.outputs, orders, strict=True)
        ]
        self._weights = [n for n, node in enumerate(part.inputs) if node in weights and _has_fixed_shape(node)]
        self._threads = torch.get_num_threads()  # Dynamo compiles again if this changes
        self._version: _Version | None = None
        self._compiling = forking.Lock()

    def forward(self, *arguments: Any) -> list[Any]:
        version = self._version
        if version is None or not version.watch.finds_unchanged(arguments):
            version = self._next_version(version, arguments)
        feeds = {feed.name: _fed(arguments[n], feed.order) for n, feed in version.feeds}
        return [
            array.item() if dtype is None else as_tensor(array.transpose(order), dtype)
            for array, (dtype, order) in zip(version.model.run(feeds), self._results, strict=True)
        ]

    def _next_version(self, stale: _Version | None, arguments: Sequence[Any]) -> _Version:
        with self._compiling:
            if self._version is None:
                self._version = self._compiled(self._weights, arguments)
            elif self._version is stale or not self._version.watch.finds_unchanged(arguments):
                self._version = self._compiled([], arguments)
            return self._version

    def _compiled(self, weights: Sequence[int], arguments: Sequence[Any]) -> _Version:
        graph, watch = self._program.graph, Watch(arguments, weights)
        stored, fed = sorted(watch.places), [n for n in range(len(arguments)) if n not in watch.places]
        arrays = {graph.inputs[n]: np.require(_fed(arguments[n], self._feeds[n].order), None, "C") for n in stored}
        program = dataclasses.replace(
            self._program,
            graph=with_inputs_stored(graph, {tensor: builder.constant(array) for tensor, array in arrays.items()}),
            inputs=tuple(self._program.inputs[n] for n in fed),
        )
        # With PyTorch's own OpenMP threads, neither side's idle threads spin against the other's busy ones.
        kind = "openmp" if torch.backends.openmp.is_available() else "pool"
        compiled = model.compile(ModelGraph(program), threads=self._threads, threading=kind)
        return _Version(compiled, [(n, self._feeds[n]) for n in fed], watch)


@dataclasses.dataclass(frozen=True)
class _Version:
    model: model.Model
    feeds: Sequence[tuple[int, Feed]]  # each with its place among the arguments
    watch: Watch


def _fed(argument: Any, order: Sequence[int]) -> np.ndarray:
    return as_array(argument).transpose(order) if isinstance(argument, torch.Tensor) else np.array(argument)


def _has_fixed_shape(node: Node) -> bool:
    example = node.meta["val"]
    return isinstance(example, torch.Tensor) and not has_free_symbols(example)


def _memory_order(node: Node) -> list[int]:
    """The axes from the longest stride to the shortest. In that order even a channels-last tensor is dense."""
    example = node.meta["val"]
    if not isinstance(example, torch.Tensor):
        return []
    sizes, strides = ([optimization_hint(n) for n in numbers] for numbers in (example.shape, example.stride()))
    telling = [axis for axis in range(example.ndim) if sizes[axis] != 1 and strides[axis]]
    by_stride = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in telling else axis for axis in range(example.ndim)]
