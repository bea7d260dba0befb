"""Picks the layers to leave in float32: those that cause much of a model's error, and take little of its time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir.cost import operations
from tilewright.ir.definitions import Compute
from tilewright.ir.graph import Node
from tilewright.ir.indexing import typical
from tilewright.passes.quantize.layers import Layer

MAX_GROUPS = 64  # each takes a few runs of the whole model to measure
MAX_SPARED = 0.05  # of all the layers' cost
MIN_GAIN = 3  # a group's share of the squared error, over its share of the cost
WEIGHT_COST = 32  # fetching one from memory, in operations


def in_groups(layers: Sequence[Layer]) -> list[Sequence[Layer]]:
    size = max(-(-len(layers) // MAX_GROUPS), 1)
    return [layers[first : first + size] for first in range(0, len(layers), size)]


def sensitive_layers(groups: Sequence[Sequence[Layer]], measure: Callable[[], Sequence[float]]) -> set[Node]:
    """`measure` gives the error in the outputs when each group alone is rounded. Independent errors add as squares."""
    costs = [sum(map(_cost, group)) for group in groups]
    room = MAX_SPARED * sum(costs)
    if not any(cost <= room for cost in costs):
        return set()
    squares = [min(1.0, error) ** 2 for error in measure()]  # which takes NaN for a total loss
    least = MIN_GAIN * sum(squares) / sum(costs)
    found: set[Node] = set()
    for n in sorted(range(len(groups)), key=lambda n: -squares[n] / costs[n]):
        if squares[n] > least * costs[n] and costs[n] <= room:
            room -= costs[n]
            found.update(layer.node for layer in groups[n])
    return found


def _cost(layer: Layer) -> int:
    product = layer.node.definition
    assert isinstance(product, Compute)
    return 1 + typical(operations(product)) + WEIGHT_COST * typical(product.operands[layer.weights].size)
