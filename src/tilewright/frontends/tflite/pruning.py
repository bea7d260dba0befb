"""Finds the operators that some outputs need."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.frontends.tflite.model import Model, Operator, Subgraph
from tilewright.frontends.tflite.resources import nested_operators, variable_tensors

_WRITERS = ("ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE_IMPORT")
_READERS = ("READ_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE")


def needed_operators(model: Model, main: Subgraph, inputs: Collection[int], outputs: Collection[int]) -> list[Operator]:
    """The operators that write resources count too, unless the outputs are of a part of the model that reads none."""
    needed = _leading_to(main, inputs, outputs, roots=())
    is_whole = set(outputs) == set(main.outputs)
    if not is_whole and not any(_has_any(model, main, operator, _READERS) for operator in needed):
        return needed
    writers = {operator for operator in main.operators if _has_any(model, main, operator, _WRITERS)}
    return _leading_to(main, inputs, outputs, writers)


def _leading_to(
    main: Subgraph, inputs: Collection[int], outputs: Collection[int], roots: Collection[Operator]
) -> list[Operator]:
    wanted, needed = set(outputs), []
    for operator in reversed(main.operators):
        if operator in roots or any(n in wanted and n not in inputs for n in operator.outputs):
            needed.append(operator)
            wanted.update(operator.inputs)
    return needed[::-1]


def _has_any(model: Model, main: Subgraph, operator: Operator, kinds: Collection[str]) -> bool:
    """An operator with a variable tensor both reads and writes it."""
    nested = nested_operators(model, main, [operator])
    return any(inner.kind in kinds or variable_tensors(holder, inner) for holder, inner in nested)
