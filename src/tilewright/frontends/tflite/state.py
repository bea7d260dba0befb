"""Gives the variables their first values, and makes state of those that the model writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.interface import distinct_names
from tilewright.frontends.tflite.model import Operator, Subgraph, TensorInfo
from tilewright.frontends.tflite.resources import Variable, nested_operators, variable_tensors
from tilewright.frontends.tflite.translator import Translator
from tilewright.ir import builder
from tilewright.ir.dtypes import INT8, STRING
from tilewright.ir.graph import Tensor
from tilewright.ir.interpret import constant_value
from tilewright.ir.state import StatePair


class StateVariable(NamedTuple):
    variable: Variable
    pair: StatePair
    input: Tensor


def start_variables(
    translator: Translator, main: Subgraph, operators: Sequence[Operator], taken: Sequence[str]
) -> list[StateVariable]:
    """Runs at compile time what TFLite runs before its first call. `taken` has the names of the inputs and outputs."""
    resources = translator.resources
    initializers: dict[int, None] = {}
    for holder, operator in nested_operators(resources.model, main, operators):
        if operator.kind == "CALL_ONCE":
            initializers.update(dict.fromkeys(operator.subgraphs))
        for info in variable_tensors(holder, operator):
            resources.variables[info] = builder.constant(_cleared(info))
    for position in initializers:
        translator.subgraph(position, [])

    written = resources.written_by(main, operators)
    names = distinct_names([*taken, *(variable.name for variable in written)])[len(taken) :]
    states = [_state(variable, name, resources.read(variable)) for variable, name in zip(written, names, strict=True)]
    resources.variables.update((state.variable, state.input) for state in states)
    return states


def _cleared(info: TensorInfo) -> np.ndarray:
    """A variable tensor starts from zero, whatever its buffer holds. Only int8 takes its zero point into account."""
    zero = info.zero_point if info.is_quantized and info.dtype is INT8 else 0
    return np.full(info.shape, zero, info.dtype.numpy)


def _state(variable: Variable, name: str, first: Tensor) -> StateVariable:
    initial = None if first.dtype is STRING else constant_value(first)
    if initial is None:
        raise UnsupportedError(f"the variable {name!r} must start from stored numbers")
    is_zero = not any(initial.tobytes())  # and then it takes no room among the weights
    pair = StatePair(name, f"{name}.next", None if is_zero else initial)
    return StateVariable(variable, pair, builder.placeholder(name, first.shape, first.dtype))
