"""The graph that users hold."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tilewright.api.public_names import known_as
from tilewright.api.symbolic.build_context import building
from tilewright.api.symbolic.custom import is_defining_operator
from tilewright.api.symbolic.tensors import SymbolicTensor, tensors_in
from tilewright.api.symbolic.values import contexts_of
from tilewright.driver import pickling
from tilewright.errors import Error, InputError, ModelError
from tilewright.ir import graph as ir
from tilewright.ir.dtypes import STRING
from tilewright.ir.instantiate import instantiate
from tilewright.ir.printer import graph_text
from tilewright.ir.program import Port, Program
from tilewright.ir.random import opened_for_call
from tilewright.ir.weights import with_inputs_stored
from tilewright.passes.inline import inline
from tilewright.passes.pipeline import Pass, run_passes
from tilewright.passes.simplify import simplify


@dataclass(frozen=True)
class ValueInfo:
    """Describes an input or an output.

    Attributes:
        name: Its name.
        dtype: Its element type, as NumPy has it. Strings are `object`.
        shape: Its sizes, or None if the rank is dynamic. A dynamic size is a name or a formula.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None


def described(port: Port) -> ValueInfo:
    return ValueInfo(port.name, np.dtype(object) if port.dtype is STRING else port.dtype.numpy, port.shape)


class GraphWeights(dict[str, np.ndarray]):
    """A graph's stored arrays. Changing this dict could not change the graph, so that is refused."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(
            "a graph's weights cannot be changed. To replace the weight NAME, call the graph on placeholders, as in "
            "`te.graph([x, w], [graph(x, NAME=w)])`, and feed the new values; `dict(graph.weights)` is a plain copy"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@known_as("Graph")
class ModelGraph:
    """A computation with named inputs and outputs, from `te.graph`, `grad` or an importer such as `from_onnx`.

    A graph never changes. It prints as its formulas, and can be pickled.

    Example:
        >>> x = te.placeholder((3,), name="x")
        >>> graph = te.graph([x], [ops.relu(x)])
        >>> graph
        <tilewright graph: 'x' -> 'relu'>
    """

    def __init__(self, program: Program) -> None:
        self._program = program

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pickling.dumps(self._program),)

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelGraph:
        return ModelGraph(self._program)

    @property
    def inputs(self) -> list[ValueInfo]:
        """A `ValueInfo` for each input, in order."""
        return list(map(described, self._program.inputs))

    @property
    def outputs(self) -> list[ValueInfo]:
        """A `ValueInfo` for each output, in order."""
        return list(map(described, self._program.outputs))

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The stored arrays, by name. They are read-only."""
        arrays = {name: t.array for name, t in self._program.used_weights().items() if t.array is not None}
        return GraphWeights({name: np.broadcast_to(array, array.shape) for name, array in arrays.items()})

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(value.name) for value in values) for values in (self.inputs, self.outputs))
        return f"<tilewright graph: {inputs} -> {outputs}>"

    def __str__(self) -> str:
        return graph_text(self._program.graph, {**self._program.weights, **self._program.names})

    def simplify(self) -> ModelGraph:
        """Returns an equal graph with constants folded, repeated work shared, and cheap computes inlined.

        `compile` does this anyway, so it is only of use for reading a graph.

        Example:
            print(tw.from_onnx("model.onnx").simplify())
        """
        return ModelGraph(rewritten(self._program, simplify, inline, simplify))

    def __call__(self, /, *positional: SymbolicTensor, **named: SymbolicTensor) -> Any:
        """Applies the graph to `te` tensors, to make it part of a larger one.

        Args:
            *positional: Inputs, in the graph's order.
            **named: Inputs by name, and tensors to replace the weights of those names.

        Returns:
            The one output as a `te.Tensor`, or a tuple of several.

        Example:
            >>> y = te.placeholder((3,), name="y")
            >>> te.graph([y], [ops.sum(graph(y))])
            <tilewright graph: 'y' -> 'sum'>
        """
        program = self._program
        program.require_plain("called on tensors")
        inputs = {port.name: tensor for port, tensor in zip(program.inputs, program.graph.inputs, strict=True)}
        given = by_name("graph", list(inputs), positional, named, ModelError)
        tensors_in(list(given.values()), "a graph's arguments")
        known = program.used_weights() | inputs
        if unknown := [name for name in given if name not in known]:
            raise ModelError(f"the graph has no input or weight named {unknown[0]!r}: its inputs are {list(inputs)}")
        if missing := [name for name in inputs if name not in given]:
            raise ModelError(f"the graph's input {missing[0]!r} is not given")
        fed = [name for name in given if name not in inputs]
        graph = program.with_weights_fed(fed).graph if fed else program.graph
        arguments = {
            tensor: (name, given[name]._ir) for tensor, name in zip(graph.inputs, [*inputs, *fed], strict=True)
        }
        graph, hidden = opened_for_call(graph, is_imported=is_defining_operator.get())
        for parameter, tensor in zip(graph.inputs[len(arguments) :], hidden, strict=True):
            arguments[parameter] = ("the random state", tensor)
        with building(ir.Origin("", "call"), contexts_of(given.values())) as context:
            copies = instantiate(graph, arguments)
        replaced = {known[name] for name in given}
        context.names = {copies[t]: name for t, name in program.names.items() if t in copies and t not in replaced}
        context.weights = {copies.get(t, t): name for t, name in program.weights.items() if t not in replaced}
        results = zip(graph.outputs, program.outputs, strict=True)
        outputs = [SymbolicTensor(copies[tensor], context, port.name) for tensor, port in results]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _unpickled(data: bytes) -> ModelGraph:
    return ModelGraph(pickle.loads(data))


def by_name(
    what: str, names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any], error: type[Error]
) -> dict[str, Any]:
    """Returns the arguments of a call to a model or a graph by name, where `names` are those of its inputs."""
    if len(positional) > len(names):
        raise error(f"the {what} takes {len(names)} inputs, {names}, but {len(positional)} are given")
    given = dict(zip(names, positional, strict=False))
    if twice := [name for name in named if name in given]:
        raise error(f"the input {twice[0]!r} is given both by position and by name")
    return {**given, **named}


def rewritten(program: Program, *steps: Pass) -> Program:
    """Runs passes on a program. They see each weight as an input, so that none is folded away or merged."""
    weights = program.used_weights()
    result = run_passes(program.with_weights_fed(list(weights)).graph, steps)
    stored = dict(zip(result.inputs[len(program.graph.inputs) :], weights.values(), strict=True))
    return dataclasses.replace(program, graph=with_inputs_stored(result, stored), names={})
