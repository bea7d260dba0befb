"""Where an LSTM's operands lie among the inputs of its operator."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tilewright.frontends.tflite.call import TfliteCall


class Gate(enum.IntEnum):
    INPUT = 0
    FORGET = 1
    CELL = 2  # the candidate for the memory
    OUTPUT = 3


_PEEPHOLES = {Gate.INPUT: 8, Gate.FORGET: 9, Gate.OUTPUT: 10}


@dataclass(frozen=True)
class LstmLayout:
    """The position of the first of each run of inputs. A run of weights has one for each gate, in order."""

    weights: int  # then the recurrent weights, the peepholes, the biases, and the projection's weights and bias
    states: int  # the output, and then the memory
    norm_weights: int | None = None
    auxiliary_weights: int | None = None

    def gates(self, call: TfliteCall) -> list[Gate]:
        """Without an input gate, a cell takes in as much as it forgets."""
        return [gate for gate in Gate if gate is not Gate.INPUT or call.optional(self.input(gate)) is not None]

    def input(self, gate: Gate) -> int:
        return self.weights + gate

    def recurrent(self, gate: Gate) -> int:
        return self.weights + 4 + gate

    def bias(self, gate: Gate) -> int:
        return self.weights + 11 + gate

    @property
    def projection(self) -> int:
        return self.weights + 15

    def peephole(self, call: TfliteCall, gate: Gate) -> int | None:
        return _present(call, self.weights, _PEEPHOLES.get(gate))

    def norm(self, call: TfliteCall, gate: Gate) -> int | None:
        return _present(call, self.norm_weights, gate)

    def auxiliary(self, call: TfliteCall, gate: Gate) -> int | None:
        return _present(call, self.auxiliary_weights, gate)


def _present(call: TfliteCall, first: int | None, offset: int | None) -> int | None:
    if first is None or offset is None or call.optional(first + offset) is None:
        return None
    return first + offset


ONE_WAY = LstmLayout(weights=1, states=18, norm_weights=20)
FORWARD = LstmLayout(weights=1, states=35, auxiliary_weights=40)
BACKWARD = LstmLayout(weights=18, states=37, auxiliary_weights=44)
AUXILIARY_INPUT = 39
