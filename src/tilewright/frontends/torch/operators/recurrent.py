"""Recurrent layers, as loops. PyTorch would unroll them, for one length of sequence."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, handles
from tilewright.ir.graph import Tensor
from tilewright.operators import views
from tilewright.operators.elementwise import cast
from tilewright.operators.recurrent import Linear
from tilewright.operators.recurrent_stacks import GATES, run_stack


@handles(*(f"{kind}.input" for kind in GATES))
def recurrent(
    call: TorchCall,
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
    wide = [cast(parameter, parameter.dtype.working) for parameter in parameters]
    linears = [  # a cell has two matrices, and then their biases
        Linear(wide[n], wide[n + 2] if has_biases else None) for n in range(len(wide)) if n % each < 2
    ]
    steps = views.move_axis(cast(x, x.dtype.working), int(batch_first), 0)
    y, *finals = run_stack(call.name, steps, linears, states, directions)
    return [views.move_axis(y, 0, int(batch_first)), *finals]
