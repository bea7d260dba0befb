"""Imports a model with the state that its user asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.frontends.interface import Request, Shapes, distinct_names
from tilewright.frontends.source import Imported, Source
from tilewright.frontends.state_names import state_pairs
from tilewright.frontends.typical_sizes import dynamic_sizes
from tilewright.ir.program import Program
from tilewright.ir.state import StatePair
from tilewright.passes.state.separate import growing_axes


def load_with_state(source: Source, request: Request) -> Imported:
    if not request.state:
        return source.load(request)
    if request.outputs is not None:  # the state's new values are needed as well
        whole = source.interface(replace(request, outputs=None))
        hidden = [pair.output for pair in state_pairs(request.state, whole.inputs, whole.outputs)]
        request = replace(request, outputs=tuple(dict.fromkeys([*request.outputs, *hidden])))
    imported = _paired(source.load(request), request)
    if shapes := _lengths_apart(imported.program):
        return _paired(source.load(replace(request, shapes=shapes)), request)
    return imported


def _paired(imported: Imported, request: Request) -> Imported:
    program = imported.program
    own: Sequence[StatePair] = program.state_pairs
    free = [port for port in program.inputs if all(port.name != pair.input for pair in own)]
    pairs = (*own, *state_pairs(request.state, free, program.outputs))
    return imported._replace(program=replace(program, state_pairs=pairs))


def _lengths_apart(program: Program) -> Shapes:
    """Returns new shapes if a file gives a growing axis the name of a fed one, since only the former starts empty."""
    states = {pair.input for pair in program.state_pairs}
    fed = dynamic_sizes([port for port in program.inputs if port.name not in states])
    shapes = {port.name: list(port.shape) for port in program.inputs if port.shape is not None}
    clashes = {name: axis for name, axis in growing_axes(program).items() if shapes[name][axis] in fed}
    taken = dynamic_sizes(program.inputs)
    for name, axis in clashes.items():
        shapes[name][axis] = distinct_names([*taken, str(shapes[name][axis])])[-1]
    return {name: tuple(shape) for name, shape in shapes.items()} if clashes else {}
