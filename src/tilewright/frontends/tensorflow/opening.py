"""Opens a file in any of TensorFlow's formats. Importing this module imports TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import tensorflow as tf

from tilewright.errors import InputError
from tilewright.frontends.tensorflow.cutting import cut
from tilewright.frontends.tensorflow.framework import Choice, Kind
from tilewright.frontends.tensorflow.frozen import Frozen
from tilewright.frontends.tensorflow.importer import TfModel
from tilewright.frontends.tensorflow.keras_models import load_keras
from tilewright.frontends.tensorflow.loaders import load_graph_def, load_graph_text, load_saved_model

_LOADERS: Mapping[Kind, Callable[[Path, Choice], Frozen]] = {
    Kind.SAVED_MODEL: load_saved_model,
    Kind.GRAPH_DEF: load_graph_def,
    Kind.GRAPH_TEXT: load_graph_text,
    Kind.KERAS: load_keras,
    Kind.KERAS_HDF5: functools.partial(load_keras, suffix=".h5"),
}


def open_model(path: Path, kind: Kind, choice: Choice) -> TfModel:
    if choice.signature is not None and kind is not Kind.SAVED_MODEL:
        raise InputError(f"{kind.value} has no signatures to choose from")
    with tf.device("/cpu:0"):
        return cut(_LOADERS[kind](path, choice), choice)
