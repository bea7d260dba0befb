"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.ir import scalar
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators import activations
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast
from tilewright.operators.joining import stack
from tilewright.operators.recurrent import Activation, Cell, GruCell, Linear, LstmCell, PlainCell, recur
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import reshape, slice_at, split, transpose

# Each function, with the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (scalar.tanh, ()),
    "sigmoid": (activations.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "thresholdedrelu": (activations.thresholded_relu, (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: scalar.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "elu": (activations.elu, (1.0,)),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
}
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@handles("RNN")
def rnn(call: OnnxCall) -> list[Tensor]:
    layer = _RecurrentLayer(call, 1, ["Tanh"])
    return layer.run([5], lambda _, recurrence, f: PlainCell(recurrence, layer.clipped(f[0])))


@handles("GRU")
def gru(call: OnnxCall) -> list[Tensor]:
    layer, reset_last = _RecurrentLayer(call, 3, ["Sigmoid", "Tanh"]), bool(call.attribute("linear_before_reset", 0))
    return layer.run(
        [5], lambda _, recurrence, f: GruCell(recurrence, layer.clipped(f[0]), layer.clipped(f[1]), reset_last)
    )


@handles("LSTM")
def lstm(call: OnnxCall) -> list[Tensor]:
    layer, coupled = _RecurrentLayer(call, 4, ["Sigmoid", "Tanh", "Tanh"]), bool(call.attribute("input_forget", 0))

    def cell(direction: int, recurrence: Linear, f: Sequence[Activation]) -> Cell:
        peepholes = layer.operand(7, "P", direction, 3 * layer.hidden) if call.optional(7) else None
        return LstmCell(recurrence, layer.clipped(f[0]), layer.clipped(f[1]), f[2], peepholes, coupled)

    return layer.run([5, 6], cell)


class _RecurrentLayer:
    """What the three operators share: their operands, layouts, directions and activations."""

    def __init__(self, call: OnnxCall, gates: int, default_activations: list[str]) -> None:
        require_rank(call[0], "X", 3, 3)
        require_rank(call[2], "R", 3, 3)
        if (direction := call.attribute("direction", "forward")) not in _BACKWARD:
            raise ModelError(f"the direction must be one of {list(_BACKWARD)}, but is {direction!r}")
        self._call, self._backward, self._batch_first = call, _BACKWARD[direction], call.attribute("layout", 0)
        self.hidden: Size = call.attribute("hidden_size", call[2].shape[2])
        self._width = gates * self.hidden
        self._activations = _activations(call, default_activations, len(self._backward))

    def clipped(self, activation: Activation) -> Activation:
        limit = self._call.attribute("clip", None)
        return activation if limit is None else lambda x: activation(scalar.clamp(x, -limit, limit))

    def operand(self, position: int, name: str, direction: int, *shape: Size, axis: int = 0) -> Tensor:
        """One direction's part of an input, which must have the given shape."""
        x = self._call[position]
        expected = (*shape[:axis], len(self._backward), *shape[axis:])
        require_rank(x, name, len(expected), len(expected))
        for n, (found, size) in enumerate(zip(x.shape, expected, strict=True)):
            same_size(found, size, f"axis {n} of {name} and the size that the layer needs")
        return reshape(cast(slice_at(x, axis, direction), x.dtype.working), shape)

    def run(self, states: Sequence[int], cell: Callable[[int, Linear, Sequence[Activation]], Cell]) -> list[Tensor]:
        """The operator's outputs. `states` are the positions of the inputs that give the initial states."""
        call, hidden, width = self._call, self.hidden, self._width
        x = cast(transpose(call[0], [1, 0, 2]) if self._batch_first else call[0], call[0].dtype.working)
        batch, features = x.shape[1:]
        if (lengths := call.optional(4)) is not None:
            require_rank(lengths, "sequence_lens", 1, 1)
            same_size(lengths.shape[0], batch, "sequence_lens and the batch")
            lengths = reshape(lengths, [batch])
        runs = []
        for d, backward in enumerate(self._backward):
            biases = split(self.operand(3, "B", d, 2 * width), 0, [width] * 2) if call.optional(3) else [None] * 2
            projection = Linear(self.operand(1, "W", d, width, features), biases[0])
            recurrence = Linear(self.operand(2, "R", d, width, hidden), biases[1])
            initial = [
                self.operand(position, "an initial state", d, batch, hidden, axis=self._batch_first)
                if call.optional(position)
                else full((batch, hidden), scalar.const(0, x.dtype))
                for position in states
            ]
            runs.append(recur(x, projection, cell(d, recurrence, self._activations[d]), initial, lengths, backward))
        y, *finals = (stack(parts, -3) for parts in zip(*runs, strict=True))
        if self._batch_first:
            y, finals = transpose(y, [2, 0, 1, 3]), [transpose(state, [1, 0, 2]) for state in finals]
        return [cast(output, call[0].dtype) for output in (y, *finals)]


def _activations(call: OnnxCall, defaults: list[str], directions: int) -> list[list[Activation]]:
    """Those of each direction. Each function that takes an alpha or a beta takes the next that is listed."""
    names, count = call.attribute("activations", None) or defaults * directions, len(defaults)
    if len(names) < count * directions:
        raise ModelError(f"{count * directions} activations are needed, but {names} are given")
    parameters = [iter(call.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]

    def activation(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"{name!r} is not an activation")
        function, usual = _ACTIVATIONS[name.lower()]
        values = [next(given, default) for given, default in zip(parameters, usual, strict=False)]
        return lambda x: function(x, *values)

    return [[activation(name) for name in names[d * count : (d + 1) * count]] for d in range(directions)]
