"""Has tf2onnx translate a model node for node. Its optimisers stay off: our passes do their work, and keep names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import handler, tf_loader, tfonnx

from tilewright.errors import InputError, UnsupportedError
from tilewright.frontends.faults import unsupported
from tilewright.frontends.tensorflow.ends import Ends
from tilewright.frontends.tensorflow.framework import Choice, Kind, failing_as
from tilewright.frontends.tensorflow.frozen import Frozen, cut
from tilewright.frontends.tensorflow.keras_models import load_keras
from tilewright.frontends.tensorflow.loaders import load_graph_def, load_graph_text, load_saved_model
from tilewright.frontends.tensorflow.sizes import widen_sizes
from tilewright.frontends.tensorflow.supplements import add_functions, supplement

OPSET = 18  # the latest that tf2onnx writes

_LOADERS: Mapping[Kind, Callable[[Path, Choice], Frozen]] = {
    Kind.SAVED_MODEL: load_saved_model,
    Kind.GRAPH_DEF: load_graph_def,
    Kind.GRAPH_TEXT: load_graph_text,
    Kind.KERAS: load_keras,
    Kind.KERAS_HDF5: functools.partial(load_keras, suffix=".h5"),
}


def convert(path: Path, kind: Kind, choice: Choice) -> onnx.ModelProto:
    if choice.signature is not None and kind is not Kind.SAVED_MODEL:
        raise InputError(f"{kind.value} has no signatures to choose from")
    with tf.device("/cpu:0"), failing_as(UnsupportedError, "tf2onnx cannot convert the model"):
        definition, ends = cut(_LOADERS[kind](path, choice), choice)
        with tf.Graph().as_default() as graph:
            definition = tf_loader.tf_optimize(*_tensors_of(ends), definition)  # which inlines functions
            tf.import_graph_def(definition, name="")
            return _translated(graph, ends)


def _tensors_of(ends: Ends) -> tuple[list[str], list[str]]:
    return [*ends.inputs.values(), *ends.weights], list(dict.fromkeys(ends.outputs.values()))


def _translated(graph: Any, ends: Ends, **options: str) -> onnx.ModelProto:
    known, unknown = handler.tf_op.create_mapping(OPSET, None), dict[str, str]()

    def note_unknown(graph: Any, nodes: Sequence[Any]) -> Sequence[Any]:
        """Runs after tf2onnx's own rewriters, which take away some operators that it has no handler for."""
        for node in graph.extract_sub_graph_nodes(graph.outputs):
            if node.type == "Reshape":
                node.set_attr("allowzero", 1)  # in TensorFlow a size of 0 is just that, and copies no axis
            if node.type not in known:
                supplement(node)
            if node.type not in known and not node.need_skip():
                unknown.setdefault(node.type, node.name)
        return nodes

    inputs, outputs = _tensors_of(ends)
    try:
        translated = tfonnx.process_tf_graph(
            graph, opset=OPSET, input_names=inputs, output_names=outputs, custom_rewriter=[note_unknown], **options
        )
    finally:
        if unknown:  # which explains any other failure
            raise UnsupportedError(unsupported(sorted(unknown.items())))
    model: onnx.ModelProto = translated.make_model("")
    widen_sizes(model.graph)
    _drop_zero_seeds(model.graph)
    _give_ends(model.graph, ends)
    add_functions(model, OPSET)
    return model


def _drop_zero_seeds(graph: onnx.GraphProto) -> None:
    """In TensorFlow a seed of zero means none. tf2onnx copies it, and then all such nodes would draw alike."""
    for node in graph.node:
        for attribute in list(node.attribute):
            if attribute.type == onnx.AttributeProto.GRAPH:
                _drop_zero_seeds(attribute.g)
            elif attribute.name == "seed" and not onnx.helper.get_attribute_value(attribute):
                node.attribute.remove(attribute)


def _give_ends(graph: onnx.GraphProto, ends: Ends) -> None:
    """Gives the inputs, weights and outputs their user's names, through an Identity each, and stores the weights."""
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    if missing := [info.name for info in graph.input if info.name not in _tensors_of(ends)[0]]:
        raise InputError(f"the outputs depend on {missing}, which inputs leaves out")
    taken = {*types, *(t.name for t in graph.initializer), *(name for node in graph.node for name in node.output)}

    def free(name: str, tensor: str) -> str:
        stem, count = name, 0
        while name in taken and name != tensor:
            name = f"{stem}_{(count := count + 1)}"
        taken.add(name)
        return name

    def links(pairs: Sequence[tuple[str, str]]) -> list[onnx.NodeProto]:
        return [onnx.helper.make_node("Identity", [old], [new]) for old, new in pairs if old != new]

    del graph.input[:], graph.output[:]
    before, after = [], []
    for name, tensor in ends.inputs.items():
        graph.input.append(onnx.helper.make_tensor_value_info(free(name, tensor), types[tensor], ends.shapes[name]))
        before.append((graph.input[-1].name, tensor))
    for name, tensor in ends.outputs.items():
        graph.output.append(onnx.helper.make_tensor_value_info(free(name, tensor), types[tensor], None))
        after.append((tensor, graph.output[-1].name))
    for tensor, (name, array) in ends.weights.items():
        graph.initializer.append(onnx.numpy_helper.from_array(array, free(name, tensor)))
        before.append((graph.initializer[-1].name, tensor))
    nodes = [*links(before), *graph.node, *links(after)]
    del graph.node[:]
    graph.node.extend(nodes)
