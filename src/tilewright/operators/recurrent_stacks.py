"""Stacks of recurrent layers, as PyTorch and MXNet both define them. Data is [steps, batch, features]."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.operators.activations import relu, sigmoid
from tilewright.operators.joining import concat, stack
from tilewright.operators.recurrent import Cell, GruCell, Linear, LstmCell, PlainCell, recur
from tilewright.operators.views import slice_at, split

# For each kind of cell, where each of its gates lies in the frameworks' weights.
GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


def run_stack(
    kind: str, x: Tensor, linears: Sequence[Linear], initial: Sequence[Tensor], directions: int
) -> list[Tensor]:
    """The last layer's output, then the final states.

    There is a cell for each direction of each layer. Each has two `linears`, for its input and for its state, and a row
    in each of the states, which are [cells, batch, hidden].
    """
    finals = []
    for first in range(0, len(linears) // 2, directions):
        outputs = []
        for n in range(first, first + directions):
            projection, recurrence = (_in_our_order(linear, GATES[kind]) for linear in linears[2 * n : 2 * n + 2])
            states = [slice_at(state, 0, n) for state in initial]
            output, *last = recur(x, projection, _cell(kind, recurrence), states, None, n > first)
            outputs.append(output)
            finals.append(last)
        x = concat(outputs, -1)
    return [x, *(stack(rows, 0) for rows in zip(*finals, strict=True))]


def _in_our_order(linear: Linear, places: Sequence[int]) -> Linear:
    def reordered(x: Tensor) -> Tensor:
        gates = split(x, 0, [x.shape[0] // len(places)] * len(places))
        return concat([gates[place] for place in places], 0)

    return Linear(reordered(linear.weights), linear.bias and reordered(linear.bias))


def _cell(kind: str, recurrence: Linear) -> Cell:
    if kind == "lstm":
        return LstmCell(recurrence, sigmoid, scalar.tanh, scalar.tanh)
    if kind == "gru":
        return GruCell(recurrence, sigmoid, scalar.tanh, reset_last=True)
    return PlainCell(recurrence, scalar.tanh if kind == "rnn_tanh" else relu)
