"""State: inputs that the runtime keeps between calls, each replaced by an output when a call succeeds.

The graph stays pure. A `Program` first only pairs some of its inputs and outputs by name. `passes/state/` then takes
those out of its ports: each such input becomes a `StateInput`, and their new values are the graph's last outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tilewright.ir.expr import Shape
from tilewright.ir.graph import Definition, Graph, Input, Tensor, Type

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class StatePair:
    input: str
    output: str
    initial: np.ndarray | None = None  # zeros if there is none


@dataclass(frozen=True, eq=False)
class StateInput(Input):
    """Its type is that of the tensor as it is stored: with the axis that grows moved to the front."""

    moved_axis: int
    start: Shape  # its sizes in a new state, from those of the first call's feeds
    initial: np.ndarray | None

    def declared(self, stored: Sequence[T]) -> tuple[T, ...]:
        """Puts what is given for each stored axis in the order of the model's own axes."""
        after = self.moved_axis + 1
        return (*stored[1:after], *stored[:1], *stored[after:])


@dataclass(frozen=True)
class Preserve(Definition):
    """Its first input unchanged, with notice that a scatter is to overwrite some rows, so that a failure can undo that.

    The second input has the offset in bytes of each row, or -1 for none.
    """

    type: Type
    row_bytes: Shape  # the factors of a row's size

    @property
    def types(self) -> tuple[Type, ...]:
        return (self.type,)


def state_inputs(graph: Graph) -> dict[Tensor, StateInput]:
    return {t: definition for t in graph.inputs if isinstance(definition := t.node.definition, StateInput)}
