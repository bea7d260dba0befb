"""Turns stored tensors into inputs and back, wherever they are: a nested graph holds copies of those that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tilewright.ir.definitions import Branch, Loop
from tilewright.ir.graph import Constant, Definition, Graph, Input, Node, Tensor, copy, transform


class Supplied(Definition):
    """A value with no operands that is not known yet. It is copied, and can become an input, as a stored tensor can."""


def constants_in(graph: Graph) -> set[Definition]:
    """Copies share their definition, so that is what tells one stored tensor from another."""
    own: set[Definition] = {node.definition for node in graph.nodes if _is_constant(node)}
    return own.union(*(constants_in(region) for node in graph.nodes for region in node.definition.regions))


def with_constants_fed(graph: Graph, new: Mapping[Tensor, Tensor]) -> Graph:
    """The graph with more inputs: the `new` tensors, which stand in for some stored ones."""
    by_definition = {old.node.definition: tensor for old, tensor in new.items()}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if _is_constant(node):
            return [new.get(node.output, node.output)]
        if not node.definition.regions:
            return None
        regions, given = [], inputs[: _own_inputs(node.definition)]
        for region, captured in captures(node.definition, inputs):
            used = constants_in(region)
            outer = {stored: tensor for stored, tensor in by_definition.items() if stored in used}
            regions.append(with_parameters(region, [(stored, Input("captured", *stored.types)) for stored in outer]))
            given += [*captured, *outer.values()]
        return Node(node.definition.with_regions(regions), given, node.origins).outputs

    made = transform(graph, visit)
    return Graph((*graph.inputs, *dict.fromkeys(new.values())), made.outputs, made.effects)


def with_inputs_stored(graph: Graph, stored: Mapping[Tensor, Tensor]) -> Graph:
    """The graph with stored tensors in place of some of its inputs. Nested graphs get copies, which passes can see."""

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        inputs = [stored.get(tensor, tensor) for tensor in inputs]
        if not node.definition.regions:
            return copy(node, inputs).outputs or None
        regions, given = [], inputs[: _own_inputs(node.definition)]
        for region, captured in captures(node.definition, inputs):
            pairs = zip(region.inputs[::-1], captured[::-1], strict=False)
            inner = {parameter: copy(t.node, ()).output for parameter, t in pairs if t.array is not None}
            regions.append(with_inputs_stored(region, inner))
            given += [tensor for tensor in captured if tensor.array is None]
        return Node(node.definition.with_regions(regions), given, node.origins).outputs

    made = transform(graph, visit)
    inputs = tuple(tensor for tensor in graph.inputs if tensor not in stored)
    return Graph(inputs, tuple(stored.get(tensor, tensor) for tensor in made.outputs), made.effects)


def _own_inputs(definition: Definition) -> int:
    """How many of a node's inputs come before those that its regions capture."""
    return 2 + definition.carried if isinstance(definition, Loop) else 1


def captures(definition: Definition, inputs: list[Tensor]) -> list[tuple[Graph, list[Tensor]]]:
    """Each region, with the tensors that its last inputs stand for."""
    captured = inputs[_own_inputs(definition) :]
    split = len(definition.then.inputs) if isinstance(definition, Branch) else len(captured)
    return list(zip(definition.regions, (captured[:split], captured[split:]), strict=False))


def with_parameters(graph: Graph, inputs: Iterable[tuple[Definition, Input]]) -> Graph:
    """The graph with more inputs, each of which stands in for all the copies of one constant."""
    parameters = {stored: Node(definition, ()).output for stored, definition in inputs}
    nodes = [*(Node(stored, ()) for stored in parameters), *filter(_is_constant, graph.nodes)]
    return with_constants_fed(graph, {n.output: parameters[n.definition] for n in nodes if n.definition in parameters})


def _is_constant(node: Node) -> bool:
    return isinstance(node.definition, Constant | Supplied)
