"""A graph together with the interface that its user sees."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.errors import UnsupportedError
from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Graph, Input, Node, Tensor
from tilewright.ir.random import with_state_closed
from tilewright.ir.state import StatePair
from tilewright.ir.weights import constants_in, with_constants_fed

# Ends the message of a check that guards a guess about sizes. The model may yet run if compiled for the sizes fed.
SIZES_GUESSED = "which takes code compiled for these sizes"


@dataclass(frozen=True)
class Port:
    """A named input or output, carried by one or more consecutive tensors of the graph.

    An optional starts with a bool scalar that says whether it is present. A sequence is two tensors: the elements of
    all its items in one vector, and their shapes as an int64 matrix with a row for each item. Where items differ in
    rank, the shorter rows end in -1.

    A map is two vectors: its keys, and its values. As an output it may have a matrix of values instead, and is then a
    list with a map for each row.
    """

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # of an item, for a sequence; None if not even the rank is known
    sequence: bool = False
    optional: bool = False
    key_dtype: DType | None = None  # of a map, whose `dtype` and `shape` are those of its values

    @property
    def tensor_count(self) -> int:
        return 1 + self.sequence + self.optional + (self.key_dtype is not None)


def dense_port(name: str, tensor: Tensor) -> Port:
    sizes = (
        size if isinstance(size, int) else size.name if size.op == "symbol" else str(size) for size in tensor.shape
    )
    return Port(name, tensor.dtype, tuple(sizes))


@dataclass(frozen=True)
class Program:
    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    strings: tuple[str, ...] = ("",)  # the start of each run's string table
    names: Mapping[Tensor, str] = field(default_factory=dict)  # that its user gave to tensors
    weights: Mapping[Tensor, str] = field(default_factory=dict)  # the constants that may be replaced, by name
    reduce_axes: Mapping[Tensor, tuple[str, ...]] = field(default_factory=dict)  # by the names of its user's axes
    defaults: tuple[str, ...] = ()  # the weights that may be fed to the compiled model
    state_pairs: tuple[StatePair, ...] = ()  # of the inputs and outputs, which compiling makes into state
    is_grouped: bool = False  # into kernels already, so that no pass is to run

    def __post_init__(self) -> None:
        """Ties up the one loose end that an importer may leave: the random state, if an operator drew from it."""
        object.__setattr__(self, "graph", with_state_closed(self.graph))

    def input_tensors(self) -> dict[str, Tensor]:
        """The inputs that are one tensor each, by name."""
        return _dense_tensors(self.inputs, self.graph.inputs)

    def output_tensors(self) -> dict[str, Tensor]:
        return _dense_tensors(self.outputs, self.graph.outputs)

    def used_weights(self) -> dict[str, Tensor]:
        """The weights that the graph reads or takes. Of several with one name, the later ones get a number."""
        found: dict[str, Tensor] = {}
        outermost = dict.fromkeys(t for node in self.graph.nodes for t in node.outputs if t in self.weights)
        nested = constants_in(self.graph) - {tensor.node.definition for tensor in outermost}
        others = (t for t, name in self.weights.items() if t.node.definition in nested or name in self.defaults)
        for tensor in dict.fromkeys([*outermost, *others]):
            stem = self.weights[tensor]
            names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
            found[next(name for name in names if name not in found)] = tensor
        return found

    def with_weights_fed(self, names: Sequence[str]) -> Program:
        """The program with these weights as its last inputs."""
        weights = self.used_weights()
        fed = {weights[name]: Node(Input(name, weights[name].type), ()).output for name in names}
        graph, ports = with_constants_fed(self.graph, fed), map(dense_port, names, fed)
        return replace(self, graph=graph, inputs=(*self.inputs, *ports))

    def require_plain(self, action: str) -> None:
        if any(port.tensor_count > 1 for port in self.inputs + self.outputs) or len(self.strings) > 1:
            raise UnsupportedError(f"a graph with sequences, maps, optionals or stored strings cannot be {action}")


def _dense_tensors(ports: Sequence[Port], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    starts = itertools.accumulate((port.tensor_count for port in ports), initial=0)
    return {port.name: tensors[start] for port, start in zip(ports, starts, strict=False) if port.tensor_count == 1}


class NeedsFeeds(Exception):  # noqa: N818  (a request, not a fault)
    """A rank depends on what some inputs are fed, so the model must be specialised when they arrive."""

    def __init__(
        self, values: Iterable[str] = (), ranks: Iterable[str] = (), sizes: Iterable[tuple[str, int]] = ()
    ) -> None:
        super().__init__()
        self.values = tuple(values)
        self.ranks = tuple(ranks)
        self.sizes = tuple(sizes)  # each an input and one of its axes
