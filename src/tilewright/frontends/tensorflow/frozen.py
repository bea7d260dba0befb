"""A graph with its variables stored as constants, which is what every format but TFLite is loaded as."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.tensorflow.ends import Ends, Shape, chosen, narrowed, plain, sizes_of
from tilewright.frontends.tensorflow.framework import Choice, failing_as

# tf2onnx would drop an update, and so give right answers only once.
_STATEFUL = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter", "LookupTable")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
# tf2onnx computes with the ranges of a quantisation, and with the weights of a loop that it takes for an LSTM or GRU.
_NEED_CONSTANTS = ("FakeQuant", "QuantizeAndDequantize", "While", "StatelessWhile", "Enter")


@dataclass(frozen=True)
class Frozen:
    graph: Any  # a GraphDef
    inputs: Mapping[str, str]  # tensors, by their user's names
    outputs: Mapping[str, str]
    variables: Mapping[str, str] = field(default_factory=dict)  # names, by the node that holds each
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of inputs, where more is known than the graph says


def freeze(function: Any, inputs: Iterable[str], outputs: Iterable[str], variables: Mapping[int, str]) -> Frozen:
    """Of a concrete function, given names for its arguments, its results, and the `id` of each variable's handle."""
    definition = function.graph.as_graph_def()
    nodes = [*definition.node, *(node for inner in definition.library.function for node in inner.node_def)]
    if stateful := sorted({node.op for node in nodes if node.op.startswith(_STATEFUL)}):
        raise UnsupportedError(f"variables that change and lookup tables are not supported: {', '.join(stateful)}")
    with failing_as(UnsupportedError, "TensorFlow cannot freeze the model"):
        frozen = convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=True)
        captured = zip(reversed(function.captured_inputs), reversed(function.inputs), strict=False)
        return Frozen(
            frozen.graph.as_graph_def(),
            dict(zip(inputs, (tensor.name for tensor in frozen.inputs), strict=True)),
            dict(zip(outputs, (tensor.name for tensor in frozen.outputs), strict=True)),
            {inner.op.name: variables[id(handle)] for handle, inner in captured if id(handle) in variables},
        )


def cut(frozen: Frozen, choice: Choice) -> tuple[Any, Ends]:
    """The GraphDef between the chosen inputs and outputs. Its weights are placeholders too, which keeps their names
    and layouts from tf2onnx, and spares it from copying them."""
    nodes = {node.name: node for node in frozen.graph.node}

    def find(name: str) -> str | None:
        return (name if ":" in name else f"{name}:0") if node_of(name) in nodes else None

    inputs = chosen("inputs", frozen.inputs, choice.inputs, find)
    outputs = chosen("outputs", frozen.outputs, choice.outputs, find)
    if not outputs:
        raise InputError("outputs must name at least one tensor")
    needed = _needed(nodes, outputs.values(), set(inputs.values()))
    if choice.inputs is None and choice.outputs is not None:
        read = {*outputs.values(), *(find(name) for node in needed for name in node.input)}
        inputs = {name: tensor for name, tensor in inputs.items() if tensor in read}
    if missing := [node.name for node in needed if node.op == "Placeholder"]:
        raise InputError(f"the outputs depend on {missing}, which inputs leaves out")
    if variables := [node.name for node in needed if node.op in _VARIABLES]:
        raise ModelError(f"the graph is not frozen, as {variables[0]!r} is a variable: save it as a SavedModel")

    types = {name: _type_of(frozen.graph, nodes[node_of(tensor)], tensor) for name, tensor in inputs.items()}
    shapes = narrowed({name: frozen.shapes.get(name, shape) for name, (_, shape) in types.items()}, choice.shapes)
    graph = tf.compat.v1.GraphDef(versions=frozen.graph.versions, library=frozen.graph.library)
    fed = {tensor: f"tilewright/input_{n}:0" for n, tensor in enumerate(inputs.values())}
    for name, tensor in inputs.items():
        _add_placeholder(graph, plain(fed[tensor]), types[name][0], sizes_of(shapes[name]))
    weights = {}
    held = {_source(nodes, name) for node in needed if node.op.startswith(_NEED_CONSTANTS) for name in node.input}
    for node in needed:
        edges = [fed.get(find(name) or "", name) for name in node.input if _is_data(name, nodes)]
        if node.name not in held and not edges and (array := _weight_in(node)) is not None:
            weights[f"{node.name}:0"] = frozen.variables.get(node.name, node.name), array
            _add_placeholder(graph, node.name, node.attr["dtype"].type, array.shape)
        elif node.op == "PlaceholderWithDefault":  # which `inputs` does not name
            graph.node.add(name=node.name, op="Identity", input=edges, attr={"T": node.attr["dtype"]})
        else:
            graph.node.add(name=node.name, op=node.op, input=edges, attr=node.attr)
    _drop_hints(graph)
    inputs, outputs = ({name: fed.get(t, t) for name, t in ends.items()} for ends in (inputs, outputs))
    return graph, Ends(inputs, outputs, shapes, weights)


def node_of(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def _source(nodes: Mapping[str, Any], tensor: str) -> str:
    """The node that gives a tensor, looking through identities."""
    name = node_of(tensor)
    for _ in nodes:  # a damaged graph may have a cycle
        if name not in nodes or nodes[name].op != "Identity":
            break
        name = node_of(nodes[name].input[0])
    return name


def _is_data(edge: str, nodes: Mapping[str, Any]) -> bool:
    """Or else an edge that only orders effects. But TensorFlow 1 also ties a node to its branch or loop by one."""
    if not edge.startswith("^"):
        return True
    source = nodes.get(node_of(edge))
    pivots = [source, *(nodes.get(node_of(name)) for name in source.input[:1])] if source else []
    return any(node is not None and node.op in ("Switch", "Merge") for node in pivots)


def _needed(nodes: Mapping[str, Any], outputs: Iterable[str], inputs: Collection[str]) -> list[Any]:
    seen, stack = set(), list(outputs)
    while stack:
        name = node_of(tensor := stack.pop())
        if name not in seen and tensor not in inputs and f"{tensor}:0" not in inputs:
            if name not in nodes:
                raise ModelError(f"a node reads {tensor!r}, which the graph lacks")
            seen.add(name)
            stack += [edge for edge in nodes[name].input if _is_data(edge, nodes)]
    return [node for name, node in nodes.items() if name in seen]


def _type_of(graph: Any, node: Any, tensor: str) -> tuple[int, Shape | None]:
    if node.op in ("Placeholder", "PlaceholderWithDefault"):
        dtype, shape = (
            node.attr["dtype"].type,
            tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None),
        )
    else:
        with failing_as(InputError, f"TensorFlow cannot find the type of {tensor!r}"), tf.Graph().as_default():
            (found,) = tf.import_graph_def(graph, return_elements=[tensor], name="")
        dtype, shape = found.dtype.as_datatype_enum, found.shape
    return dtype, None if shape.rank is None else tuple(shape.as_list())


def _weight_in(node: Any) -> np.ndarray | None:
    if node.op != "Const" or not tf.as_dtype(node.attr["dtype"].type).is_floating:
        return None
    array: np.ndarray = tf.make_ndarray(node.attr["value"].tensor)
    return array if array.ndim and array.size else None


def _add_placeholder(graph: Any, name: str, dtype: int, shape: Iterable[int | None]) -> None:
    node = graph.node.add(name=name, op="Placeholder")
    node.attr["dtype"].type = dtype
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())


def _drop_hints(graph: Any) -> None:
    """Those that tie a node to the device of one that may be gone, or that keep a function from being inlined."""
    functions = graph.library.function
    for holder in [*graph.node, *functions, *(node for function in functions for node in function.node_def)]:
        for hint in ("_class", "_noinline", "_XlaMustCompile"):
            holder.attr.pop(hint, None)
