"""Opens a Keras model in Keras's safe mode, and traces it for inference."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving.serialization_lib import SafeModeScope

from tilewright.errors import ModelError, ResourceError, UnsupportedError
from tilewright.frontends.interface import distinct_names
from tilewright.frontends.tensorflow.ends import Shape, narrowed, sizes_of
from tilewright.frontends.tensorflow.framework import Choice, failing_as
from tilewright.frontends.tensorflow.frozen import Frozen, freeze

_ADVICE = "If it has Python code of its own, load it yourself and call `model.export(FOLDER)`"


def load_keras(path: Path, choice: Choice, suffix: str = ".keras") -> Frozen:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ResourceError(f"Keras is set to use {backend}: run with KERAS_BACKEND=tensorflow")
    model = _load(path, suffix)
    with failing_as(UnsupportedError, "Keras cannot trace the model"):
        return _traced(_functional(model, choice), choice)


def _load(path: Path, suffix: str) -> Any:
    with (
        failing_as(ModelError, f"Keras cannot load the model in safe mode. {_ADVICE}. Keras says"),
        tempfile.TemporaryDirectory() as folder,
        SafeModeScope(True),  # even if the process has turned that off
    ):
        if path.is_file() and path.suffix != suffix:  # by which Keras goes
            path = Path(shutil.copyfile(path, Path(folder, f"model{suffix}")))
        return keras.saving.load_model(path, compile=False, safe_mode=True)


def _functional(model: Any, choice: Choice) -> Any:
    """A model with declared inputs, and an output for each layer that the choice names."""
    if not getattr(model, "inputs", None):
        raise UnsupportedError("the model declares no inputs: call it once, and then `model.export(FOLDER)`")
    own = _outputs_of(model)
    layers = {layer.name: layer for layer in model.layers}
    if inner := [name for name in choice.outputs or () if name not in own and name in layers]:
        own |= {name: layers[name].output for name in inner}
    return keras.Model(model.inputs, own) if inner else model


def _outputs_of(model: Any) -> dict[str, Any]:
    """By their keys, if the model returns a dict, and else by the layers that give them."""
    if isinstance(structure := getattr(model, "_outputs_struct", None), dict) and len(structure) == len(model.outputs):
        return dict(structure)
    names = distinct_names([tensor._keras_history.operation.name for tensor in model.outputs])
    return dict(zip(names, model.outputs, strict=True))


def _traced(model: Any, choice: Choice) -> Frozen:
    inputs: Mapping[str, Any] = {tensor.name: tensor for tensor in model.inputs}
    declared: dict[str, Shape] = {
        name: tuple("batch" if size is None and not axis else size for axis, size in enumerate(tensor.shape))
        for name, tensor in inputs.items()
    }
    if any(tensor.sparse or tensor.ragged for tensor in inputs.values()):
        raise UnsupportedError("sparse and ragged inputs are not supported")
    shapes = narrowed(declared, {name: shape for name, shape in choice.shapes.items() if name in inputs})
    outputs = _outputs_of(model)
    flat = keras.Model(list(inputs.values()), list(outputs.values()))

    def call(*tensors: Any) -> Any:
        return tf.nest.flatten(flat(list(tensors), training=False))

    specs = [tf.TensorSpec(sizes_of(shapes[name]), tensor.dtype) for name, tensor in inputs.items()]
    function = tf.function(call).get_concrete_function(*specs)
    variables = {id(variable.value.handle): variable.path for variable in model.variables}
    return dataclasses.replace(freeze(function, inputs, outputs, variables), shapes=declared)
