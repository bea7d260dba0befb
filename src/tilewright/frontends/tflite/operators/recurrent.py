"""Plain recurrent layers, and SVDF."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.contractions import with_bias
from tilewright.frontends.tflite.operators.products import dense_product
from tilewright.frontends.tflite.operators.sequences import (
    fused_activation,
    projection,
    run_both_ways,
    run_cell,
    times_weights,
)
from tilewright.frontends.tflite.quantized import centered, dequantized, requantized, steps_of
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import elementwise
from tilewright.operators.joining import concat
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import Span, reshape, take_spans, unsqueeze

# Positions among the inputs of BIDIRECTIONAL_SEQUENCE_RNN.
FORWARD_WEIGHTS, BACKWARD_WEIGHTS = 1, 5
AUXILIARY_INPUT, FORWARD_AUXILIARY_WEIGHTS, BACKWARD_AUXILIARY_WEIGHTS = 9, 10, 11
# Among those of SVDF.
FEATURE_WEIGHTS, TIME_WEIGHTS, BIAS, MEMORY = 1, 2, 3, 4


@dataclass(frozen=True)
class _PlainCell:
    call: TfliteCall
    weights: int  # their position, which the recurrent weights, the bias and the state follow
    auxiliary_weights: int | None = None

    @property
    def state_positions(self) -> Sequence[int]:
        return [self.weights + 3]

    def project(self, x: Tensor, auxiliary: Tensor | None) -> Sequence[Tensor]:
        sums = projection(self.call, x, self.weights, auxiliary, self.auxiliary_weights)
        return [with_bias(sums, self.call[self.weights + 2])]

    def step(self, states: Sequence[Tensor], projected: Sequence[Tensor]) -> Sequence[Tensor]:
        recalled = times_weights(self.call, states[0], self.call.operand(self.weights + 1))
        activation = fused_activation(self.call)
        return [elementwise(lambda a, b: activation(a + b), projected[0], recalled)]


@handles("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(call: TfliteCall) -> Tensor:
    return run_cell(call, _PlainCell(call, FORWARD_WEIGHTS), call[0], None, time_major=call.option("time_major", False))


@handles("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: TfliteCall) -> list[Tensor]:
    forward = _PlainCell(call, FORWARD_WEIGHTS, FORWARD_AUXILIARY_WEIGHTS)
    backward = _PlainCell(call, BACKWARD_WEIGHTS, BACKWARD_AUXILIARY_WEIGHTS)
    return run_both_ways(
        call,
        (forward, backward),
        call.optional(AUXILIARY_INPUT),
        is_weighted=call.optional(FORWARD_AUXILIARY_WEIGHTS) is not None,
        time_major=call.option("time_major", False),
    )


@handles("SVDF")
def svdf(call: TfliteCall) -> Tensor:
    """Each filter takes a feature of the input, and weighs its latest values. Each unit adds `rank` filters."""
    require_rank(call[0], "the input", 2, 2)
    require_rank(call[TIME_WEIGHTS], "the weights in time", 2, 2)
    if call.info(0).is_quantized:
        return _integer_svdf(call)
    memory = _remember(call, times_weights(call, call[0], call.operand(FEATURE_WEIGHTS)))
    return elementwise(fused_activation(call), _unit_sums(call, memory, dequantized(call.operand(TIME_WEIGHTS))))


def _integer_svdf(call: TfliteCall) -> Tensor:
    """TFLite requires ReLU here, and leaves it to the range of the result."""
    call.choice("fused_activation_function", {"RELU": None}, "NONE")
    x, features, times, state = (call.info(position) for position in (0, FEATURE_WEIGHTS, TIME_WEIGHTS, MEMORY))
    sums = dense_product(centered(call.operand(0)), centered(call.operand(FEATURE_WEIGHTS)))
    to_state, to_result = float(x.scale * features.scale / state.scale), state.scale * times.scale / call.result.scale
    memory = _remember(call, elementwise(lambda v: requantized(v, to_state, state), sums))
    sums = _unit_sums(call, elementwise(lambda v: steps_of(v, state), memory), centered(call.operand(TIME_WEIGHTS)))
    return elementwise(lambda v: requantized(v, float(to_result), call.result), sums)


def _remember(call: TfliteCall, features: Tensor) -> Tensor:
    """Pushes the features into the state, and returns that as [batch, filters, time]."""
    length = call[TIME_WEIGHTS].shape[1]
    older = take_spans(reshape(call[MEMORY], [*features.shape, length]), {2: Span(1, length - 1)})
    memory = concat([older, unsqueeze(features, [2])], 2)
    call.update_variable(MEMORY, reshape(memory, call[MEMORY].shape))
    return memory


def _unit_sums(call: TfliteCall, memory: Tensor, weights: Tensor) -> Tensor:
    (batch, filters, length), rank = memory.shape, call.option("rank")
    by_unit = reshape(weights, [filters // rank, rank, length])
    recent, r, t = reshape(memory, [batch, *by_unit.shape]), reduce_axis(rank), reduce_axis(length)
    sums = compute(recent.shape[:2], lambda n, unit: total(recent[n, unit, r, t] * by_unit[unit, r, t], [r, t]))
    return with_bias(sums, call.optional(BIAS))
