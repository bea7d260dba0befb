"""The inputs and outputs that an ONNX model declares."""

from __future__ import annotations

import onnx

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.reader import element_type
from tilewright.ir.program import Port


def declared_port(name: str, kind: onnx.TypeProto) -> Port:
    optional = kind.HasField("optional_type")
    kind = kind.optional_type.elem_type if optional else kind
    sequence = kind.HasField("sequence_type")
    kind = kind.sequence_type.elem_type if sequence else kind
    if kind.HasField("map_type") and not optional:
        shape_of_values = (f"{name}.length", f"{name}.keys") if sequence else (f"{name}.keys",)
        value_dtype = declared_port(name, kind.map_type.value_type).dtype
        return Port(name, value_dtype, shape_of_values, key_dtype=element_type(kind.map_type.key_type))
    if not kind.HasField("tensor_type"):
        if kind.WhichOneof("value") is None:
            raise ModelError(f"{name!r} has no type")
        raise UnsupportedError(f"{name!r} has a {kind.WhichOneof('value')}, which is not supported")
    shape = None
    if kind.tensor_type.HasField("shape"):
        shape = tuple(_declared_size(dim, f"{name}.{axis}") for axis, dim in enumerate(kind.tensor_type.shape.dim))
    return Port(name, element_type(kind.tensor_type.elem_type), shape, sequence, optional)


def _declared_size(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    name = dim.dim_param
    # Exporters write these for "anything", and "?" starts the names of the compiler's own symbols.
    return name if isinstance(name, str) and name not in ("", "None", "-1") and not name.startswith("?") else fallback
