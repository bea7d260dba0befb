"""Recurrent layers. Data is [steps, batch, features], and weights hold their gates one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import elementwise
from tilewright.operators.iteration import Track, scan
from tilewright.operators.sizes import same_size
from tilewright.operators.views import split

Activation = Callable[[Expr], Expr]


class Linear(NamedTuple):
    weights: Tensor  # [outputs, inputs]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        k = reduce_axis(same_size(x.shape[-1], self.weights.shape[1], "the features of the data and of the weights"))
        shape = (*x.shape[:-1], self.weights.shape[0])
        y = compute(shape, lambda *i: total(x[[*i[:-1], k]] * self.weights[i[-1], k], [k]))
        return y if self.bias is None else elementwise(scalar.add, y, self.bias)

    def split(self, lengths: Sequence[Size]) -> list[Linear]:
        biases = [None] * len(lengths) if self.bias is None else split(self.bias, 0, lengths)
        return list(map(Linear, split(self.weights, 0, lengths), biases))


class Cell(Protocol):
    def __call__(self, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        """The next states, each [batch, hidden], from one step's projected input. The first is also the output."""


@dataclass(frozen=True)
class PlainCell:
    recurrence: Linear
    activation: Activation

    def __call__(self, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return [elementwise(lambda a, b: self.activation(a + b), x, self.recurrence(states[0]))]


@dataclass(frozen=True)
class GruCell:
    """The gates are in the order update, reset, candidate."""

    recurrence: Linear
    gate: Activation
    candidate: Activation
    reset_last: bool  # whether the reset gate scales the state's product with the weights, or the state itself

    def __call__(self, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        (h,) = states
        size = h.shape[1]
        if self.reset_last:
            update, reset, recalled = split(self.recurrence(h), 1, [size] * 3)
        else:
            to_gates, to_candidate = self.recurrence.split([2 * size, size])
            update, reset = split(to_gates(h), 1, [size] * 2)
        x_update, x_reset, x_candidate = split(x, 1, [size] * 3)
        scaled = elementwise(lambda a, b, v: self.gate(a + b) * v, x_reset, reset, recalled if self.reset_last else h)
        recalled = scaled if self.reset_last else to_candidate(scaled)

        def blend(*i: Expr) -> Expr:
            kept = self.gate(x_update[i] + update[i])
            return (1 - kept) * self.candidate(x_candidate[i] + recalled[i]) + kept * h[i]

        return [compute(h.shape, blend)]


@dataclass(frozen=True)
class LstmCell:
    """The gates are in the order input, output, forget, candidate. The states are the output and the memory."""

    recurrence: Linear
    gate: Activation
    candidate: Activation
    output: Activation
    peepholes: Tensor | None = None  # for the first three gates
    coupled: bool = False  # whether it forgets as much as it takes in

    def __call__(self, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        h, c = states
        size, sums = h.shape[1], elementwise(scalar.add, x, self.recurrence(h))

        def gate(number: int, memory: Tensor, b: Expr, n: Expr) -> Expr:
            value = sums[b, number * size + n]
            if self.peepholes is not None:
                value = value + self.peepholes[number * size + n] * memory[b, n]
            return self.gate(value)

        def remember(b: Expr, n: Expr) -> Expr:
            taken = gate(0, c, b, n)
            kept = 1 - taken if self.coupled else gate(2, c, b, n)
            return kept * c[b, n] + taken * self.candidate(sums[b, 3 * size + n])

        memory = compute(c.shape, remember)
        return [compute(h.shape, lambda b, n: gate(1, memory, b, n) * self.output(memory[b, n])), memory]


def recur(
    x: Tensor, projection: Linear, cell: Cell, initial: Sequence[Tensor], lengths: Tensor | None, backward: bool
) -> list[Tensor]:
    """The output of every step, then the final states. Past an example's length, its outputs are zero."""
    inputs = [projection(x)] if lengths is None else [projection(x), _active_steps(lengths, x.shape[0])]

    def step(states: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        new = cell(slices[0], states)
        if lengths is None:
            return new, new[:1]
        held = [elementwise(scalar.where, slices[1], *pair) for pair in zip(new, states, strict=True)]
        return held, [elementwise(lambda active, h: scalar.where(active, h, 0), slices[1], new[0])]

    track = Track(0, backward)
    finals, outputs = scan(initial, inputs, step, [track] * len(inputs), [track])
    return [*outputs, *finals]


def _active_steps(lengths: Tensor, steps: Size) -> Tensor:
    def active(step: Expr, b: Expr, _: Expr) -> Expr:
        length = scalar.cast(lengths[b], INDEX)
        failure = scalar.fail("a sequence length is negative, or more than the number of steps", INDEX)
        return step < scalar.where(scalar.within(length, steps + 1), length, failure)

    return compute((steps, lengths.shape[0], 1), active)
