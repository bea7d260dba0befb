"""A graph together with the interface that its user sees."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Graph

# Ends the message of a check that guards a guess at a rank. The model may yet run if compiled for the sizes fed.
RANK_GUESSED = "which changes the rank of the result"


@dataclass(frozen=True)
class Port:
    """A named input or output, carried by one or more consecutive tensors of the graph.

    An optional starts with a bool scalar that says whether it is present. A sequence is two tensors: the elements of
    all its items in one vector, and their shapes as an int64 matrix with a row for each item. Where items differ in
    rank, the shorter rows end in -1.
    """

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # of an item, for a sequence; None if not even the rank is known
    sequence: bool = False
    optional: bool = False

    @property
    def tensor_count(self) -> int:
        return 1 + self.sequence + self.optional


@dataclass(frozen=True)
class Program:
    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    strings: tuple[str, ...] = ("",)  # the start of each run's string table


class NeedsFeeds(Exception):  # noqa: N818  (a request, not a fault)
    """A rank depends on what some inputs are fed, so the model must be specialised when they arrive."""

    def __init__(
        self, values: Iterable[str] = (), ranks: Iterable[str] = (), sizes: Iterable[tuple[str, int]] = ()
    ) -> None:
        super().__init__()
        self.values = tuple(values)
        self.ranks = tuple(ranks)
        self.sizes = tuple(sizes)  # each an input and one of its axes
