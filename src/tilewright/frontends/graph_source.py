"""A graph as the source of programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.errors import InputError, ModelError
from tilewright.frontends.interface import Request, input_tensor, with_shapes, with_sizes
from tilewright.frontends.source import Imported, Interface, Source
from tilewright.frontends.typical_sizes import planned_sizes
from tilewright.ir import builder
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.instantiate import instantiate
from tilewright.ir.program import Port, Program, dense_port
from tilewright.runtime.executable import ExternalData


class GraphSource:
    label = "the graph"
    key = None
    files = ()

    def __init__(self, program: Program) -> None:
        self._program = program

    def load(self, request: Request) -> Imported:
        program = self._program if request.outputs is None else _cut(self._program, request.outputs)
        defaults = self._program.defaults
        if fed := [name for name in defaults if name in request.overridden]:
            program = program.with_weights_fed(fed)
        ports = tuple(with_sizes(with_shapes(program.inputs, request.shapes), request.sizes))
        if ports != program.inputs or request.typical:
            program = _resized(program, ports, planned_sizes(ports, request.typical))
        return Imported(program, defaults)

    def interface(self, request: Request) -> Interface:
        program = self.load(request).program
        olds, news = {pair.input for pair in program.state_pairs}, {pair.output for pair in program.state_pairs}
        inputs = tuple(port for port in program.inputs if port.name not in olds)
        outputs = tuple(port for port in program.outputs if port.name not in news)
        return Interface(inputs, outputs, self._program.defaults)

    def has_external_data(self, expected: ExternalData) -> bool:
        return not expected

    def in_memory(self) -> Source:
        return self


def _cut(program: Program, names: Sequence[str]) -> Program:
    """The program with the tensors of these names as its outputs."""
    program.require_plain("given other outputs")
    graph, outputs = program.graph, list[Tensor]()
    names = [*names, *(pair.output for pair in program.state_pairs if names and pair.output not in names)]
    named = [*program.names.items(), *zip(graph.outputs, (port.name for port in program.outputs), strict=True)]
    for name in names:
        found = {tensor for tensor, its_name in named if its_name == name}
        if len(found) != 1:
            raise InputError(f"the graph has {len(found) or 'no'} values named {name!r}")
        outputs += found
    if not outputs:
        raise InputError("outputs must name at least one value")
    cut = Graph(graph.inputs, tuple(outputs), graph.effects)
    return replace(program, graph=cut, outputs=tuple(map(dense_port, names, outputs)))


def _resized(program: Program, ports: tuple[Port, ...], planned: Mapping[str, int]) -> Program:
    program.require_plain("given other shapes")
    with builder.scope() as scope:
        inputs = {port.name: input_tensor(port, planned) for port in ports}
        try:
            copies = instantiate(program.graph, dict(zip(program.graph.inputs, inputs.items(), strict=True)))
        except ModelError as error:
            raise InputError(str(error)) from None
    outputs = tuple(copies[tensor] for tensor in program.graph.outputs)
    named = tuple(dense_port(port.name, tensor) for port, tensor in zip(program.outputs, outputs, strict=True))
    graph = Graph(tuple(inputs.values()), outputs, tuple(scope.effects))
    return Program(graph, ports, named, state_pairs=program.state_pairs)
