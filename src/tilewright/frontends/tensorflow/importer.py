"""Translates a pruned graph, node by node."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.faults import translating, unsupported
from tilewright.frontends.interface import Request, input_tensor
from tilewright.frontends.survey import Survey, surveyed
from tilewright.frontends.tensorflow import operators  # noqa: F401  (importing the operators registers them)
from tilewright.frontends.tensorflow.call import TfCall, handler_for, is_supported
from tilewright.frontends.tensorflow.dataflow import Edge, Function, TfNode
from tilewright.frontends.tensorflow.sizes import with_exact_sizes
from tilewright.frontends.tensorflow.values import TfValue, flattened
from tilewright.frontends.typical_sizes import planned_sizes
from tilewright.ir import builder
from tilewright.ir.dtypes import STRING
from tilewright.ir.expr import Expr, symbols_in
from tilewright.ir.graph import Graph, Origin, Tensor
from tilewright.ir.program import NeedsFeeds, Port, Program, dense_port
from tilewright.ir.strings import StringTable


@dataclass(frozen=True)
class TfModel:
    function: Function  # with a parameter for each input, and a result for each output
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # with no shapes
    variables: Mapping[str, str]  # names, by the node that holds each


def refuse_unknown(function: Function) -> None:
    """Raises one error for all the operators that have no handler, in branches and loops too."""
    unknown: dict[str, str] = {}
    pending = [function]
    while pending:
        for node in pending.pop().steps:
            if is_supported(node.operator):
                pending += node.functions
            else:
                unknown.setdefault(node.operator, node.name)
    if unknown:
        raise UnsupportedError(unsupported(sorted(unknown.items())))


def import_model(model: TfModel, request: Request) -> Program:
    return surveyed(model.inputs, request, functools.partial(_translate_model, model, request))


def _translate_model(
    model: TfModel, request: Request, inputs: Sequence[Port], *, may_assume: bool, survey: Survey | None = None
) -> Program:
    """No handler here assumes anything of sizes, whether or not it `may_assume`."""
    ports = tuple(port for port in inputs if port.name not in request.pinned)
    with builder.scope() as scope:
        importer = TfImporter(ports, survey)
        planned = planned_sizes(ports, request.typical)
        fed = {port.name: input_tensor(port, planned) for port in ports}
        arguments = [fed.get(port.name) or importer.stored(request.pinned[port.name]) for port in inputs]
        function, weights = model.function, dict[Tensor, str]()
        if request.open_weights:
            function, weights = _with_weights_open(model, importer)
        with importer.blaming_guesses():
            results = flattened(importer.run(function, [*arguments, *weights]))
    graph = Graph(tuple(fed.values()), tuple(results), tuple(scope.effects))
    outputs = tuple(dense_port(port.name, tensor) for port, tensor in zip(model.outputs, results, strict=True))
    return Program(graph, ports, outputs, tuple(importer.strings.strings), weights=weights)


def _with_weights_open(model: TfModel, importer: TfImporter) -> tuple[Function, dict[Tensor, str]]:
    """Returns the function with its weights as more parameters, and a named tensor for each."""
    function = model.function
    nodes = [node for node in function.steps if node.is_weight]
    weights = {}
    for node in nodes:
        (tensor,) = flattened(importer.translate(node, []))
        tensor.contents = None  # so that it is folded into no formula, and can be replaced
        weights[tensor] = model.variables.get(node.name, node.name)
    parameters = (*function.parameters, *(Edge(node.name) for node in nodes))
    return Function(parameters, function.nodes, function.results), weights


class TfImporter:
    """Also serves TFLite's front end, whose models may hold nodes of TensorFlow."""

    def __init__(self, ports: Sequence[Port], survey: Survey | None) -> None:
        self.strings = StringTable()
        self.guessed: list[tuple[str, int]] = []
        self._survey = survey
        self._input_names = {port.name for port in ports}
        self._dynamic_sizes = {
            size: (port.name, axis)
            for port in ports
            for axis, size in enumerate(port.shape or ())
            if isinstance(size, str)
        }

    def stored(self, array: np.ndarray) -> Tensor:
        if array.dtype.kind in "OUS":
            return builder.constant(self.strings.encode(array), STRING)
        return builder.constant(array)

    def guess_rank(self, size: Expr) -> None:
        """Notes that a rank rests on a guess about a size, so that a later fault may be the guess's."""
        self.guessed += [self._dynamic_sizes[s.name] for s in symbols_in([size]) if s.name in self._dynamic_sizes]

    @contextlib.contextmanager
    def blaming_guesses(self) -> Iterator[None]:
        """Turns a fault that may be a guess's into a request for the sizes that were guessed."""
        try:
            yield
        except ModelError:
            if self.guessed:
                raise NeedsFeeds(sizes=self.guessed) from None
            raise

    def run(self, function: Function, arguments: Sequence[TfValue]) -> list[TfValue]:
        values = dict(zip(function.parameters, arguments, strict=True))

        def value_of(edge: Edge) -> TfValue:
            if edge not in values:
                origin = f"{function.nodes[edge.node].operator} node {edge.node!r}"
                raise UnsupportedError(f"output {edge.output} of {origin} is not supported")
            return values[edge]

        for node in function.steps:
            results = self.translate(node, [value_of(edge) for edge in node.inputs])
            for output, value in zip(node.kept_outputs or range(len(results)), results, strict=True):
                values.setdefault(Edge(node.name, output), value)  # one output of several may be fed
        return [value_of(edge) for edge in function.results]

    def translate(self, node: TfNode, inputs: Sequence[TfValue]) -> list[TfValue]:
        call = TfCall(node, inputs, self)
        with translating(Origin(node.name, node.operator, may_stay_wide=True)):
            try:
                result = handler_for(node.operator, inputs)(call)
            except NeedsFeeds as needs:
                if needs.sizes or (needs.values and self._input_names.issuperset(needs.values)):
                    raise
                raise UnsupportedError("a rank or an axis depends on a value known only at run time") from None
            call.refuse_unread()
            found = result if isinstance(result, Sequence) else [result]
            results = [with_exact_sizes(value) if isinstance(value, Tensor) else value for value in found]
        if self._survey is not None:
            self._survey.observe(results)
        return results
