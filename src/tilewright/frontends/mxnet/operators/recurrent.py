"""The fused recurrent layer, whose weights all lie in one vector."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.mxnet.call import Call, handles
from tilewright.frontends.mxnet.operators.activations import ACTIVATIONS
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.ops.activations import sigmoid
from tilewright.ops.joining import concat
from tilewright.ops.recurrent import Cell, GruCell, Linear, LstmCell, PlainCell, recur
from tilewright.ops.sizes import require_broadcasts_to, require_rank
from tilewright.ops.views import expand, reshape, split, squeeze, unsqueeze

MAX_LAYERS = 1 << 10
# For each gate in the library's order, its place in MXNet's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


@handles("RNN")
def rnn(call: Call) -> list[Tensor]:
    call.refuse("use_sequence_length")
    call.ignore("p", "lstm_state_clip_nan")  # the dropout of training, and a detail of clipping, which is refused
    x, mode = call[0], call.choice("mode", _GATES)
    require_rank(x, "the data", 3, 3)
    hidden, layers, directions = call.integer("state_size"), call.integer("num_layers"), 1 + call.flag("bidirectional")
    require(0 < layers <= MAX_LAYERS, "there cannot be {} layers", layers)
    widths = [x.shape[2]] * directions + [hidden * directions] * (directions * (layers - 1))
    linears = iter(_unpacked(call[1], [width for first in widths for width in (first, hidden)], hidden, _GATES[mode]))
    states = [call[2], call[3]] if mode == "lstm" else [call[2]]
    initial = zip(*(_per_cell(state, len(widths), x.shape[1], hidden) for state in states), strict=True)
    finals = []
    for _ in range(layers):
        runs = [
            recur(x, next(linears), _cell(mode, next(linears)), next(initial), None, backward)
            for backward in (False, True)[:directions]
        ]
        x = concat([run[0] for run in runs], 2)
        finals += [run[1:] for run in runs]
    if not call.flag("state_outputs"):
        return [x]
    return [x, *(concat([unsqueeze(state, [0]) for state in kind], 0) for kind in zip(*finals, strict=True))]


def _unpacked(parameters: Tensor, widths: Sequence[Size], hidden: int, gates: Sequence[int]) -> list[Linear]:
    """The vector holds a matrix for each width, and after them all a bias for each."""
    rows = hidden * len(gates)
    parts = split(parameters, 0, [rows * width for width in widths] + [rows] * len(widths))

    def reordered(x: Tensor) -> Tensor:
        blocks = split(x, 0, [hidden] * len(gates))
        return concat([blocks[gate] for gate in gates], 0)

    return [
        Linear(reordered(reshape(weights, [rows, width])), reordered(bias))
        for width, weights, bias in zip(widths, parts, parts[len(widths) :], strict=False)
    ]


def _per_cell(state: Tensor, cells: int, batch: Size, hidden: int) -> list[Tensor]:
    shape = cells, batch, hidden
    require_broadcasts_to(state, shape, "the first state")
    return [squeeze(part, [0]) for part in split(expand(state, shape), 0, [1] * cells)]


def _cell(mode: str, recurrence: Linear) -> Cell:
    if mode == "lstm":
        return LstmCell(recurrence, sigmoid, scalar.tanh, scalar.tanh)
    if mode == "gru":
        return GruCell(recurrence, sigmoid, scalar.tanh, reset_last=True)
    return PlainCell(recurrence, ACTIVATIONS[mode.removeprefix("rnn_")])
