"""The gradient of a loop: each step is run again, from the last to the first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from tilewright.ir import builder, control, scalar
from tilewright.ir.builder import compute, emit, reduce_axis, scatter, total
from tilewright.ir.definitions import Compute, Loop, Scatter, axes_of
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, Size, symbols_in
from tilewright.ir.graph import Graph, Node, Tensor, Type
from tilewright.ir.indexing import typical
from tilewright.ir.instantiate import as_shape, with_fresh_symbols
from tilewright.ir.loops import Buffer
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.autodiff.sums import Gradients, Part, added, is_zeros, zeros

# From a graph, its inputs, those that get gradients and the outputs' gradients, to the parts of each gradient.
Differentiate = Callable[[Graph, Sequence[Tensor], Sequence[Tensor], Gradients], list[list[Tensor]]]


def taped(loop: Loop) -> Loop:
    """The loop, also stacking the number of each iteration and, if they keep their sizes, the values it starts with."""
    body, stacks = loop.body, loop.results[loop.carried :]
    fresh = [] if stacks else [builder.fresh_symbol()]
    steps, kept = stacks[0].shape[0] if stacks else fresh[0], body.inputs[: _kept_count(loop)]
    return replace(
        loop,
        body=Graph(body.inputs, (*body.outputs, *kept), body.effects),
        results=(*loop.results, *(Type((steps, *tensor.shape), tensor.dtype) for tensor in kept)),
        fresh=(*loop.fresh, *fresh),
    )


def loop_parts(
    node: Node, loop: Loop, seeds: Gradients, active: Collection[Tensor], differentiate: Differentiate
) -> Iterator[Part]:
    """For a loop that is `taped`."""
    count = loop.carried
    initial, captured, history = (
        node.inputs[2 : 2 + count],
        node.inputs[2 + count :],
        node.outputs[-_kept_count(loop) :],
    )
    floats = [n for n, tensor in enumerate(initial) if tensor.dtype.is_float]
    wanted, steps = [t for t in dict.fromkeys(captured) if t in active], history[0].shape[0]
    known = set(symbols_in(size for tensor in node.inputs for size in tensor.shape))
    deferred: list[Part] = []
    kept: list[Tensor] = []

    def step(turn: Tensor, carried: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        at = steps - 1 - scalar.cast(turn[()], INDEX)
        iteration, *state = (_row(stack, at) for stack in history)
        body = loop.body
        if len(state) < count:
            body, state = _replayed(node, loop, iteration)
        following = dict(zip(floats, carried, strict=False))
        given = [None, *map(following.get, range(count)), *(seed and _row(seed, at) for seed in seeds[count:])]
        found = differentiate(body, [iteration, *state, *captured], [*(state[n] for n in floats), *wanted], given)
        updated = [added(parts, state[n].type) for n, parts in zip(floats, found, strict=False)]
        deferred.clear()
        for tensor, so_far, parts in zip(wanted, carried[len(floats) :], found[len(floats) :], strict=True):
            later = [part for part in parts if _is_better_deferred(part.node, captured, known)]
            deferred.extend((tensor, part) for part in later)
            updated.append(added([so_far, *(part for part in parts if part not in later)], tensor.type))
        kept[:] = dict.fromkeys(t for _, part in deferred for t in _varying(part.node, captured))
        return TRUE, updated, kept

    start = [seeds[n] or zeros(node.outputs[n].type) for n in floats] + [zeros(tensor.type) for tensor in wanted]
    totals, stacks = control.loop(steps, TRUE, start, step)
    for tensor, part in zip([*(initial[n] for n in floats), *wanted], totals, strict=True):
        if tensor in active:
            yield tensor, as_shape(part, tensor.shape)
    for tensor, part in deferred:
        yield tensor, _over_all_steps(part.node, dict(zip(kept, stacks, strict=True)), steps)


def _kept_count(loop: Loop) -> int:
    sizes = symbols_in(size for kind in loop.results[: loop.carried] for size in kind.shape)
    return 1 + loop.carried * set(loop.fresh).isdisjoint(sizes)


def _replayed(node: Node, loop: Loop, iteration: Tensor) -> tuple[Graph, list[Tensor]]:
    """The values that an iteration starts with, from running all those before it, and a body in their sizes."""
    loop = with_fresh_symbols(loop)
    body, results = loop.body, loop.results[: loop.carried]
    sizes = symbols_in(size for kind in results for size in kind.shape)
    unstacked = Graph(body.inputs, body.outputs[: 1 + loop.carried], body.effects)
    replay = Loop(unstacked, loop.carried, results, tuple(size for size in loop.fresh if size in sizes))
    return body, list(emit(replay, [iteration, *node.inputs[1:]]).outputs)


def _is_better_deferred(node: Node, captured: Sequence[Tensor], known: set[Expr]) -> bool:
    """Whether a step's part of a gradient is much larger than what it is made from, as for one row of a sequence."""
    if not known.issuperset(node.symbols):
        return False
    match node.definition:
        case Compute(reducer=reducer) if reducer in (SUM, None):
            return 2 * sum(typical(tensor.size) for tensor in _varying(node, captured)) < typical(node.output.size)
        case Scatter(reducer=reducer) if reducer is SUM:
            return is_zeros(node.inputs[0])
    return False


def _varying(node: Node, captured: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in node.inputs[isinstance(node.definition, Scatter) :] if tensor not in captured]


def _over_all_steps(node: Node, stacks: dict[Tensor, Tensor], steps: Size) -> Tensor:
    """The sum of a node's results, given the stacks of those of its inputs that vary."""
    definition, step = node.definition, reduce_axis(steps)
    assert isinstance(definition, Compute | Scatter)
    inputs = dict(zip(definition.operands, node.inputs, strict=True))

    def read(source: Buffer, at: list[Expr]) -> Expr:
        tensor = inputs[source]
        return stacks[tensor][[step, *at]] if tensor in stacks else tensor[at]

    opened = Rewriter(read=read)
    if isinstance(definition, Compute):
        over = [step, *(axis for axis in definition.reduce_axes if not axis.is_const)]
        return compute(definition.shape, lambda *_: total(opened(definition.body), over))

    def update(*at: Expr) -> tuple[list[Expr], Expr, Expr]:
        rename = renaming([step, *axes_of(definition.domain)], at)
        value, condition, *indices = (
            rename(opened(e)) for e in (definition.value, definition.condition, *definition.indices)
        )
        return indices, value, condition

    return scatter(zeros(node.output.type), (steps, *definition.domain), update, SUM)


def _row(stack: Tensor, at: Expr) -> Tensor:
    return compute(stack.shape[1:], lambda *i: stack[[at, *i]])
