"""How a pure graph draws new random values on each run.

A random operator is a hash of a key and of each element's position. Its key comes from two things:

- The *random state*, two integers that the runtime supplies for each run: the model's seed, and the run's number.
  The body of a loop sees a state with the trip's number mixed in.
- A *stream*, a number that tells this operator from every other in the program.

So no pass can freeze a draw, while one that repeats it within a run, as a gradient does, gets the same values.

The state takes three forms in turn. While a model is imported it is a placeholder, which nested graphs capture like any
outer tensor. In a `Program` it is a `RandomState` node, so that the graph has only the inputs that its user knows.
`with_state_fed` makes it the last input, just before the graph is compiled.
"""

from __future__ import annotations

import collections
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Loop
from tilewright.ir.dtypes import UINT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Constant, Graph, Input, Node, Tensor, Type, next_serial, transform
from tilewright.ir.weights import Supplied, captures, constants_in, with_inputs_stored, with_parameters

SEED, RUN = range(2)  # the elements of the state
_STATE_TYPE = Type((2,), UINT64)
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class RandomState(Supplied):
    """The random state of the run."""

    @property
    def types(self) -> tuple[Type, ...]:
        return (_STATE_TYPE,)


@dataclass(frozen=True)
class Stream(Supplied):
    """A number for one use of a random operator. The uses with one name count up from `first`, in order of `serial`.

    Numbering by name keeps a node's values the same when others are cut from the graph, as in its gradient.
    """

    name: str
    first: int
    serial: int

    @property
    def types(self) -> tuple[Type, ...]:
        return (Type((), UINT64),)


class _StateInput(Input):
    """The input that no user sees."""


_PLACEHOLDER = Node(Input("random state", _STATE_TYPE), ()).output


def hashed(key: Expr, counter: Expr) -> Expr:
    """The output of SplitMix64 at some position of the sequence that starts from `key`."""
    z = (scalar.cast(counter, UINT64) + 1) * _GOLDEN_RATIO + key
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


def new_key(own_seed: int | None) -> Tensor:
    """The key for the operator that is being imported. A seed of its own takes the place of the model's."""
    origins = builder.current_scope().origins
    name = origins[-1].name if origins else ""
    if own_seed is None:
        seed = _PLACEHOLDER[SEED]
        stream = Stream(name, zlib.crc32(name.encode(errors="replace")) << 32, next_serial())
    else:
        # Nodes with equal seeds draw alike, as in other engines, but not one node of a function in two calls.
        seed = scalar.const(own_seed, UINT64)
        stream = Stream(name.rpartition("/")[2], 0, next_serial())
    number = builder.emit(stream, ()).output
    start = hashed(scalar.const(0, UINT64), seed)
    return builder.compute((), lambda: hashed(hashed(start, number[()]), _PLACEHOLDER[RUN]))


def with_state_closed(graph: Graph) -> Graph:
    """A graph that has just been built, with a `RandomState` for the placeholder and its loops' trips mixed in."""
    if not any(_PLACEHOLDER in node.inputs for node in graph.nodes):
        return graph
    opened = Graph((*graph.inputs, _PLACEHOLDER), graph.outputs, graph.effects)
    closed = _with_state_replaced(opened, _PLACEHOLDER, Node(RandomState(), ()).output)
    return Graph(graph.inputs, closed.outputs, closed.effects)


def opened_for_call(graph: Graph, is_imported: bool) -> tuple[Graph, list[Tensor]]:
    """The graph with its state and streams as more inputs, and arguments for those with which it draws anew.

    `is_imported` says that the call is part of a model that is being imported, and so may be in one of its loops.
    """
    streams = _streams_in(graph)
    if not streams:
        return graph, []
    state = _PLACEHOLDER if is_imported else Node(RandomState(), ()).output
    fresh = [Node(replace(stream, serial=next_serial()), ()).output for stream in streams]
    return _opened(graph, streams), [*fresh, state]


def with_state_fed(graph: Graph) -> Graph:
    """The graph with its streams numbered, and with the state as its last input if it draws at all."""
    streams = _streams_in(graph)
    if not streams:
        return graph
    opened, uses = _opened(graph, streams), collections.Counter[tuple[str, int]]()
    numbers = {}
    for stream, parameter in zip(streams, opened.inputs[len(graph.inputs) :], strict=False):
        number = stream.first + uses[stream.name, stream.first]
        numbers[parameter] = builder.constant(np.uint64(number))
        uses[stream.name, stream.first] += 1
    return with_inputs_stored(opened, numbers)


def takes_state(graph: Graph) -> bool:
    """Whether `with_state_fed` gave a graph the hidden input."""
    return bool(graph.inputs) and isinstance(graph.inputs[-1].node.definition, _StateInput)


def _streams_in(graph: Graph) -> list[Stream]:
    streams = [definition for definition in constants_in(graph) if isinstance(definition, Stream)]
    return sorted(streams, key=lambda stream: stream.serial)


def _opened(graph: Graph, streams: Sequence[Stream]) -> Graph:
    """The graph with an input for each stream, and last one for the state."""
    parameters: dict[Supplied, Input] = {stream: Input("stream", stream.types[0]) for stream in streams}
    parameters[RandomState()] = _StateInput("random state", _STATE_TYPE)
    return with_parameters(graph, parameters.items())


def _with_state_replaced(graph: Graph, old: Tensor, new: Tensor) -> Graph:
    """The graph reading `new` for its input `old`. Each loop that captures the state gets one for each trip."""

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.definition, Constant):
            return node.outputs  # programs know their weights by identity
        if old not in inputs:
            return None
        regions = []
        for region, captured in captures(node.definition, inputs):
            if old in captured:
                parameter = region.inputs[captured.index(old) - len(captured)]
                is_loop = isinstance(node.definition, Loop)
                inner = _for_trip(parameter, region.inputs[0]) if is_loop else parameter
                region = _with_state_replaced(region, parameter, inner)
            regions.append(region)
        given = [new if tensor is old else tensor for tensor in inputs]
        return Node(node.definition.with_regions(regions), given, node.origins).outputs

    return transform(graph, visit)


def _for_trip(state: Tensor, trip: Tensor) -> Tensor:
    """The state for one trip of a loop. The seed stays, as an operator with a seed of its own does not read it."""
    run = hashed(hashed(scalar.const(0, UINT64), state[RUN]), trip[()])
    return builder.compute(state.shape, lambda i: scalar.where(scalar.eq(i, RUN), run, state[SEED]))
