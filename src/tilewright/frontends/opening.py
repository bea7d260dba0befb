"""Opens a model of any format as a source."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from tilewright.errors import InputError
from tilewright.frontends.formats import MxnetCheckpoint, TensorFlowFile, TfliteFile, TorchArchive, identify
from tilewright.frontends.mxnet.source import MxnetSource
from tilewright.frontends.onnx.importer import CustomOperator
from tilewright.frontends.onnx.source import OnnxSource
from tilewright.frontends.source import Source
from tilewright.frontends.tensorflow.source import TensorFlowSource
from tilewright.frontends.tflite.source import TfliteSource
from tilewright.frontends.torch.source import TorchSource


def source_of(given: object, custom: Mapping[str, CustomOperator] | None = None) -> Source:
    """For a path of any format, or ONNX in memory."""
    if not isinstance(given, str | os.PathLike):
        return OnnxSource(given, custom)
    label = os.fsdecode(given)
    found = identify(Path(os.path.expanduser(label)).absolute(), label)
    if found is not None and custom:
        raise InputError(f"ops defines operators of ONNX, and {label} is not an ONNX model")
    match found:
        case TensorFlowFile():
            return TensorFlowSource(found, label)
        case TfliteFile():
            return TfliteSource(found, label)
        case TorchArchive():
            return TorchSource(found, label)
        case MxnetCheckpoint():
            return MxnetSource(found, label)
    return OnnxSource(given, custom)
