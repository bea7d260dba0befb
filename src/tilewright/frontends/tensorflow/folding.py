"""Has TensorFlow work out the constants that come from operators with no handler, such as weights stored as bytes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tilewright.frontends.tensorflow.call import is_supported
from tilewright.frontends.tensorflow.dataflow import Edge, Function, TfNode, constant_node
from tilewright.frontends.tensorflow.pruning import pruned
from tilewright.frontends.tensorflow.reader import as_graph_def


def with_constants_folded(function: Function, original: Any) -> Function:
    """`original` is the GraphDef that the function was read from."""
    fixed: dict[str, TfNode] = {}
    for node in function.steps:
        if _may_fold(node) and all(edge.node in fixed and edge not in function.parameters for edge in node.inputs):
            fixed[node.name] = node
    wanted = [node for node in fixed.values() if not is_supported(node.operator)]
    edges = tuple(Edge(node.name, output) for node in wanted for output in range(len(node.output_types)))
    if not edges or (values := _evaluated(Function((), fixed, edges), original)) is None:
        return function
    nodes = dict(function.nodes)
    for node in wanted:
        if len(node.output_types) == 1:
            nodes[node.name] = constant_node(node.name, values[Edge(node.name)], node.output_types[0])
            continue
        names = [f"{node.name}:{output}" for output in range(len(node.output_types))]
        for output, (name, type_name) in enumerate(zip(names, node.output_types, strict=True)):
            nodes[name] = constant_node(name, values[Edge(node.name, output)], type_name)
        nodes[node.name] = TfNode(node.name, "IdentityN", tuple(map(Edge, names)))
    return pruned(replace(function, nodes=nodes))


def _may_fold(node: TfNode) -> bool:
    """A weight may be replaced later. A node with no inputs that is no Const may come from anywhere."""
    if node.proto is None or node.is_stateful or node.functions:
        return False
    return bool(node.inputs) or (node.proto.op == "Const" and not node.is_weight)


def _evaluated(function: Function, original: Any) -> dict[Edge, np.ndarray] | None:
    """Returns None if TensorFlow fails too. The operators are then reported as not supported."""
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(as_graph_def(function.steps, original), name="")
            values = session.run([f"{edge.node}:{edge.output}" for edge in function.results])
    except (tf.errors.OpError, ValueError, TypeError):
        return None
    return {edge: np.asarray(value) for edge, value in zip(function.results, values, strict=True)}
