"""What a session tells of its model, in ONNX Runtime's terms."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from tilewright.api.graph import ValueInfo

NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model that has none


@dataclass
class NodeArg:
    """An input or an output. A dynamic size is its name, or None if it has no name."""

    name: str
    type: str
    shape: list[int | str | None]

    def __str__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        graph_description=model.graph.doc_string,
        domain=model.domain,
        description=model.doc_string,
        version=model.model_version if model.HasField("model_version") else NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )


def described(declared: onnx.ValueInfoProto, compiled: ValueInfo | None = None) -> NodeArg:
    """Describes a value as the model declares it, with whatever the compiler has found that the model leaves open."""
    kind = declared.type
    if compiled is not None and kind.WhichOneof("value") is None:
        kind = onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(compiled.dtype), None)
    tensor = kind.tensor_type
    shape = [_declared_size(dim) for dim in tensor.shape.dim]
    if compiled is not None and compiled.shape is not None and kind.HasField("tensor_type"):
        if not tensor.HasField("shape"):
            shape = [None] * len(compiled.shape)
        if len(shape) == len(compiled.shape):
            shape = [
                found if isinstance(found, int) else size for size, found in zip(shape, compiled.shape, strict=True)
            ]
    return NodeArg(declared.name, type_name(kind), shape)


def type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(kind.map_type.key_type)},{type_name(kind.map_type.value_type)})"
    return f"tensor({element_name(kind.tensor_type.elem_type)})"


def element_name(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if dim.HasField("dim_param") else None
