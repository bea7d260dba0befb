"""Runs a graph forwards, and then its gradients backwards, in the graph that is being built."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from tilewright.errors import UnsupportedError
from tilewright.ir import builder, control, scalar
from tilewright.ir.builder import emit
from tilewright.ir.definitions import Append, Backward, Branch, Compute, Loop, Routine, Scan, Scatter
from tilewright.ir.expr import index, walk
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.instantiate import as_shape
from tilewright.ir.reducer import CustomReducer
from tilewright.operators.elementwise import cast
from tilewright.operators.sizes import replaced
from tilewright.passes.autodiff.loops import loop_parts, taped
from tilewright.passes.autodiff.rules import GradientRule
from tilewright.passes.autodiff.sums import Gradients, Part, added

Rules = Callable[..., GradientRule]  # `rule_of`, remembered so that equal layers share one


class Tape:
    """A copy of a graph on some tensors, of which the `active` ones are to get gradients."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], active: Sequence[Tensor], rules: Rules) -> None:
        self._wanted = list(active)
        self._active = set(active)  # It grows to hold every float tensor that depends on those.
        self._rules = rules
        self._nodes: dict[Node, None] = {}  # the ordered set of nodes that read an active tensor
        copies = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            definition = node.definition
            operands = [copies[tensor] for tensor in node.inputs]
            is_detached = isinstance(definition, Compute) and definition.is_detached
            is_active = not is_detached and not self._active.isdisjoint(operands)
            with builder.originating(*node.origins):
                if is_active and isinstance(definition, Loop):
                    definition = taped(definition)
                new_node = emit(definition, operands)
            copies.update(zip(node.outputs, new_node.outputs, strict=False))  # A taped loop has more outputs.
            if is_active:
                self._nodes[new_node] = None
                self._active.update(tensor for tensor in new_node.outputs if _holds_floats(tensor))
        self.outputs = [copies[tensor] for tensor in graph.outputs]

    def backward(self, seeds: Gradients) -> list[Tensor]:
        """Returns the gradient of each active input, given those of the outputs."""
        return [added(parts, tensor.type) for tensor, parts in zip(self._wanted, self.parts(seeds), strict=True)]

    def parts(self, seeds: Gradients) -> list[list[Tensor]]:
        """Returns, for each active input, the parts that add up to its gradient."""
        parts: dict[Tensor, list[Tensor]] = {}
        for output, seed in zip(self.outputs, seeds, strict=True):
            if seed is not None and output in self._active:
                parts.setdefault(output, []).append(as_shape(seed, output.shape))
        for node in reversed(self._nodes):
            with builder.originating(*node.origins):
                given = [added(parts.pop(tensor), tensor.type) if tensor in parts else None for tensor in node.outputs]
                if not any(given):
                    continue
                for tensor, part in self._input_parts(node, given):
                    parts.setdefault(tensor, []).append(part)
        return [parts.get(tensor, []) for tensor in self._wanted]

    def _input_parts(self, node: Node, seeds: Gradients) -> Iterable[Part]:
        match definition := node.definition:
            case Compute() | Scan() | Scatter():
                self._refuse_custom_reducers(node)
                return self._by_rule(node, definition, seeds)
            case Append() if seeds[0]:
                parts = zip(node.inputs, _append_parts(node, definition, seeds[0]), strict=True)
                return [(tensor, part) for tensor, part in parts if tensor in self._active]
            case Branch():
                return self._branch(node, definition, seeds)
            case Loop():
                return loop_parts(node, definition, seeds, self._active, self._differentiate)
            case Routine() if definition.gradient and seeds[0]:
                differentiate = functools.partial(pulled_back, inputs=node.inputs, seed=seeds[0], rules=self._rules)
                gradients = definition.gradient(Backward(node.inputs, node.output, seeds[0], differentiate))
                parts = zip(node.inputs, gradients, strict=True)
                return [(tensor, part) for tensor, part in parts if tensor in self._active]
        raise UnsupportedError(f"{', '.join(map(str, node.origins)) or 'a step of the graph'} has no gradient")

    def _refuse_custom_reducers(self, node: Node) -> None:
        """Refuses a node that is such a reduction, or that reads a float from the tuples of one."""
        definition = node.definition
        assert isinstance(definition, Compute | Scan | Scatter)
        fields = [e for e in walk(*map(index, definition.uses)) if e.op == "field" and e.dtype.is_float]
        read = [t for b, t in zip(definition.operands, node.inputs, strict=True) if any(b in e.sources for e in fields)]
        for source in (node, *(tensor.node for tensor in read if tensor.dtype.fields and tensor in self._active)):
            reducer = source.definition.reducer if isinstance(source.definition, Compute) else None
            if isinstance(reducer, CustomReducer) or source is not node:
                names = ", ".join(map(str, source.origins)) or "a step of the graph"
                raise UnsupportedError(f"{names} has no gradient, as it uses the reducer {str(reducer)!r} of your own")

    def _differentiate(
        self, graph: Graph, inputs: Sequence[Tensor], active: Sequence[Tensor], seeds: Gradients
    ) -> list[list[Tensor]]:
        return Tape(graph, inputs, active, self._rules).parts(seeds)

    def _by_rule(self, node: Node, definition: Compute | Scan | Scatter, seeds: Gradients) -> Iterator[Part]:
        def padding(producer: Node) -> Compute | None:
            is_reduced = isinstance(definition, Compute) and definition.reducer and producer in self._nodes
            source = producer.definition
            return source if is_reduced and isinstance(source, Compute) and source.is_padding else None

        paddings = tuple(padding(tensor.node) for tensor in node.inputs)
        active = tuple(tensor in self._active for tensor in node.inputs)
        graph, positions = self._rules(definition, active, paddings)
        copies = dict(zip(graph.inputs, (*node.inputs, node.output, *filter(None, seeds)), strict=True))
        for step in graph.nodes:
            copies[step.output] = emit(step.definition, [copies[tensor] for tensor in step.inputs]).output
        for part, position in zip(graph.outputs, positions, strict=True):
            tensor = node.inputs[position]
            if paddings[position] is not None:
                tensor = tensor.node.inputs[0]
            yield tensor, copies[part]

    def _branch(self, node: Node, branch: Branch, seeds: Gradients) -> Iterable[Part]:
        """Differentiates a branch by running again the arm that ran."""
        flag, *captured = node.inputs
        wanted = [tensor for tensor in dict.fromkeys(captured) if tensor in self._active]
        split = len(branch.then.inputs)
        gradients = control.branch(
            flag[()],
            lambda: Tape(branch.then, captured[:split], wanted, self._rules).backward(seeds),
            lambda: Tape(branch.otherwise, captured[split:], wanted, self._rules).backward(seeds),
        )
        return zip(wanted, gradients, strict=True)


def _holds_floats(tensor: Tensor) -> bool:
    return any(dtype.is_float for dtype in tensor.dtype.fields or [tensor.dtype])


def _append_parts(node: Node, append: Append, seed: Tensor) -> tuple[Tensor, Tensor]:
    """The kept rows of the seed go to the base, and the others to the tail."""
    base, tail = node.inputs
    axis, kept = append.axis, append.kept
    return (
        builder.compute(base.shape, lambda *i: scalar.where(i[axis] < kept, seed[i], 0)),
        builder.compute(tail.shape, lambda *i: seed[replaced(i, axis, i[axis] + kept)]),
    )


def pulled_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], seed: Tensor, rules: Rules) -> list[Tensor]:
    """Returns the gradient of each input of a function, given that of its result. An input given twice gets two."""
    distinct = [_copy_of(x) if x in inputs[:position] else x for position, x in enumerate(inputs)]
    with builder.scope() as scope:
        parameters = tuple(builder.placeholder("primal", x.shape, x.dtype) for x in distinct)
        result = function(*parameters)
    tape = Tape(Graph(parameters, (result,), tuple(scope.effects)), distinct, distinct, rules)
    return tape.backward([cast(seed, result.dtype)])


def _copy_of(x: Tensor) -> Tensor:
    return builder.compute(x.shape, lambda *i: x[i])
