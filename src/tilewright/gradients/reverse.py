"""Runs a graph forwards, and then its gradients backwards, in the graph that is being built."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.gradients.reads import zeros
from tilewright.gradients.rules import Rule, is_padding
from tilewright.ir import builder, control, scalar
from tilewright.ir.builder import compute, emit
from tilewright.ir.definitions import Branch, Compute, Loop, Scatter
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, symbols_in
from tilewright.ir.graph import Graph, Node, Tensor, Type
from tilewright.ir.instantiate import as_shape

MAX_TERMS = 8  # of one sum

Rules = Callable[..., Rule]  # `rule_of`, remembered so that equal layers share one
Gradients = Sequence[Tensor | None]  # None for zeros
Parts = Iterator[tuple[Tensor, Tensor]]  # each a tensor, and a part of its gradient


class Tape:
    """A copy of a graph on some tensors, of which the `active` ones are to get gradients."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], active: Sequence[Tensor], rules: Rules) -> None:
        self._wanted, self._active, self._rules = list(active), set(active), rules
        self._nodes: dict[Node, None] = {}
        copies = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands, definition = [copies[tensor] for tensor in node.inputs], node.definition
            is_active = not self._active.isdisjoint(operands)
            with builder.originating(*node.origins):
                made = emit(_taped(definition) if is_active and isinstance(definition, Loop) else definition, operands)
            copies.update(zip(node.outputs, made.outputs, strict=False))
            if is_active:
                self._nodes[made] = None
                self._active.update(tensor for tensor in made.outputs if tensor.dtype.is_float)
        self.outputs = [copies[tensor] for tensor in graph.outputs]

    def backward(self, seeds: Gradients) -> list[Tensor]:
        """The gradient of each active input, given those of the outputs."""
        parts: dict[Tensor, list[Tensor]] = {}
        for output, seed in zip(self.outputs, seeds, strict=True):
            if seed is not None and output in self._active:
                parts.setdefault(output, []).append(as_shape(seed, output.shape))
        for node in reversed(self._nodes):
            with builder.originating(*node.origins):
                given = [_total(parts.pop(tensor)) if tensor in parts else None for tensor in node.outputs]
                for tensor, part in self._parts(node, given) if any(given) else ():
                    parts.setdefault(tensor, []).append(part)
        return [_total(parts[tensor]) if tensor in parts else zeros(tensor.type) for tensor in self._wanted]

    def _parts(self, node: Node, seeds: Gradients) -> Parts:
        match definition := node.definition:
            case Compute() | Scatter():
                return self._by_rule(node, definition, seeds)
            case Branch():
                return self._branch(node, definition, seeds)
            case Loop():
                return self._loop(node, definition, seeds)
        raise UnsupportedError(f"{_named(node)} is sequential work, which has no gradient")

    def _by_rule(self, node: Node, definition: Compute | Scatter, seeds: Gradients) -> Parts:
        is_reduction = isinstance(definition, Compute) and definition.combiner is not None
        paddings = tuple(
            t.node.definition if is_reduction and t.node in self._nodes and is_padding(t.node.definition) else None
            for t in node.inputs
        )
        graph, positions = self._rules(definition, tuple(t in self._active for t in node.inputs), paddings)
        copies = dict(zip(graph.inputs, (*node.inputs, node.output, *filter(None, seeds)), strict=True))
        for step in graph.nodes:
            copies[step.output] = emit(step.definition, [copies[tensor] for tensor in step.inputs]).output
        for part, position in zip(graph.outputs, positions, strict=True):
            tensor = node.inputs[position]
            yield tensor.node.inputs[0] if paddings[position] else tensor, copies[part]

    def _branch(self, node: Node, branch: Branch, seeds: Gradients) -> Parts:
        """The arm that ran is run again."""
        flag, *captured = node.inputs
        wanted, split = [t for t in dict.fromkeys(captured) if t in self._active], len(branch.then.inputs)
        found = control.branch(
            flag[()],
            lambda: Tape(branch.then, captured[:split], wanted, self._rules).backward(seeds),
            lambda: Tape(branch.otherwise, captured[split:], wanted, self._rules).backward(seeds),
        )
        return zip(wanted, found, strict=True)

    def _loop(self, node: Node, loop: Loop, seeds: Gradients) -> Parts:
        """Each step is run again, from the last to the first, on the values that `_taped` kept."""
        count = loop.carried
        if _changes_size(loop):
            raise UnsupportedError(f"{_named(node)} changes the size of a value that it carries, so it has no gradient")
        initial, captured, history = node.inputs[2 : 2 + count], node.inputs[2 + count :], node.outputs[-count - 1 :]
        floats = [n for n, tensor in enumerate(initial) if tensor.dtype.is_float]
        wanted, steps = [t for t in dict.fromkeys(captured) if t in self._active], history[0].shape[0]

        def step(turn: Tensor, carried: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
            at = steps - 1 - scalar.cast(turn[()], INDEX)
            iteration, *state = (_row(stack, at) for stack in history)
            tape = Tape(loop.body, [iteration, *state, *captured], [*(state[n] for n in floats), *wanted], self._rules)
            following = dict(zip(floats, carried, strict=False))
            stacked = [seed and _row(seed, at) for seed in seeds[count:]]
            found = tape.backward([None, *map(following.get, range(count)), *stacked])
            sums = [_total(pair) for pair in zip(carried[len(floats) :], found[len(floats) :], strict=True)]
            return TRUE, [*found[: len(floats)], *sums], []

        start = [seeds[n] or zeros(initial[n].type) for n in floats] + [zeros(tensor.type) for tensor in wanted]
        targets = [*(initial[n] for n in floats), *wanted]
        found = zip(targets, control.loop(steps, TRUE, start, step)[0], strict=True)
        return ((tensor, as_shape(part, tensor.shape)) for tensor, part in found if tensor in self._active)


def _taped(loop: Loop) -> Loop:
    """The loop, also stacking the number of each iteration and the values that it starts with."""
    if _changes_size(loop):
        return loop
    body, stacks = loop.body, loop.results[loop.carried :]
    fresh = [] if stacks else [builder.fresh_symbol()]
    steps, kept = stacks[0].shape[0] if stacks else fresh[0], body.inputs[: 1 + loop.carried]
    return replace(
        loop,
        body=Graph(body.inputs, (*body.outputs, *kept), body.effects),
        results=(*loop.results, *(Type((steps, *tensor.shape), tensor.dtype) for tensor in kept)),
        fresh=(*loop.fresh, *fresh),
    )


def _changes_size(loop: Loop) -> bool:
    return any(not set(loop.fresh).isdisjoint(symbols_in(kind.shape)) for kind in loop.results[: loop.carried])


def _row(stack: Tensor, at: Expr) -> Tensor:
    return compute(stack.shape[1:], lambda *i: stack[[at, *i]])


def _total(parts: Sequence[Tensor]) -> Tensor:
    while len(parts) > 1:
        parts = [_sum(parts[n : n + MAX_TERMS]) for n in range(0, len(parts), MAX_TERMS)]
    return parts[0]


def _sum(parts: Sequence[Tensor]) -> Tensor:
    return compute(parts[0].shape, lambda *i: functools.reduce(operator.add, (part[i] for part in parts)))


def _named(node: Node) -> str:
    return ", ".join(map(str, node.origins)) or "a step of the graph"
