"""Recurrent layers, as loops. PyTorch would unroll them, for one length of sequence."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import Call, handles
from tilewright.ir import scalar
from tilewright.ir.expr import index
from tilewright.ir.graph import Tensor
from tilewright.ops import views
from tilewright.ops.activations import sigmoid
from tilewright.ops.elementwise import cast
from tilewright.ops.joining import concat
from tilewright.ops.recurrent import Cell, GruCell, Linear, LstmCell, PlainCell, recur
from tilewright.ops.sequences import slice_at

# For each of a cell's gates, its place among PyTorch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


def _cell(kind: str, recurrence: Linear) -> Cell:
    if kind == "lstm":
        return LstmCell(recurrence, sigmoid, scalar.tanh, scalar.tanh)
    if kind == "gru":
        return GruCell(recurrence, sigmoid, scalar.tanh, reset_last=True)
    return PlainCell(recurrence, scalar.tanh if kind == "rnn_tanh" else lambda v: scalar.maximum(v, 0))


def _reordered(parameter: Tensor, order: Sequence[int]) -> Tensor:
    gates = views.split(cast(parameter, parameter.dtype.working), 0, [parameter.shape[0] // len(order)] * len(order))
    return concat([gates[place] for place in order], 0)


@handles(*(f"{kind}.input" for kind in _GATES))
def recurrent(
    call: Call,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    if training and dropout and layers > 1:
        raise UnsupportedError("with dropout: call .eval() on the module")
    if len(parameters) != layers * directions * each:
        raise UnsupportedError("with proj_size")
    states = [cast(state, state.dtype.working) for state in ([initial] if isinstance(initial, Tensor) else initial)]
    x, finals = views.move_axis(cast(x, x.dtype.working), int(batch_first), 0), []
    for layer in range(layers):
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            own = [_reordered(parameter, _GATES[call.name]) for parameter in parameters[n * each :][:each]]
            projection, recurrence = (Linear(own[side], own[side + 2] if has_biases else None) for side in (0, 1))
            start = [slice_at(state, 0, index(n)) for state in states]
            output, *last = recur(x, projection, _cell(call.name, recurrence), start, None, bool(n % directions))
            outputs.append(output)
            finals.append([views.unsqueeze(state, [0]) for state in last])
        x = concat(outputs, -1)
    return [views.move_axis(x, 0, int(batch_first)), *(concat(kind, 0) for kind in zip(*finals, strict=True))]
