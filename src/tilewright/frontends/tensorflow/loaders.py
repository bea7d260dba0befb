"""Opens a SavedModel or a GraphDef with TensorFlow's own loaders."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.saved_model.loader_impl import parse_saved_model

from tilewright.errors import ModelError
from tilewright.frontends.tensorflow.dataflow import Edge
from tilewright.frontends.tensorflow.ends import plain
from tilewright.frontends.tensorflow.framework import Choice, failing_as
from tilewright.frontends.tensorflow.frozen import PLACEHOLDERS, Frozen, freeze
from tilewright.frontends.tensorflow.reader import read_nodes

_NOT_RESULTS = ("Const", *PLACEHOLDERS, "PlaceholderWithDefault", "NoOp", "Assert")


def load_saved_model(path: Path, choice: Choice) -> Frozen:
    with failing_as(ModelError, "TensorFlow cannot load the SavedModel"):
        tags = [list(graph.meta_info_def.tags) for graph in parse_saved_model(str(path)).meta_graphs]
        loaded = tf.saved_model.load(str(path), tags=["serve"] if ["serve"] in tags else tags[0])
    if not loaded.signatures:
        raise ModelError("the SavedModel has no signature: save it with `signatures=`, or with Keras's `export`")
    function = loaded.signatures[choice.among(loaded.signatures)]
    variables = {id(variable.handle): plain(variable.name) for variable in function.graph.variables}
    # The keywords are in the order of the function's inputs, and its results in the order of their keys.
    return freeze(function, function._arg_keywords, sorted(function.structured_outputs), variables)


def load_graph_def(path: Path, choice: Choice) -> Frozen:
    with failing_as(ModelError, "the GraphDef is cut short or damaged"):
        return with_ends(tf.compat.v1.GraphDef.FromString(path.read_bytes()))


def load_graph_text(path: Path, choice: Choice) -> Frozen:
    with failing_as(ModelError, "the text is not that of a GraphDef"):
        return with_ends(text_format.Parse(path.read_bytes(), tf.compat.v1.GraphDef()))


def with_ends(graph: Any) -> Frozen:
    """A GraphDef declares nothing: its inputs are its placeholders, and its outputs the nodes that none reads."""
    read = {Edge.parse(text.removeprefix("^")).node for proto in graph.node for text in proto.input}
    inputs = [proto.name for proto in graph.node if proto.op in PLACEHOLDERS]
    outputs = [proto.name for proto in graph.node if proto.name not in read and proto.op not in _NOT_RESULTS]
    return Frozen(
        graph, read_nodes(graph), {name: Edge(name) for name in inputs}, {name: Edge(name) for name in outputs}
    )
