"""Cuts a frozen graph between the inputs and outputs that its user has chosen."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import tensorflow as tf

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.interface import distinct_names
from tilewright.frontends.tensorflow.dataflow import Edge, Function
from tilewright.frontends.tensorflow.ends import Shape, chosen, narrowed
from tilewright.frontends.tensorflow.folding import with_constants_folded
from tilewright.frontends.tensorflow.frames import with_while_nodes
from tilewright.frontends.tensorflow.framework import Choice, failing_as
from tilewright.frontends.tensorflow.frozen import PLACEHOLDERS, REFERENCE_VARIABLES, Frozen
from tilewright.frontends.tensorflow.importer import TfModel, refuse_unknown
from tilewright.frontends.tensorflow.pruning import pruned
from tilewright.frontends.tensorflow.reader import as_graph_def
from tilewright.frontends.tensorflow.values import element_type
from tilewright.ir.program import Port

_VARIABLES = (*REFERENCE_VARIABLES, "VarHandleOp")


def cut(frozen: Frozen, choice: Choice) -> TfModel:
    """Returns the model between the chosen inputs and outputs."""

    def find(name: str) -> Edge | None:
        edge = Edge.parse(name)
        node = frozen.nodes.get(edge.node)
        return edge if node is not None and edge.output < max(len(node.output_types), 1) else None

    inputs = chosen("inputs", frozen.inputs, choice.inputs, find)
    outputs = chosen("outputs", frozen.outputs, choice.outputs, find)
    if not outputs:
        raise InputError("outputs must name at least one tensor")
    with failing_as(ModelError, "the graph is invalid"):
        function = pruned(with_while_nodes(Function(tuple(inputs.values()), frozen.nodes, tuple(outputs.values()))))
    if choice.inputs is None and choice.outputs is not None:
        read = set(function.edges_read)
        inputs = {name: edge for name, edge in inputs.items() if edge in read}
    if missing := [node.name for node in function.steps if node.operator in PLACEHOLDERS]:
        raise InputError(f"the outputs depend on {missing}, which inputs leaves out")
    if variables := [node.name for node in function.steps if node.operator in _VARIABLES]:
        raise ModelError(f"the graph is not frozen, as {variables[0]!r} is a variable: save it as a SavedModel")
    function = with_constants_folded(replace(function, parameters=tuple(inputs.values())), frozen.graph)
    refuse_unknown(function)
    declared = {name: frozen.shapes.get(name) or _shape_of(frozen, edge) for name, edge in inputs.items()}
    shapes = narrowed(declared, choice.shapes)
    input_ports = [_port(frozen, name, edge, shapes[name]) for name, edge in inputs.items()]
    output_ports = [
        _port(frozen, name, edge) for name, edge in zip(_apart(outputs, inputs), outputs.values(), strict=True)
    ]
    return TfModel(function, tuple(input_ports), tuple(output_ports), frozen.variables)


def _apart(outputs: Iterable[str], inputs: Iterable[str]) -> list[str]:
    """Returns the names of the outputs, with a number after any that an input has too."""
    taken = list(inputs)
    return distinct_names([*taken, *outputs])[len(taken) :]


def _port(frozen: Frozen, name: str, edge: Edge, shape: Shape | None = None) -> Port:
    node = frozen.nodes[edge.node]
    if not node.output_types:
        raise InputError(f"{name!r} cannot be an input or output: the type of its {node.operator} node is not known")
    try:
        dtype = element_type(node.output_types[edge.output])
    except UnsupportedError as error:
        raise UnsupportedError(f"{name!r} cannot be an input or output: {error}") from None
    if shape is None:
        return Port(name, dtype, None)
    return Port(name, dtype, tuple(f"{name}.{axis}" if size is None else size for axis, size in enumerate(shape)))


def _shape_of(frozen: Frozen, edge: Edge) -> Shape | None:
    node = frozen.nodes[edge.node]
    if node.operator in (*PLACEHOLDERS, "PlaceholderWithDefault"):
        declared: Shape | None = node.attributes.get("shape")
        return declared
    with failing_as(InputError, f"TensorFlow cannot find the shape of {str(edge)!r}"), tf.Graph().as_default():
        graph = as_graph_def(frozen.nodes.values(), frozen.graph)
        (found,) = tf.import_graph_def(graph, return_elements=[f"{edge.node}:{edge.output}"], name="")
    return None if found.shape.rank is None else tuple(found.shape.as_list())
