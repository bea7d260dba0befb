"""Operators that are defined by other operators: a model's own functions, and the bodies in ONNX's schemas."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.operators.normalization import MASKED_SOFTMAX
from tilewright.frontends.onnx.ordering import label, subgraphs
from tilewright.frontends.onnx.values import OnnxValue
from tilewright.ir.dtypes import STRING
from tilewright.ir.graph import Tensor

MAX_EXPANDED_NODES = 2_000_000

_Key = tuple[str, str, str]  # a domain, a name and an overload


def domain_of(node: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def operator_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if domain_of(node) else str(node.op_type)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"": onnx.defs.onnx_opset_version()} | {domain_of(entry): entry.version for entry in imports}


@dataclass(frozen=True)
class Body:
    function: onnx.FunctionProto
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto]  # of the call, with the defaults filled in
    is_local: bool


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._local = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._refuse_endless(model.graph)

    def _refuse_endless(self, graph: onnx.GraphProto) -> None:
        """Refuses recursion, and a few functions that would expand into a vast graph."""
        calls = {key: [_key(node) for node in _all_nodes(function.node)] for key, function in self._local.items()}
        sizes: dict[_Key, int] = {}
        try:
            for key in TopologicalSorter(calls).static_order():
                sizes[key] = min(1 + sum(sizes[callee] for callee in calls.get(key, ())), MAX_EXPANDED_NODES + 1)
        except CycleError as cycle:
            raise ModelError(f"the function {cycle.args[1][0][1]!r} calls itself") from None
        if calls and sum(sizes.get(_key(node), 1) for node in _all_nodes(graph.node)) > MAX_EXPANDED_NODES:
            raise UnsupportedError(f"the model's functions expand to more than {MAX_EXPANDED_NODES} nodes")

    def unknown_operators(
        self, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int], handled: Container[str]
    ) -> dict[str, str]:
        """Each operator that cannot be translated, with the name of a node that uses it."""
        unknown: dict[str, str] = {}
        seen: set[_Key] = set()
        stack = list(nodes)[::-1]
        while stack:
            node = stack.pop()
            stack += [inner for graph in subgraphs(node) for inner in graph.node]
            if (key := _key(node)) not in seen:
                seen.add(key)
                if operator_name(node) in handled:
                    continue
                if key in self._local:
                    stack += self._local[key].node
                elif _schema_with_body(node, opsets) is None:
                    unknown[operator_name(node)] = label(node)
        return unknown

    def body(
        self,
        node: onnx.NodeProto,
        opsets: Mapping[str, int],
        attributes: Mapping[str, onnx.AttributeProto],
        inputs: Sequence[OnnxValue | None],
    ) -> Body:
        if (function := self._local.get(_key(node))) is not None:
            if any(node.input[len(function.input) :]) or any(node.output[len(function.output) :]):
                raise ModelError(
                    f"the function has {len(function.input)} inputs and {len(function.output)} outputs, "
                    f"but is called with {len(node.input)} and {len(node.output)}"
                )
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            inner = {**opsets, **{domain_of(entry): entry.version for entry in function.opset_import}}
            return Body(function, inner, {**defaults, **attributes}, True)
        schema = _schema_with_body(node, opsets)
        if schema is None:
            raise UnsupportedError(f"the operator {operator_name(node)} is not supported")
        defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
        function = _schema_body(schema, node, opsets[domain_of(node)], attributes, inputs)
        return Body(function, opsets_of(function.opset_import), {**defaults, **attributes}, False)


def _key(node: onnx.NodeProto) -> _Key:
    return domain_of(node), node.op_type, node.overload


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes and those of their subgraphs."""
    stack = list(nodes)
    while stack:
        yield (node := stack.pop())
        stack += [inner for graph in subgraphs(node) for inner in graph.node]


def _schema_with_body(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets[domain_of(node)], domain_of(node))
    except (onnx.defs.SchemaError, KeyError, TypeError):
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None  # type: ignore[attr-defined]


def _schema_body(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    opset: int,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[OnnxValue | None],
) -> onnx.FunctionProto:
    native: Any = schema
    versions = native.function_opset_versions or native.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if native.has_function:
        data = native.get_function_with_opset_version(version)
    else:
        call = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [_type_proto(value).SerializeToString() for value in inputs]
        try:
            data = native.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise ModelError(f"its attributes or input types are invalid: {error}") from None
    if not data:
        raise ModelError("its attributes or input types are invalid")
    function = onnx.FunctionProto.FromString(data)
    if schema.name == "Attention":
        _mask_softmaxes(function)
    return function


def _mask_softmaxes(function: onnx.FunctionProto) -> None:
    """ONNX's body makes NaN of a wholly masked row and then discards it, which would leave NaN in the gradient."""
    for node in function.node:
        if node.op_type == "Softmax":
            node.domain, node.op_type = MASKED_SOFTMAX.split("::")


def _type_proto(value: OnnxValue | None) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    code = onnx.TensorProto.STRING if value.dtype is STRING else onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy)
    return onnx.helper.make_tensor_type_proto(code, [size if isinstance(size, int) else None for size in value.shape])
