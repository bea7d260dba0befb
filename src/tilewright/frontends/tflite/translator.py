"""Translates the operators of a subgraph in order, each by its handler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.faults import translating, unsupported
from tilewright.frontends.tensorflow.importer import TfImporter
from tilewright.frontends.tflite import operators as _operators  # noqa: F401  (importing them registers them)
from tilewright.frontends.tflite.call import HANDLERS, Handler, TfliteCall, TfliteValue
from tilewright.frontends.tflite.flex import flex, is_flex
from tilewright.frontends.tflite.model import ABSENT, COMPLEX, Model, Operator, Subgraph, TensorInfo
from tilewright.frontends.tflite.operators.fourier import TAKE_COMPLEX
from tilewright.frontends.tflite.resources import Resources, nested_operators
from tilewright.frontends.tflite.stored import is_stored, stored_array
from tilewright.ir.graph import Origin, Tensor
from tilewright.ir.program import Port

MAX_NESTING = 32  # of subgraphs, which also stops one that calls itself


def refuse_missing_operators(model: Model, subgraph: Subgraph, operators: Sequence[Operator]) -> None:
    missing: dict[str, str] = {}
    for holder, operator in nested_operators(model, subgraph, operators, with_initializers=True):
        if _handler_for(operator.kind) is None:
            missing.setdefault(operator.kind, holder.label(operator))
    if missing:
        raise UnsupportedError(unsupported(sorted(missing.items())))


class Translator:
    def __init__(self, model: Model, inputs: Sequence[Port], *, open_weights: bool) -> None:
        self.resources = Resources(model)
        self.tensorflow = TfImporter(inputs, survey=None)
        self.weights: dict[Tensor, str] = {}
        self._model, self._open_weights = model, open_weights
        self._stored: dict[TensorInfo, Tensor] = {}
        self._nesting = 0

    def subgraph(self, position: int, arguments: Sequence[TfliteValue]) -> list[TfliteValue]:
        subgraph = self._model.subgraphs[position]
        if len(arguments) != len(subgraph.inputs):
            raise ModelError(f"subgraph {position} takes {len(subgraph.inputs)} inputs, but is given {len(arguments)}")
        if self._nesting == MAX_NESTING:
            raise UnsupportedError(f"subgraphs are nested over {MAX_NESTING} deep")
        self._nesting += 1
        try:
            values = self.run(subgraph, subgraph.operators, dict(zip(subgraph.inputs, arguments, strict=True)))
        finally:
            self._nesting -= 1
        return [self.value(subgraph, values, output) for output in subgraph.outputs]

    def run(
        self, subgraph: Subgraph, operators: Sequence[Operator], given: Mapping[int, TfliteValue]
    ) -> dict[int, TfliteValue]:
        """Returns the values that are given, and those that the operators make, by position."""
        values = dict(given)
        for operator in operators:
            inputs = [None if n == ABSENT else self.value(subgraph, values, n) for n in operator.inputs]
            with translating(Origin(subgraph.label(operator), operator.kind)):
                results = _translated(TfliteCall(operator, subgraph, inputs, self))
            values.update((n, result) for n, result in zip(operator.outputs, results, strict=True) if n not in given)
        return values

    def value(self, subgraph: Subgraph, values: Mapping[int, TfliteValue], position: int) -> TfliteValue:
        info = subgraph.tensors[position]
        if info.unsupported:
            raise UnsupportedError(f"the tensor {info.name!r} has {info.unsupported}, which is not supported")
        if position in values:
            return values[position]
        if info.is_variable:
            return self.resources.read(info)
        if is_stored(info):
            return self._weight(info)
        if position in subgraph.inputs:
            raise InputError(f"the outputs depend on {info.name!r}, which inputs leaves out")
        raise ModelError(f"the tensor {info.name!r} is read before any operator writes it")

    def _weight(self, info: TensorInfo) -> Tensor:
        if info not in self._stored:
            if info.dtype is COMPLEX:
                raise UnsupportedError(f"the stored tensor {info.name!r} is complex, which is not supported")
            tensor = self._stored[info] = self.tensorflow.stored(stored_array(info))
            # Scalars and short lists of integers serve as options, and so stay folded into formulas.
            if self._open_weights and (tensor.contents is None or (tensor.dtype.is_float and tensor.rank)):
                tensor.contents, self.weights[tensor] = None, info.name
        return self._stored[info]


def _handler_for(kind: str) -> Handler | None:
    return flex if is_flex(kind) else HANDLERS.get(kind)


def _translated(call: TfliteCall) -> list[TfliteValue]:
    """Runs the handler, and checks that it has understood the operator as the file describes it."""
    if (handler := _handler_for(call.kind)) is None:
        raise UnsupportedError("this operator is not supported")
    has_complex = any(isinstance(x, Tensor) and x.dtype is COMPLEX for x in call.inputs)
    if has_complex and call.kind not in TAKE_COMPLEX and not is_flex(call.kind):
        raise UnsupportedError("this operator is not supported on complex numbers")
    returned = handler(call)
    if call.unread:
        listed = ", ".join(f"{name}={value}" for name, value in call.unread.items())
        raise UnsupportedError(f"these options are not supported: {listed}")
    results = list(returned) if isinstance(returned, Sequence) else [returned]
    if len(results) != len(call.results):
        raise ModelError(f"it gives {len(results)} results, but the file lists {len(call.results)}")
    for result, info in zip(results, call.results, strict=True):
        if isinstance(result, Tensor) and result.dtype is not info.dtype:
            raise UnsupportedError(f"its inputs give a result of type {result.dtype}, not {info.type_name}")
    return results
