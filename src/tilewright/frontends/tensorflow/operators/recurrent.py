"""The LSTM and GRU cells that TensorFlow has as single operators. Their weights have the input's rows first."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.graph import Tensor
from tilewright.operators.activations import sigmoid
from tilewright.operators.elementwise import elementwise, widened
from tilewright.operators.iteration import Track, scan
from tilewright.operators.joining import concat
from tilewright.operators.linalg import gemm
from tilewright.operators.padding import pad
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import Span, split, take_spans

LSTM_OUTPUTS = 7


@handles("LSTMBlockCell")
def lstm_cell(call: TfCall) -> list[Tensor]:
    x, memory, h, weights, *peepholes, bias = call.tensors
    return _Lstm(call, peepholes).step(gemm(concat([x, h], 1), weights, bias), memory)


@handles("BlockLSTM", "BlockLSTMV2")
def lstm(call: TfCall) -> list[Tensor]:
    """The first input is how many steps to take. The outputs are zero after those."""
    steps, (x, memory, h, weights, *peepholes, bias) = call.size(0), call.tensors[1:]
    require_rank(x, "the data", 3, 3)
    require_rank(h, "the state", 2, 2)
    require(scalar.le(steps, x.shape[0]), "seq_len_max is {}, but there are {} steps", steps, x.shape[0])
    cell = _Lstm(call, peepholes)
    projection, recurrence = split(weights, 0, [x.shape[2], h.shape[1]])

    def step(states: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        outputs = cell.step(gemm(states[1], recurrence, slices[0]), states[0])
        return [outputs[1], outputs[-1]], outputs

    projected = gemm(take_spans(x, {0: Span(0, steps)}), projection, bias)
    _, stacks = scan([memory, h], [projected], step, [Track()], [Track()] * LSTM_OUTPUTS)
    return [pad(y, [(0, x.shape[0] - steps), (0, 0), (0, 0)], scalar.const(0, y.dtype)) for y in stacks]


class _Lstm:
    def __init__(self, call: TfCall, peepholes: Sequence[Tensor]) -> None:
        self._peepholes = peepholes if call.attribute("use_peephole") else None
        self._forget_bias, self._clip = call.attribute("forget_bias", 0.0), call.attribute("cell_clip")
        self._forgets_second = call.operator == "BlockLSTMV2"

    def step(self, sums: Tensor, old_memory: Tensor) -> list[Tensor]:
        """Returns the input gate, memory, forget gate, output gate, candidate, tanh(memory) and output."""
        require_rank(old_memory, "the memory", 2, 2)
        require_shape(sums, (old_memory.shape[0], 4 * old_memory.shape[1]), "the gates")
        to_take, to_candidate, to_keep, to_show = split(sums, 1, [old_memory.shape[1]] * 4)
        if self._forgets_second:
            to_candidate, to_keep = to_keep, to_candidate
        taken = self._gate(to_take, 0, old_memory)
        kept = self._gate(elementwise(lambda v: v + self._forget_bias, to_keep), 1, old_memory)
        candidate = widened(scalar.tanh, to_candidate)
        memory = widened(lambda i, new, f, old: i * new + f * old, taken, candidate, kept, old_memory)
        if self._clip > 0:
            memory = elementwise(lambda v: scalar.clamp(v, -self._clip, self._clip), memory)
        shown, squashed = self._gate(to_show, 2, memory), widened(scalar.tanh, memory)
        return [taken, memory, kept, shown, candidate, squashed, elementwise(scalar.mul, shown, squashed)]

    def _gate(self, sums: Tensor, peephole: int, memory: Tensor) -> Tensor:
        if self._peepholes is None:
            return widened(sigmoid, sums)
        return widened(lambda v, c, weight: sigmoid(v + c * weight), sums, memory, self._peepholes[peephole])


@handles("GRUBlockCell")
def gru_cell(call: TfCall) -> list[Tensor]:
    x, h, gate_weights, candidate_weights, gate_bias, candidate_bias = call.tensors
    require_rank(h, "the state", 2, 2)
    reset, update = split(widened(sigmoid, gemm(concat([x, h], 1), gate_weights, gate_bias)), 1, [h.shape[1]] * 2)
    recalled = concat([x, elementwise(scalar.mul, h, reset)], 1)
    candidate = widened(scalar.tanh, gemm(recalled, candidate_weights, candidate_bias))
    return [reset, update, candidate, widened(lambda u, old, new: u * (old - new) + new, update, h, candidate)]
