"""Runs a graph forwards, and then its gradients backwards, in the graph that is being built."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from tilewright.errors import UnsupportedError
from tilewright.ir import builder, control, scalar
from tilewright.ir.builder import emit
from tilewright.ir.definitions import Append, Backward, Branch, Compute, Loop, Routine, Scatter
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.instantiate import as_shape
from tilewright.operators.elementwise import cast
from tilewright.operators.sizes import replaced
from tilewright.passes.autodiff.loops import loop_parts, taped
from tilewright.passes.autodiff.rules import GradientRule
from tilewright.passes.autodiff.sums import Gradients, Part, added

Rules = Callable[..., GradientRule]  # `rule_of`, remembered so that equal layers share one


class Tape:
    """A copy of a graph on some tensors, of which the `active` ones are to get gradients."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], active: Sequence[Tensor], rules: Rules) -> None:
        self._wanted, self._active, self._rules = list(active), set(active), rules
        self._nodes: dict[Node, None] = {}
        copies = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands, definition = [copies[tensor] for tensor in node.inputs], node.definition
            is_detached = isinstance(definition, Compute) and definition.is_detached
            is_active = not is_detached and not self._active.isdisjoint(operands)
            with builder.originating(*node.origins):
                made = emit(taped(definition) if is_active and isinstance(definition, Loop) else definition, operands)
            copies.update(zip(node.outputs, made.outputs, strict=False))
            if is_active:
                self._nodes[made] = None
                self._active.update(tensor for tensor in made.outputs if tensor.dtype.is_float)
        self.outputs = [copies[tensor] for tensor in graph.outputs]

    def backward(self, seeds: Gradients) -> list[Tensor]:
        """The gradient of each active input, given those of the outputs."""
        return [added(parts, tensor.type) for tensor, parts in zip(self._wanted, self.parts(seeds), strict=True)]

    def parts(self, seeds: Gradients) -> list[list[Tensor]]:
        """Like `backward`, with the sums left to do."""
        parts: dict[Tensor, list[Tensor]] = {}
        for output, seed in zip(self.outputs, seeds, strict=True):
            if seed is not None and output in self._active:
                parts.setdefault(output, []).append(as_shape(seed, output.shape))
        for node in reversed(self._nodes):
            with builder.originating(*node.origins):
                given = [added(parts.pop(tensor), tensor.type) if tensor in parts else None for tensor in node.outputs]
                for tensor, part in self._through(node, given) if any(given) else ():
                    parts.setdefault(tensor, []).append(part)
        return [parts.get(tensor, []) for tensor in self._wanted]

    def _through(self, node: Node, seeds: Gradients) -> Iterable[Part]:
        match definition := node.definition:
            case Compute() | Scatter():
                return self._by_rule(node, definition, seeds)
            case Append() if seeds[0]:
                parts = zip(node.inputs, _append_parts(node, definition, seeds[0]), strict=True)
                return [(t, part) for t, part in parts if t in self._active]
            case Branch():
                return self._branch(node, definition, seeds)
            case Loop():
                return loop_parts(node, definition, seeds, self._active, self._differentiate)
            case Routine() if definition.gradient and seeds[0]:
                like = functools.partial(pulled_back, inputs=node.inputs, seed=seeds[0], rules=self._rules)
                found = definition.gradient(Backward(node.inputs, node.output, seeds[0], like))
                return [(t, part) for t, part in zip(node.inputs, found, strict=True) if t in self._active]
        raise UnsupportedError(f"{', '.join(map(str, node.origins)) or 'a step of the graph'} has no gradient")

    def _differentiate(
        self, graph: Graph, inputs: Sequence[Tensor], active: Sequence[Tensor], seeds: Gradients
    ) -> list[list[Tensor]]:
        return Tape(graph, inputs, active, self._rules).parts(seeds)

    def _by_rule(self, node: Node, definition: Compute | Scatter, seeds: Gradients) -> Iterator[Part]:
        def padding(maker: Node) -> Compute | None:
            is_reduced = isinstance(definition, Compute) and definition.reducer and maker in self._nodes
            found = maker.definition
            return found if is_reduced and isinstance(found, Compute) and found.is_padding else None

        paddings = tuple(padding(tensor.node) for tensor in node.inputs)
        graph, positions = self._rules(definition, tuple(t in self._active for t in node.inputs), paddings)
        copies = dict(zip(graph.inputs, (*node.inputs, node.output, *filter(None, seeds)), strict=True))
        for step in graph.nodes:
            copies[step.output] = emit(step.definition, [copies[tensor] for tensor in step.inputs]).output
        for part, position in zip(graph.outputs, positions, strict=True):
            tensor = node.inputs[position]
            yield tensor.node.inputs[0] if paddings[position] else tensor, copies[part]

    def _branch(self, node: Node, branch: Branch, seeds: Gradients) -> Iterable[Part]:
        """The arm that ran is run again."""
        flag, *captured = node.inputs
        wanted, split = [t for t in dict.fromkeys(captured) if t in self._active], len(branch.then.inputs)
        found = control.branch(
            flag[()],
            lambda: Tape(branch.then, captured[:split], wanted, self._rules).backward(seeds),
            lambda: Tape(branch.otherwise, captured[split:], wanted, self._rules).backward(seeds),
        )
        return zip(wanted, found, strict=True)


def _append_parts(node: Node, append: Append, seed: Tensor) -> tuple[Tensor, Tensor]:
    """The kept rows of the seed go to the base, and the others to the tail."""
    (base, tail), axis, kept = node.inputs, append.axis, append.kept
    return (
        builder.compute(base.shape, lambda *i: scalar.where(i[axis] < kept, seed[i], 0)),
        builder.compute(tail.shape, lambda *i: seed[replaced(i, axis, i[axis] + kept)]),
    )


def pulled_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], seed: Tensor, rules: Rules) -> list[Tensor]:
    """The gradient of each input of a function, given that of its result. One that is given twice gets two."""
    apart = [builder.compute(x.shape, lambda *i, x=x: x[i]) if x in inputs[:n] else x for n, x in enumerate(inputs)]
    with builder.scope() as scope:
        parameters = tuple(builder.placeholder("primal", x.shape, x.dtype) for x in apart)
        result = function(*parameters)
    tape = Tape(Graph(parameters, (result,), tuple(scope.effects)), apart, apart, rules)
    return tape.backward([cast(seed, result.dtype)])
