"""Picks the layers to leave in float32: those that cause much of a model's error, and take little of its time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir.cost import operations
from tilewright.ir.definitions import Compute
from tilewright.ir.graph import Node
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.passes.quantize.layers import Layer

MAX_GROUPS = 64  # each takes a few runs of the whole model to measure
MAX_FLOAT32_SHARE = 0.05  # of the cost of all the layers
MIN_SENSITIVITY = 3  # a group's share of the squared error, over its share of the cost
OPERATIONS_PER_WEIGHT = 32  # the cost of fetching a weight from memory


def in_groups(layers: Sequence[Layer]) -> list[Sequence[Layer]]:
    """Cuts the layers into at most `MAX_GROUPS` runs of neighbours."""
    size = max(ceil_div(len(layers), MAX_GROUPS), 1)
    return [layers[first : first + size] for first in range(0, len(layers), size)]


def sensitive_layers(groups: Sequence[Sequence[Layer]], measure: Callable[[], Sequence[float]]) -> set[Node]:
    """Returns the layers to leave in float32, taking first the groups with the most error for their cost.

    `measure` returns the error in the outputs when each group alone is rounded. Independent errors add as squares.
    """
    costs = [sum(map(_cost, group)) for group in groups]
    budget = MAX_FLOAT32_SHARE * sum(costs)
    if not any(cost <= budget for cost in costs):
        return set()
    squared_errors = [min(1.0, error) ** 2 for error in measure()]  # In this order, `min` turns a NaN into 1.
    min_error_per_cost = MIN_SENSITIVITY * sum(squared_errors) / sum(costs)
    sensitive: set[Node] = set()
    for i in sorted(range(len(groups)), key=lambda i: -squared_errors[i] / costs[i]):
        if squared_errors[i] > min_error_per_cost * costs[i] and costs[i] <= budget:
            budget -= costs[i]
            sensitive.update(layer.node for layer in groups[i])
    return sensitive


def _cost(layer: Layer) -> int:
    """Estimates a layer's time, in operations. It is never zero, as errors are divided by it."""
    contraction = layer.node.definition
    assert isinstance(contraction, Compute)
    weight_count = typical(contraction.operands[layer.weights_position].size)
    return 1 + typical(operations(contraction)) + OPERATIONS_PER_WEIGHT * weight_count
