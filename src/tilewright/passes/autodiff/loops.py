"""The gradient of a loop: each iteration is run again and differentiated, from the last to the first.

    forwards:     h = f(h, w)                             and stack the h that each iteration starts with
    backwards:    dh, part = gradient of f(stack[t], w)   and dw += part

Where a part of dw is far larger than what it is made from, as an outer product is, the backward loop stacks those
factors instead, and one contraction after it sums over all the iterations.
"""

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

_FIRST_CARRIED = 2  # a loop node's inputs are its trip count, its condition, the carried values and the captured ones
MIN_DEFERRED_RATIO = 2  # of the size of a part to that of its factors, for it to be computed after the loop


def taped(loop: Loop) -> Loop:
    """Returns the loop with more results: stacks of the iteration numbers and, if their sizes hold, the states."""
    body = loop.body
    stacks = loop.results[loop.carried :]
    fresh = [] if stacks else [builder.fresh_symbol()]
    iterations = stacks[0].shape[0] if stacks else fresh[0]
    kept = body.inputs[: _taped_count(loop)]
    return replace(
        loop,
        body=Graph(body.inputs, (*body.outputs, *kept), body.effects),
        results=(*loop.results, *(Type((iterations, *tensor.shape), tensor.dtype) for tensor in kept)),
        fresh=(*loop.fresh, *fresh),
    )


def loop_parts(
    node: Node, loop: Loop, seeds: Gradients, active: Collection[Tensor], differentiate: Differentiate
) -> Iterator[Part]:
    """Yields the parts of the gradients of a loop's active inputs. The loop must be `taped`."""
    count = loop.carried
    initial = node.inputs[_FIRST_CARRIED : _FIRST_CARRIED + count]
    captured = node.inputs[_FIRST_CARRIED + count :]
    history = node.outputs[-_taped_count(loop) :]
    iterations = history[0].shape[0]
    float_positions = [i for i, tensor in enumerate(initial) if tensor.dtype.is_float]
    float_count = len(float_positions)
    wanted = [tensor for tensor in dict.fromkeys(captured) if tensor in active]
    outer_symbols = set(symbols_in(size for tensor in node.inputs for size in tensor.shape))
    # The body may be traced several times. These two hold what its last trace found.
    deferred: list[Part] = []
    factors: list[Tensor] = []

    def backward_body(trip: Tensor, carried: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        """It carries the gradients of the float states, and then the running sums for the `wanted` tensors."""
        at = iterations - 1 - scalar.cast(trip[()], INDEX)
        iteration, *state = (_row(stack, at) for stack in history)
        body = loop.body
        if len(state) < count:
            body, state = _replayed(node, loop, iteration)
        state_seeds = dict(zip(float_positions, carried[:float_count], strict=True))
        stack_seeds = [None if seed is None else _row(seed, at) for seed in seeds[count:]]
        body_seeds = [None, *map(state_seeds.get, range(count)), *stack_seeds]  # The first is for the condition.
        float_state = [state[i] for i in float_positions]
        all_parts = differentiate(body, [iteration, *state, *captured], [*float_state, *wanted], body_seeds)
        updated = [added(parts, x.type) for x, parts in zip(float_state, all_parts[:float_count], strict=True)]
        deferred.clear()
        for tensor, so_far, parts in zip(wanted, carried[float_count:], all_parts[float_count:], strict=True):
            later = [part for part in parts if _is_better_deferred(part.node, captured, outer_symbols)]
            deferred.extend((tensor, part) for part in later)
            updated.append(added([so_far, *(part for part in parts if part not in later)], tensor.type))
        factors[:] = dict.fromkeys(factor for _, part in deferred for factor in _varying(part.node, captured))
        return TRUE, updated, factors

    start = [seeds[i] or zeros(node.outputs[i].type) for i in float_positions]
    start += [zeros(tensor.type) for tensor in wanted]
    totals, stacks = control.loop(iterations, TRUE, start, backward_body)
    for tensor, part in zip([*(initial[i] for i in float_positions), *wanted], totals, strict=True):
        if tensor in active:
            yield tensor, as_shape(part, tensor.shape)
    for tensor, part in deferred:
        yield tensor, _over_all_iterations(part.node, dict(zip(factors, stacks, strict=True)), iterations)


def _taped_count(loop: Loop) -> int:
    """Counts the body's inputs to stack: the iteration number, and the carried values unless their sizes change."""
    sizes = symbols_in(size for result in loop.results[: loop.carried] for size in result.shape)
    return 1 + loop.carried if set(loop.fresh).isdisjoint(sizes) else 1


def _replayed(node: Node, loop: Loop, iteration: Tensor) -> tuple[Graph, list[Tensor]]:
    """Runs all the earlier iterations again. Returns a body in the sizes of the state they leave, and that state."""
    loop = with_fresh_symbols(loop)
    body = loop.body
    results = loop.results[: loop.carried]
    sizes = symbols_in(size for result in results for size in result.shape)
    unstacked = Graph(body.inputs, body.outputs[: 1 + loop.carried], body.effects)
    replay = Loop(unstacked, loop.carried, results, tuple(size for size in loop.fresh if size in sizes))
    return body, list(emit(replay, [iteration, *node.inputs[1:]]).outputs)


def _is_better_deferred(node: Node, captured: Sequence[Tensor], outer_symbols: set[Expr]) -> bool:
    """Whether an iteration's part of a gradient is much larger than its factors, as for one row of a sequence."""
    if not outer_symbols.issuperset(node.symbols):
        return False
    match node.definition:
        case Compute(reducer=reducer) if reducer in (SUM, None):
            factor_size = sum(typical(tensor.size) for tensor in _varying(node, captured))
            return MIN_DEFERRED_RATIO * factor_size < typical(node.output.size)
        case Scatter(reducer=reducer) if reducer is SUM:
            return is_zeros(node.inputs[0])
    return False


def _varying(node: Node, captured: Sequence[Tensor]) -> list[Tensor]:
    """Returns the inputs of a node that differ between iterations, leaving out the zeros that a scatter adds to."""
    inputs = node.inputs[1:] if isinstance(node.definition, Scatter) else node.inputs
    return [tensor for tensor in inputs if tensor not in captured]


def _over_all_iterations(node: Node, stacks: dict[Tensor, Tensor], iterations: Size) -> Tensor:
    """Returns the sum of a node's results, given the stacks of those of its inputs that vary."""
    definition = node.definition
    iteration = reduce_axis(iterations)
    assert isinstance(definition, Compute | Scatter)
    inputs = dict(zip(definition.operands, node.inputs, strict=True))

    def read(source: Buffer, at: list[Expr]) -> Expr:
        tensor = inputs[source]
        return stacks[tensor][[iteration, *at]] if tensor in stacks else tensor[at]

    opened = Rewriter(read=read)
    if isinstance(definition, Compute):
        over = [iteration, *(axis for axis in definition.reduce_axes if not axis.is_const)]
        return compute(definition.shape, lambda *_: total(opened(definition.body), over))

    def update(*at: Expr) -> tuple[list[Expr], Expr, Expr]:
        rename = renaming([iteration, *axes_of(definition.domain)], at)
        value, condition = rename(opened(definition.value)), rename(opened(definition.condition))
        return [rename(opened(i)) for i in definition.indices], value, condition

    return scatter(zeros(node.output.type), (iterations, *definition.domain), update, SUM)


def _row(stack: Tensor, at: Expr) -> Tensor:
    return compute(stack.shape[1:], lambda *i: stack[[at, *i]])
