"""The fully quantised LSTM: bytes in and out, with 16 bits for the gates and the memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.tflite.call import Operand, TfliteCall
from tilewright.frontends.tflite.contractions import with_bias
from tilewright.frontends.tflite.fixed_point import Multiplier, rescaled, rounding_shift, within_range
from tilewright.frontends.tflite.fixed_point_functions import SHORT, inverse_root
from tilewright.frontends.tflite.operators.lstm_layout import ONE_WAY, Gate
from tilewright.frontends.tflite.operators.products import dense_product
from tilewright.frontends.tflite.quantized import centered, from_steps, steps_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT8, INT16, INT32, INT64, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.reduction import reduce, sum_of_squares

GATE_INTEGER_BITS = 3  # before its activation, after which it has none
GATE_FRACTION_BITS = SHORT.fraction_bits - GATE_INTEGER_BITS
NORM_FRACTION_BITS = 10
FLAT_VARIANCE_PER_SCALE = 10000  # times the scale of a norm's weights, it stands in for a variance of zero


class IntegerLstmCell:
    """The operator's intermediate tensors give the scales of the four gates before their norms, and of the output."""

    def __init__(self, call: TfliteCall) -> None:
        call.choice("fused_activation_function", {"TANH": None}, "NONE")
        intermediates = [call.subgraph.tensors[position] for position in call.operator.intermediates]
        if len(intermediates) != len(Gate) + 1 or call[0].dtype is not INT8:
            raise UnsupportedError("a quantised LSTM must take int8, and have five intermediate tensors")
        self._call, self._gates = call, ONE_WAY.gates(call)
        self._output, self._memory = (call.info(position) for position in self.state_positions)
        self._memory_exponent = round(math.log2(self._memory.scale))  # the scale is a power of two
        self._hidden = intermediates[-1]
        if call.optional(ONE_WAY.projection) is not None and (given := self._hidden.quantization):
            # TFLite then negates this zero point in both its uses, which moves where the values saturate.
            self._hidden = replace(self._hidden, quantization=replace(given, zero_points=-given.zero_points))
        self._gate_scales = {
            gate: np.float32(2**-GATE_FRACTION_BITS) if ONE_WAY.norm(call, gate) is None else intermediates[gate].scale
            for gate in self._gates
        }

    @property
    def state_positions(self) -> Sequence[int]:
        return [ONE_WAY.states, ONE_WAY.states + 1]

    def project(self, x: Tensor, auxiliary: Tensor | None) -> Sequence[Tensor]:
        call, projected = self._call, []
        for gate in self._gates:
            bias = call[ONE_WAY.bias(gate)] if ONE_WAY.norm(call, gate) is None else None
            steps = self._product(Operand(x, call.info(0)), ONE_WAY.input(gate), bias, self._gate_scales[gate])
            projected.append(elementwise(lambda v: within_range(v, INT16), steps))
        return projected

    def step(self, states: Sequence[Tensor], projected: Sequence[Tensor]) -> Sequence[Tensor]:
        output, memory = Operand(states[0], self._output), cast(states[1], INT32)
        inputs = dict(zip(self._gates, projected, strict=True))

        def gate(which: Gate, memory: Tensor) -> Tensor:
            activation = SHORT.tanh if which is Gate.CELL else SHORT.logistic
            sums = self._gate_sums(which, inputs[which], output, memory)
            return elementwise(lambda v: activation(v, GATE_INTEGER_BITS), sums)

        kept = gate(Gate.FORGET, memory)
        taken = gate(Gate.INPUT, memory) if Gate.INPUT in inputs else elementwise(lambda v: SHORT.one - v, kept)
        memory = elementwise(self._next_memory, memory, kept, taken, gate(Gate.CELL, memory))
        hidden = elementwise(self._hidden_value, gate(Gate.OUTPUT, memory), memory)
        return [self._projected(hidden), cast(memory, INT16)]

    def _product(self, x: Operand, weights: int, bias: Tensor | None, scale: np.float32) -> Tensor:
        """Returns x times the weights at a position, in steps of `scale`."""
        matrix = self._call.operand(weights)
        factor = Multiplier.of(float(matrix.info.scale * x.info.scale / scale))
        return elementwise(lambda v: rescaled(v, factor), with_bias(dense_product(centered(x), centered(matrix)), bias))

    def _gate_sums(self, gate: Gate, from_input: Tensor, output: Operand, memory: Tensor) -> Tensor:
        call, scale = self._call, self._gate_scales[gate]
        recalled = self._product(output, ONE_WAY.recurrent(gate), None, scale)
        sums = elementwise(lambda a, b: within_range(a + b, INT16), from_input, recalled)
        if (position := ONE_WAY.peephole(call, gate)) is not None:
            factor = Multiplier.of(2.0**self._memory_exponent * float(call.info(position).scale) / float(scale))
            peeks = elementwise(lambda w, c: rescaled(scalar.cast(w, INT32) * c, factor), call[position], memory)
            sums = elementwise(lambda a, b: within_range(a + b, INT16), sums, peeks)
        if (position := ONE_WAY.norm(call, gate)) is not None:
            sums = _normalized(sums, call.operand(position), call[ONE_WAY.bias(gate)])
        return sums

    def _next_memory(self, memory: Expr, kept: Expr, taken: Expr, candidate: Expr) -> Expr:
        old = rounding_shift(kept * memory, SHORT.fraction_bits)
        new = rounding_shift(taken * candidate, 2 * SHORT.fraction_bits + self._memory_exponent)
        return _clipped(within_range(old + new, INT16), self._call.option("cell_clip", 0.0), self._memory.scale, INT16)

    def _hidden_value(self, shown: Expr, memory: Expr) -> Expr:
        product = shown * SHORT.tanh(memory, SHORT.fraction_bits + self._memory_exponent)
        factor = np.float32(2.0 ** (-2 * SHORT.fraction_bits)) / self._hidden.scale
        steps = rescaled(product, Multiplier.of(float(factor)))
        return scalar.cast(within_range(steps + self._hidden.zero_point, INT8), INT8)

    def _projected(self, hidden: Tensor) -> Tensor:
        call, limit = self._call, self._call.option("proj_clip", 0.0)
        if call.optional(ONE_WAY.projection) is None:
            return hidden
        bias = call.optional(ONE_WAY.projection + 1)
        steps = self._product(Operand(hidden, self._hidden), ONE_WAY.projection, bias, self._output.scale)
        return elementwise(lambda v: _clipped(from_steps(v, self._output), limit, call.result.scale, INT8), steps)


def _clipped(value: Expr, limit: float, scale: np.float32, dtype: DType) -> Expr:
    """The clip applies to the integers, whatever their zero point. One of zero steps means none."""
    steps = int(min(np.float32(limit) / scale, dtype.highest))
    return scalar.clamp(value, -steps, steps) if steps > 0 else value


def _normalized(x: Tensor, weights: Operand, bias: Tensor) -> Tensor:
    """Layer normalisation of the rows, to the format of a gate."""
    one, width, wide = 2**NORM_FRACTION_BITS, scalar.cast(x.shape[1], INT64), cast(x, INT64)
    means = elementwise(lambda total: total * one / width, reduce(SUM, wide, [1], keep=True))
    flat_variance = max(1, int(FLAT_VARIANCE_PER_SCALE * weights.info.scale))

    def variance(squares: Expr, mean: Expr) -> Expr:
        found = scalar.cast((squares * (one**2 / width) - mean * mean) / one**2, INT32)
        return scalar.where(found < 1, flat_variance, found)

    variances = elementwise(variance, sum_of_squares(wide, [1], keep=True), means)
    mantissas = elementwise(lambda v: inverse_root(v).mantissa, variances)
    exponents = elementwise(lambda v: inverse_root(v).exponent, variances)
    to_gate = Multiplier.of(float(weights.info.scale)).shifted(GATE_FRACTION_BITS)

    def element(value: Expr, mean: Expr, mantissa: Expr, exponent: Expr, weight: Expr, offset: Expr) -> Expr:
        standard = rescaled(value * one - scalar.cast(mean, INT32), Multiplier(mantissa, exponent))
        affine = rounding_shift(standard * steps_of(weight, weights.info) + offset, NORM_FRACTION_BITS)
        return within_range(rescaled(affine, to_gate), INT16)

    return elementwise(element, x, means, mantissas, exponents, weights.tensor, bias)
