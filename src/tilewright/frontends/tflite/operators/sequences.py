"""What the recurrent layers share: their activations, their products, and the loop over the steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tilewright.frontends.tflite.call import Operand, TfliteCall
from tilewright.frontends.tflite.contractions import Contraction
from tilewright.frontends.tflite.operators.options import CLAMPS
from tilewright.frontends.tflite.operators.products import dense_product, row_quantization
from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.operators.arithmetic import is_negative
from tilewright.operators.elementwise import elementwise
from tilewright.operators.iteration import Track, scan
from tilewright.operators.joining import concat
from tilewright.operators.recurrent import Activation
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import reshape

_ACTIVATIONS: dict[str, Activation] = {
    **{name: bounds.clamp for name, bounds in CLAMPS.items()},
    "TANH": scalar.tanh,
    "SIGN_BIT": lambda x: scalar.cast(is_negative(x), x.dtype),
}


class Cell(Protocol):
    """One direction of a recurrent layer."""

    @property
    def state_positions(self) -> Sequence[int]:
        """The inputs that hold its state. The first is also its output."""

    def project(self, x: Tensor, auxiliary: Tensor | None) -> Sequence[Tensor]:
        """Returns what depends on the input alone, which is computed for all the steps at once."""

    def step(self, states: Sequence[Tensor], projected: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the next states."""


def fused_activation(call: TfliteCall) -> Activation:
    activation: Activation = call.choice("fused_activation_function", _ACTIVATIONS, "NONE")
    return activation


def times_weights(call: TfliteCall, x: Tensor, weights: Operand) -> Tensor:
    """Multiplies floats by weights that may be quantised."""
    return Contraction(dense_product, row_quantization(call)).of_floats(x, weights)


def projection(call: TfliteCall, x: Tensor, weights: int, auxiliary: Tensor | None, its_weights: int | None) -> Tensor:
    """Returns the input times the weights at a position, plus the same for an auxiliary input that has weights."""
    sums = times_weights(call, x, call.operand(weights))
    if auxiliary is None or its_weights is None or call.optional(its_weights) is None:
        return sums
    return elementwise(scalar.add, sums, times_weights(call, auxiliary, call.operand(its_weights)))


def run_cell(
    call: TfliteCall, cell: Cell, x: Tensor, auxiliary: Tensor | None, *, time_major: bool, backward: bool = False
) -> Tensor:
    """Returns the output of every step, and leaves the last states in their variables. A matrix is one step."""
    require_rank(x, "the input", 2, 3)
    batch = x.shape[1 if x.rank == 3 and time_major else 0]
    held = [call[position] for position in cell.state_positions]
    states = [state if state.rank == 2 else reshape(state, [batch, state.size // batch]) for state in held]
    same_size(batch, states[0].shape[0], "the batches of the input and of the state")

    def step(states: Sequence[Tensor], projected: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        following = [reshape(new, old.shape) for new, old in zip(cell.step(states, projected), states, strict=True)]
        return following, following[:1]

    projected, track = cell.project(x, auxiliary), Track(0 if time_major else 1, backward)
    if x.rank == 2:
        finals, (output,) = step(states, projected)
    else:
        finals, (output,) = scan(states, projected, step, [track] * len(projected), [track])
    for position, final, old in zip(cell.state_positions, finals, held, strict=True):
        call.update_variable(position, reshape(final, old.shape))
    return output


def run_both_ways(
    call: TfliteCall, cells: tuple[Cell, Cell], auxiliary: Tensor | None, *, is_weighted: bool, time_major: bool
) -> list[Tensor]:
    """An auxiliary input that has no weights of its own is what the backward direction reads instead."""
    x = call[0]
    backward_input = x if auxiliary is None or is_weighted else auxiliary
    outputs = [
        run_cell(call, cells[0], x, auxiliary, time_major=time_major),
        run_cell(call, cells[1], backward_input, auxiliary, time_major=time_major, backward=True),
    ]
    return [concat(outputs, -1)] if call.option("merge_outputs", False) else outputs
