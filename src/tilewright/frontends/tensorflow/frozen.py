"""A graph with its variables stored as constants, which is what every format is loaded as."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tilewright.errors import UnsupportedError
from tilewright.frontends.tensorflow.dataflow import Edge, TfNode, constant_node
from tilewright.frontends.tensorflow.ends import Shape
from tilewright.frontends.tensorflow.framework import failing_as
from tilewright.frontends.tensorflow.reader import read_nodes

# No result need depend on an update, so pruning would drop it, and the model would be right only once.
_STATEFUL = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign", "LookupTable")
REFERENCE_VARIABLES = ("Variable", "VariableV2")  # of TensorFlow 1
PLACEHOLDERS = ("Placeholder", "PlaceholderV2")


@dataclass(frozen=True)
class Frozen:
    graph: Any  # the GraphDef
    nodes: Mapping[str, TfNode]
    inputs: Mapping[str, Edge]  # by their user's names
    outputs: Mapping[str, Edge]
    variables: Mapping[str, str] = field(default_factory=dict)  # names, by the node that holds each
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of inputs, where more is known than the graph says


def freeze(function: Any, inputs: Iterable[str], outputs: Iterable[str], variables: Mapping[int, str]) -> Frozen:
    """Of a concrete function, given names for its arguments, its results, and the `id` of each variable's handle."""
    graph = function.graph.as_graph_def()
    protos = [*graph.node, *(proto for inner in graph.library.function for proto in inner.node_def)]
    if stateful := sorted({proto.op for proto in protos if proto.op.startswith(_STATEFUL)}):
        raise UnsupportedError(f"variables that change and lookup tables are not supported: {', '.join(stateful)}")
    with failing_as(UnsupportedError, "TensorFlow cannot freeze the model"):
        nodes = read_nodes(graph)
        count = len(function.inputs) - len(function.captured_inputs)
        captured = {
            inner.op.name: outer for inner, outer in zip(function.inputs[count:], function.captured_inputs, strict=True)
        }
        for name, value in _stored_values(function, captured).items():
            stored = constant_node(name, np.asarray(value.numpy()), value.dtype.name)
            nodes[name] = replace(stored, proto=nodes[name].proto)  # TensorFlow still sees a handle, to infer shapes
        return Frozen(
            graph,
            nodes,
            dict(zip(inputs, (Edge.parse(tensor.name) for tensor in function.inputs[:count]), strict=True)),
            dict(zip(outputs, (Edge.parse(tensor.name) for tensor in function.outputs), strict=True)),
            {name: variables[id(handle)] for name, handle in captured.items() if id(handle) in variables},
        )


def _stored_values(function: Any, captured: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the variables and captured tensors of a function, by the node that stands for each."""
    by_handle = {id(variable.handle): variable for variable in function.graph.variables}
    values = {name: by_handle.get(id(tensor), tensor) for name, tensor in captured.items()}
    # The variables of TensorFlow 1 have no handles. They live in the runtime, and only running a graph reads them.
    if old := [operation for operation in function.graph.get_operations() if operation.type in REFERENCE_VARIABLES]:
        with function.graph.as_default():
            reads = [tf.identity(operation.outputs[0]) for operation in old]
        values.update(zip((operation.name for operation in old), function.prune([], reads)(), strict=True))
    return values
