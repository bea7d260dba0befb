"""LSTMs on floats, whose weights may be quantised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.errors import UnsupportedError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.contractions import with_bias
from tilewright.frontends.tflite.operators.integer_lstm import IntegerLstmCell
from tilewright.frontends.tflite.operators.lstm_layout import (
    AUXILIARY_INPUT,
    BACKWARD,
    FORWARD,
    ONE_WAY,
    Gate,
    LstmLayout,
)
from tilewright.frontends.tflite.operators.products import dense_product
from tilewright.frontends.tflite.operators.sequences import (
    Cell,
    fused_activation,
    projection,
    run_both_ways,
    run_cell,
    times_weights,
)
from tilewright.frontends.tflite.quantized import dequantized
from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.operators.activations import sigmoid
from tilewright.operators.elementwise import elementwise
from tilewright.operators.joining import concat
from tilewright.operators.normalization import affine, standardize
from tilewright.operators.views import split

NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class _LstmCell:
    call: TfliteCall
    layout: LstmLayout

    @property
    def state_positions(self) -> Sequence[int]:
        return [self.layout.states, self.layout.states + 1]

    def project(self, x: Tensor, auxiliary: Tensor | None) -> Sequence[Tensor]:
        call, layout = self.call, self.layout
        return [
            projection(call, x, layout.input(gate), auxiliary, layout.auxiliary(call, gate))
            for gate in layout.gates(call)
        ]

    def step(self, states: Sequence[Tensor], projected: Sequence[Tensor]) -> Sequence[Tensor]:
        call, layout, (output, memory) = self.call, self.layout, states
        inputs, activation = dict(zip(layout.gates(call), projected, strict=True)), fused_activation(call)

        def gate(which: Gate, memory: Tensor) -> Tensor:
            sums = self._gate_sums(which, inputs[which], output, memory)
            return elementwise(activation if which is Gate.CELL else sigmoid, sums)

        kept = gate(Gate.FORGET, memory)
        taken = gate(Gate.INPUT, memory) if Gate.INPUT in inputs else elementwise(lambda v: 1 - v, kept)
        memory = elementwise(lambda f, c, i, g: f * c + i * g, kept, memory, taken, gate(Gate.CELL, memory))
        memory = _clipped(memory, call.option("cell_clip", 0.0))
        shown = elementwise(lambda o, c: o * activation(c), gate(Gate.OUTPUT, memory), memory)
        limit = call.option("proj_clip", 0.0)
        if (weights := call.optional_operand(layout.projection)) is None:
            return [shown, memory]
        projected_output = with_bias(times_weights(call, shown, weights), call.optional(layout.projection + 1))
        return [_clipped(projected_output, limit), memory]

    def _gate_sums(self, gate: Gate, from_input: Tensor, output: Tensor, memory: Tensor) -> Tensor:
        call, layout = self.call, self.layout
        recurrent = call.operand(layout.recurrent(gate))
        if call.option("diagonal_recurrent_tensors", False):
            recalled = elementwise(scalar.mul, output, dequantized(recurrent))
        else:
            recalled = times_weights(call, output, recurrent)
        sums = elementwise(scalar.add, from_input, recalled)
        if (peephole := layout.peephole(call, gate)) is not None:
            sums = elementwise(lambda s, w, c: s + w * c, sums, dequantized(call.operand(peephole)), memory)
        if (norm := layout.norm(call, gate)) is not None:
            sums = affine(standardize(sums, [1], NORM_EPSILON)[0], call[norm], None)
        return with_bias(sums, call[layout.bias(gate)])


def _clipped(x: Tensor, limit: float) -> Tensor:
    """A limit of zero means none."""
    return elementwise(lambda v: scalar.clamp(v, -limit, limit), x) if limit > 0 else x


@handles("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(call: TfliteCall) -> Tensor | list[Tensor]:
    if call.choice("kernel_type", {"FULL": False, "BASIC": True}, "FULL"):
        return _basic_lstm(call)
    cell: Cell = IntegerLstmCell(call) if call.info(0).is_quantized else _LstmCell(call, ONE_WAY)
    return run_cell(call, cell, call[0], None, time_major=call.kind == "LSTM" or call.option("time_major", False))


@handles("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: TfliteCall) -> list[Tensor]:
    return run_both_ways(
        call,
        (_LstmCell(call, FORWARD), _LstmCell(call, BACKWARD)),
        call.optional(AUXILIARY_INPUT),
        is_weighted=FORWARD.auxiliary(call, Gate.FORGET) is not None,
        time_major=call.option("time_major", True),
    )


def _basic_lstm(call: TfliteCall) -> list[Tensor]:
    """The first converter's cell, with one matrix for all the gates. Its last two results are its working memory."""
    call.choice("fused_activation_function", {"TANH": None}, "NONE")
    x, output, weights, bias, memory = call.tensors
    if not x.dtype.is_float:
        raise UnsupportedError("kernel_type=BASIC is supported only on floats")
    joined = concat([x, output], -1)
    sums = with_bias(dense_product(joined, weights), bias)
    taken, candidate, kept, shown = split(sums, -1, [memory.shape[-1]] * len(Gate))
    memory = elementwise(
        lambda i, g, f, c: sigmoid(i) * scalar.tanh(g) + sigmoid(f) * c, taken, candidate, kept, memory
    )
    output = elementwise(lambda o, c: sigmoid(o) * scalar.tanh(c), shown, memory)
    for position, state in ((1, output), (4, memory)):
        if call.info(position).is_variable:
            call.update_variable(position, state)
    return [output, memory, joined, sums]
