"""`from_tensorflow`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tilewright.api.graph import ModelGraph
from tilewright.api.model import FilePath
from tilewright.driver.variants import without_feeds
from tilewright.errors import InputError, ModelError
from tilewright.frontends.formats import TensorFlowFile, TfliteFile, identify
from tilewright.frontends.interface import Shapes, checked_names, checked_request
from tilewright.frontends.onnx.source import OnnxSource
from tilewright.frontends.source import Source
from tilewright.frontends.tensorflow.source import TensorFlowSource
from tilewright.frontends.tflite.source import TfliteSource
from tilewright.runtime.files import path_of


def from_tensorflow(
    path: FilePath,
    shapes: Shapes | None = None,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
) -> ModelGraph:
    """Imports a TensorFlow model as a `Graph`.

    Args:
        path: A SavedModel, a frozen GraphDef, a Keras model or a TFLite model.
        shapes: As for `compile`.
        inputs: The names of any tensors, to feed instead of the model's own inputs.
        outputs: The names of any tensors, or of a Keras model's layers, to return instead of the model's own outputs.
        signature: The signature to take from a SavedModel or a TFLite model. The default is its only one, or else
            "serving_default".

    Example:
        graph = tw.from_tensorflow("saved_model/", signature="serving_default")
    """
    if signature is not None and not isinstance(signature, str):
        raise InputError(f"signature must be a name, but is {signature!r}")
    request = dataclasses.replace(checked_request(shapes, outputs), open_weights=True)
    label = str(path := path_of(path))
    if not isinstance(file := identify(path.absolute(), label), TensorFlowFile | TfliteFile):
        if file is None:
            OnnxSource(path).parse()  # which explains a file that is missing, empty or unknown
        raise ModelError(f"{label} is not in one of TensorFlow's formats, but `compile` takes it")
    names = checked_names("inputs", inputs)
    source: Source
    if isinstance(file, TfliteFile):
        source = TfliteSource(file, label, names, signature)
    else:
        source = TensorFlowSource(file, label, names, signature)
    with without_feeds():
        return ModelGraph(source.load(request).program)
