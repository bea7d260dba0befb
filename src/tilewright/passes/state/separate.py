"""The pass itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import InputError
from tilewright.ir import builder
from tilewright.ir.expr import Expr, Shape
from tilewright.ir.graph import Graph, Node, Tensor, Type, copy, is_effect
from tilewright.ir.program import Program
from tilewright.ir.state import StateInput, StatePair
from tilewright.passes.simplify import shared
from tilewright.passes.state.growth import Appender, Growth, as_declared, growth_of
from tilewright.passes.state.scatters import with_scatters_preserved
from tilewright.passes.state.start import start_shapes
from tilewright.target import Target


def with_state_separated(program: Program, target: Target) -> Program:
    """Returns the program with its paired inputs and outputs as state, and no longer among its ports."""
    pairs = program.state_pairs
    if not pairs:
        return program
    program = replace(program, graph=shared(program.graph))  # so that equal layers read one tensor of lengths
    inputs, outputs = program.input_tensors(), program.output_tensors()
    updates = {inputs[pair.input]: outputs[pair.output] for pair in pairs}
    for pair, (old, new) in zip(pairs, updates.items(), strict=True):
        _require_fit(pair, old, new)
    hidden = {pair.output for pair in pairs}
    names = [port.name for port in program.outputs for _ in range(port.tensor_count)]
    results = [tensor for name, tensor in zip(names, program.graph.outputs, strict=True) if name not in hidden]
    graph = _separated(program.graph, results, updates, pairs)
    return replace(
        program,
        graph=graph if target.gpu else with_scatters_preserved(graph),  # a GPU copies faster than it could undo
        inputs=tuple(port for port in program.inputs if inputs.get(port.name) not in updates),
        outputs=tuple(port for port in program.outputs if port.name not in hidden),
        state_pairs=(),
    )


def growing_axes(program: Program) -> dict[str, int]:
    """Returns the axis along which each state grows, for those that do, by the name of its input."""
    inputs, outputs = program.input_tensors(), program.output_tensors()
    found = {pair.input: growth_of(inputs[pair.input], outputs[pair.output]) for pair in program.state_pairs}
    return {name: growth.axis for name, growth in found.items() if growth}


def _require_fit(pair: StatePair, old: Tensor, new: Tensor) -> None:
    sizes = zip(old.shape, new.shape, strict=False)
    differs = any(a != b for a, b in sizes if not isinstance(a, Expr) and not isinstance(b, Expr))
    if old.dtype is not new.dtype or old.rank != new.rank or differs:
        raise InputError(f"the output {pair.output!r} is {new.type}, so cannot replace {pair.input!r}, of {old.type}")


def _separated(
    graph: Graph, results: Sequence[Tensor], updates: dict[Tensor, Tensor], pairs: Sequence[StatePair]
) -> Graph:
    """`updates` has the new value of each state, and `results` the other outputs."""
    starts = start_shapes(graph, updates)
    growths = {old: growth for old, new in updates.items() if (growth := growth_of(old, new))}
    growing = {growth.node: old for old, growth in growths.items()}
    stored = {old: _stored(old, pair, growths.get(old), starts[old]) for old, pair in zip(updates, pairs, strict=True)}
    appended: dict[Tensor, Tensor] = {}
    appender = Appender()
    with builder.scope() as scope:
        fed = [tensor for tensor in graph.inputs if tensor not in updates]
        copies = {tensor: tensor for tensor in fed}
        copies |= {old: as_declared(stored[old], growths[old].axis if old in growths else 0) for old in updates}
        for node in graph.nodes:
            made = copy(node, [copies[tensor] for tensor in node.inputs])
            copies.update(zip(node.outputs, made.outputs, strict=True))
            if is_effect(made):
                scope.effects.append(made)
            elif (old := growing.get(node)) is not None:
                with builder.originating(*node.origins):
                    appended[old] = appender.append(stored[old], made.output, growths[old].axis)
                    copies[node.output] = as_declared(appended[old], growths[old].axis)
        following = [appended.get(old) or copies[new] for old, new in updates.items()]
    return Graph((*fed, *stored.values()), (*map(copies.__getitem__, results), *following), tuple(scope.effects))


def _stored(old: Tensor, pair: StatePair, growth: Growth | None, start: Shape) -> Tensor:
    axis = growth.axis if growth else 0

    def moved(shape: Shape) -> Shape:
        return (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])

    definition = StateInput(pair.input, Type(moved(old.shape), old.dtype), axis, moved(start), pair.initial)
    return Node(definition, ()).output
