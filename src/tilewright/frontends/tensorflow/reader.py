"""Reads a GraphDef as plain nodes, with its calls inlined, and writes such nodes back for TensorFlow to examine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tensorflow.dataflow import MAX_NESTING, TOO_DEEP, Edge, Function, TfNode
from tilewright.frontends.tensorflow.frames import with_while_nodes

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_CALL_HINTS = ("config", "config_proto", "executor_type", "Tout")  # which do not change what a call gives
_LISTS = ("s", "i", "f", "b", "type", "shape", "tensor", "func")  # the fields of an attribute's list


def read_nodes(graph: Any) -> dict[str, TfNode]:
    """Returns a GraphDef's nodes by name. Those of a function that the node "f" calls are named "f/..."."""
    return _Reader(graph.library).nodes(graph.node, Edge.parse)


def as_graph_def(nodes: Iterable[TfNode], original: Any) -> Any:
    """Returns a GraphDef of nodes that were read from the `original` one."""
    graph = tf.compat.v1.GraphDef(versions=original.versions, library=original.library)
    for node in nodes:
        attributes = {name: value for name, value in node.proto.attr.items() if name != "_class"}  # a tie to a node
        graph.node.add(name=node.name, op=node.proto.op, input=map(str, node.inputs), attr=attributes)
    return graph


class _Reader:
    def __init__(self, library: Any) -> None:
        self._definitions = {function.signature.name: function for function in library.function}
        self._functions: dict[str, Function] = {}
        self._depth = 0

    def nodes(self, protos: Iterable[Any], edge_named: Callable[[str], Edge]) -> dict[str, TfNode]:
        nodes: dict[str, TfNode] = {}
        calls = []
        for proto in protos:
            if proto.name in nodes:
                raise ModelError(f"two nodes are named {proto.name!r}")
            nodes[proto.name] = node = self._node(proto, edge_named)
            if proto.op in self._definitions:
                calls.append((node, self._function(proto.op)))
            elif proto.op in _CALLS and node.attributes.keys() <= {"f", *_CALL_HINTS}:
                calls.append((node, node.attributes["f"]))
        for call, function in calls:
            _inline(call, function, nodes)
        return nodes

    def _node(self, proto: Any, edge_named: Callable[[str], Edge]) -> TfNode:
        inputs = tuple(edge_named(text) for text in proto.input if not text.startswith("^"))
        controls = tuple(text[1:] for text in proto.input if text.startswith("^"))
        if (signature := self._signature(proto.op)) is None:
            return TfNode(proto.name, proto.op, inputs, controls=controls, is_stateful=True, proto=proto)
        given = _with_defaults(proto, signature)
        implied = {name for arg in signature.input_arg for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)}
        attributes = {
            name: self._attribute(value)
            for name, value in given.items()
            if name not in implied and not name.startswith("_")  # which marks a hint to TensorFlow's own runtime
        }
        types = tuple(name for arg in signature.output_arg for name in _types_of(arg, given))
        return TfNode(proto.name, proto.op, inputs, attributes, controls, types, signature.is_stateful, proto)

    def _signature(self, operator: str) -> Any:
        return self._definitions[operator].signature if operator in self._definitions else op_def_registry.get(operator)

    def _attribute(self, value: Any) -> Any:
        kind = value.WhichOneof("value")
        if kind in ("list", None):
            return [self._item(field, item) for field in _LISTS for item in getattr(value.list, field)]
        return self._item(kind, getattr(value, kind))

    def _item(self, kind: str, item: Any) -> Any:
        match kind:
            case "s":
                return item.decode(errors="surrogateescape")
            case "type":
                return _type_name(item)
            case "shape":
                return None if item.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in item.dim)
            case "tensor":
                return None if _type_name(item.dtype) in ("variant", "resource") else tf.make_ndarray(item)
            case "func":
                return self._function(item.name)
        return item

    def _function(self, name: str) -> Function:
        if name not in self._functions:
            if name not in self._definitions:
                raise ModelError(f"a node calls the function {name!r}, which the graph lacks")
            if self._depth >= MAX_NESTING:
                raise UnsupportedError(TOO_DEEP)
            self._depth += 1
            self._functions[name] = self._read_function(self._definitions[name])
            self._depth -= 1
        return self._functions[name]

    def _read_function(self, definition: Any) -> Function:
        protos = {proto.name: proto for proto in definition.node_def}

        def edge_named(text: str) -> Edge:
            """Inside a function, an edge is a parameter's name, or "node:output:position in that output"."""
            if ":" not in text:
                return _parameter(text)
            node, output, *position = text.split(":")
            return Edge(node, self._first_of(protos[node], output) + int(position[0] if position else 0))

        parameters = tuple(_parameter(arg.name) for arg in definition.signature.input_arg)
        results = tuple(edge_named(definition.ret[arg.name]) for arg in definition.signature.output_arg)
        # Inlining would give the loops of two calls one frame, so they are found first.
        return with_while_nodes(Function(parameters, self.nodes(definition.node_def, edge_named), results))

    def _first_of(self, proto: Any, output: str) -> int:
        """Returns how many tensors a node gives before its output of this name."""
        signature, count = self._signature(proto.op), 0
        for arg in signature.output_arg if signature else ():
            if arg.name == output:
                break
            count += len(_types_of(arg, _with_defaults(proto, signature)))
        return count


def _parameter(name: str) -> Edge:
    return Edge(f"<{name}>")  # which no node can be named


def _with_defaults(proto: Any, signature: Any) -> Mapping[str, Any]:
    defaults = {
        attribute.name: attribute.default_value for attribute in signature.attr if attribute.HasField("default_value")
    }
    return defaults | dict(proto.attr)


def _types_of(arg: Any, attributes: Mapping[str, Any]) -> list[str]:
    """Returns the type of each tensor in one of an operator's outputs, which may be a list."""
    if arg.type_list_attr:
        return [_type_name(code) for code in attributes[arg.type_list_attr].list.type]
    count: int = attributes[arg.number_attr].i if arg.number_attr else 1
    return [_type_name(attributes[arg.type_attr].type if arg.type_attr else arg.type)] * count


def _type_name(code: int) -> str:
    return str(tf.as_dtype(code).base_dtype.name) if code else "invalid"


def _inline(call: TfNode, function: Function, nodes: dict[str, TfNode]) -> None:
    """Adds a function's nodes to a graph. The call becomes an IdentityN of their results."""
    if len(call.inputs) != len(function.parameters):
        raise ModelError(
            f"{call.name!r} gives {len(call.inputs)} arguments to a function of {len(function.parameters)}"
        )
    prefix = f"{call.name}/"
    while any(prefix + name in nodes for name in function.nodes):
        prefix += "_"
    arguments = dict(zip(function.parameters, call.inputs, strict=True))

    def outer(edges: Iterable[Edge]) -> tuple[Edge, ...]:
        return tuple(arguments.get(edge) or Edge(prefix + edge.node, edge.output) for edge in edges)

    for name, node in function.nodes.items():
        controls = tuple(prefix + control for control in node.controls)
        nodes[prefix + name] = replace(node, name=prefix + name, inputs=outer(node.inputs), controls=controls)
    proto = tf.compat.v1.NodeDef(op="IdentityN")
    proto.attr["T"].list.type.extend(tf.as_dtype(name).as_datatype_enum for name in call.output_types)
    nodes[call.name] = replace(call, operator="IdentityN", inputs=outer(function.results), attributes={}, proto=proto)
