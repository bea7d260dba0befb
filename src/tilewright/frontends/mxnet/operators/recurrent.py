"""The fused recurrent layer, whose weights all lie in one vector."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir.builder import require
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators.recurrent import Linear
from tilewright.operators.recurrent_stacks import GATES, run_stack
from tilewright.operators.sizes import require_broadcasts_to, require_rank
from tilewright.operators.views import expand, reshape, split

MAX_LAYERS = 1 << 10


@handles("RNN")
def rnn(call: MxnetCall) -> list[Tensor]:
    call.refuse("use_sequence_length")
    call.ignore("p", "lstm_state_clip_nan")  # the dropout of training, and a detail of clipping, which is refused
    x, mode = call[0], call.choice("mode", GATES)
    require_rank(x, "the data", 3, 3)
    hidden, layers, directions = call.integer("state_size"), call.integer("num_layers"), 1 + call.flag("bidirectional")
    require(0 < layers <= MAX_LAYERS, "there cannot be {} layers", layers)
    widths = [x.shape[2]] * directions + [hidden * directions] * (directions * (layers - 1))
    linears = _unpacked(call[1], [width for first in widths for width in (first, hidden)], hidden * len(GATES[mode]))
    states, shape = [call[2], call[3]] if mode == "lstm" else [call[2]], (len(widths), x.shape[1], hidden)
    for state in states:
        require_broadcasts_to(state, shape, "the first state")
    results = run_stack(mode, x, linears, [expand(state, shape) for state in states], directions)
    return results if call.flag("state_outputs") else results[:1]


def _unpacked(parameters: Tensor, widths: Sequence[Size], rows: int) -> list[Linear]:
    """The vector holds a matrix for each width, and after them all a bias for each."""
    parts = split(parameters, 0, [rows * width for width in widths] + [rows] * len(widths))
    return [
        Linear(reshape(weights, [rows, width]), bias)
        for width, weights, bias in zip(widths, parts, parts[len(widths) :], strict=False)
    ]
