"""What outlives a call: variables and lookup tables.

The graph stays pure. While it is built, each variable stands for its latest value. One that the model writes enters as
an input and leaves as an output, and that pair is its state.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tflite.model import ABSENT, Model, Operator, Subgraph, TensorInfo
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import require_shape
from tilewright.operators.views import reshape


@dataclass(frozen=True)
class Handle:
    """Names a resource variable or a table. It exists only while the model is translated."""

    name: str


Variable: TypeAlias = Handle | TensorInfo  # a resource variable, or a variable tensor


class Table(NamedTuple):
    keys: Tensor
    values: Tensor


class Resources:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.variables: dict[Variable, Tensor] = {}
        self.tables: dict[Handle, Table] = {}

    def read(self, variable: Variable) -> Tensor:
        if variable not in self.variables:
            raise ModelError(f"the variable {variable.name!r} is read before it has a value")
        return self.variables[variable]

    def assign(self, variable: Variable, value: Tensor) -> None:
        old = self.variables.get(variable)
        if old is not None:
            if (old.rank, old.dtype) != (value.rank, value.dtype):
                raise UnsupportedError(f"the variable {variable.name!r} cannot turn from {old.type} to {value.type}")
            require_shape(value, old.shape, "a variable's new value")
            value = reshape(value, old.shape)
        self.variables[variable] = value

    def written_by(self, subgraph: Subgraph, operators: Sequence[Operator]) -> list[Variable]:
        """Returns those of the variables so far that some operators may write, themselves or in their subgraphs."""
        written: set[Variable] = set()
        handles: dict[tuple[Subgraph, int], Handle] = {}
        for holder, operator in nested_operators(self.model, subgraph, operators):
            if operator.kind == "VAR_HANDLE" and operator.outputs:
                handles[holder, operator.outputs[0]] = variable_handle(operator)
            elif operator.kind == "ASSIGN_VARIABLE" and operator.inputs:
                handle = handles.get((holder, operator.inputs[0]))
                written.update(self.variables if handle is None else [handle])  # one passed in may be any
            written.update(variable_tensors(holder, operator))
        return [variable for variable in self.variables if variable in written]


def variable_handle(operator: Operator) -> Handle:
    """Returns what a VAR_HANDLE gives. All that have the same names stand for one variable."""
    parts = (operator.options.get(name, b"").decode(errors="replace") for name in ("container", "shared_name"))
    return Handle("/".join(part for part in parts if part) or "variable")


def variable_tensors(subgraph: Subgraph, operator: Operator) -> list[TensorInfo]:
    operands = (subgraph.tensors[position] for position in operator.inputs if position != ABSENT)
    return [info for info in operands if info.is_variable]


def nested_operators(
    model: Model, subgraph: Subgraph, operators: Iterable[Operator], *, with_initializers: bool = False
) -> Iterator[tuple[Subgraph, Operator]]:
    """Yields some operators, and then those of every subgraph that they run, each with its subgraph."""
    pending, seen = [(subgraph, operators)], set[int]()
    for holder, listed in pending:
        for operator in listed:
            yield holder, operator
            if operator.kind == "CALL_ONCE" and not with_initializers:
                continue
            for position in operator.subgraphs:
                if position not in seen:
                    seen.add(position)
                    pending.append((model.subgraphs[position], model.subgraphs[position].operators))
