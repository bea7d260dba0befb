"""Opens and compiles a model as a session's options ask."""

from __future__ import annotations

import os
from pathlib import Path

import onnx

from tilewright.api.model import Model, compile
from tilewright.errors import Error, ModelError
from tilewright.frontends.onnx.interface import declared_port
from tilewright.frontends.onnx.source import OnnxSource
from tilewright.onnxruntime import environment
from tilewright.onnxruntime.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile, refused, translated
from tilewright.onnxruntime.options import DATA_FOLDER, SessionOptions
from tilewright.runtime.files import refuse_overwriting, writing


def outline_of(given: str | bytes) -> onnx.ModelProto:
    """Parses a model, without its large weights."""
    if isinstance(given, str) and not os.path.exists(given):
        raise NoSuchFile(f"there is no file {given}")
    if isinstance(given, str) and given.lower().endswith(".ort"):
        raise refused(f"the ORT format of {given}: use the .onnx file that it was made from")
    try:
        return OnnxSource(given).parse()[0]
    except ModelError as error:
        raise InvalidProtobuf(str(error)) from None


def compiled(given: str | bytes, outline: onnx.ModelProto, options: SessionOptions) -> Model:
    is_edited = options._initializers or (isinstance(given, bytes) and DATA_FOLDER in options._entries)
    try:
        model = compile(
            _whole_model(given, options) if is_edited else given,
            _fixed_shapes(outline, options),
            threads=options.intra_op_num_threads if options.intra_op_num_threads > 0 else None,
            seed=environment.seed,
        )
        if options.optimized_model_filepath:
            _write_copy(given, options)
    except Error as error:
        raise translated(error) from None
    return model


def _fixed_shapes(model: onnx.ModelProto, options: SessionOptions) -> dict[str, list[int | str]]:
    """Returns the shape of each input that has a size which the options fix."""
    stored = {tensor.name for tensor in model.graph.initializer}
    shapes = {}
    for info in model.graph.input:
        dims = info.type.tensor_type.shape.dim
        fixed = [
            options._sizes_by_name.get(dim.dim_param, options._sizes_by_denotation.get(dim.denotation.lower()))
            for dim in dims
        ]
        if info.name not in stored and any(size is not None for size in fixed):
            declared = declared_port(info.name, info.type).shape or ()
            shapes[info.name] = [own if size is None else size for own, size in zip(declared, fixed, strict=True)]
    return shapes


def _whole_model(given: str | bytes, options: SessionOptions) -> onnx.ModelProto:
    """Returns the model with all its weights inside it, and with those of the options in place of its own."""
    model = onnx.ModelProto.FromString(Path(given).read_bytes() if isinstance(given, str) else given)
    for tensor in model.graph.initializer:
        if (array := options._initializers.get(tensor.name)) is not None:
            replacement = onnx.numpy_helper.from_array(array, tensor.name)
            if (replacement.data_type, replacement.dims) != (tensor.data_type, tensor.dims):
                raise InvalidArgument(f"the initializer {tensor.name!r} has another type or shape than the model's")
            tensor.CopyFrom(replacement)
    folder = os.path.dirname(given) if isinstance(given, str) else options._entries.get(DATA_FOLDER)
    try:
        if folder is not None:
            onnx.load_external_data_for_model(model, folder)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise Fail(f"cannot read the model's external data: {error}") from None
    return model


def _write_copy(given: str | bytes, options: SessionOptions) -> None:
    """Programs open the optimised model later. Compiled code is no ONNX graph, so they get the model as it came."""
    path = Path(options.optimized_model_filepath)
    if path.suffix.lower() == ".ort":
        raise refused(f"the ORT format, which optimized_model_filepath={str(path)!r} asks for")
    refuse_overwriting("optimized_model_filepath", path, OnnxSource(given).files)
    data = OnnxSource(_whole_model(given, options)).for_peers()
    assert isinstance(data, bytes)
    with writing(path) as file:
        file.write(data)
