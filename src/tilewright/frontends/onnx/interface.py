"""The inputs that an ONNX model declares, narrowed by the shapes that its user asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.onnx.reader import element_type
from tilewright.ir.program import Port

Shapes = Mapping[str, Sequence[int | str]]


def declared_port(name: str, kind: onnx.TypeProto) -> Port:
    optional = kind.HasField("optional_type")
    kind = kind.optional_type.elem_type if optional else kind
    sequence = kind.HasField("sequence_type")
    kind = kind.sequence_type.elem_type if sequence else kind
    if not kind.HasField("tensor_type"):
        if kind.WhichOneof("value") is None:
            raise ModelError(f"{name!r} has no type")
        raise UnsupportedError(f"{name!r} has a {kind.WhichOneof('value')}, which is not supported")
    shape = None
    if kind.tensor_type.HasField("shape"):
        shape = tuple(_declared_size(dim, f"{name}.{axis}") for axis, dim in enumerate(kind.tensor_type.shape.dim))
    return Port(name, element_type(kind.tensor_type.elem_type), shape, sequence, optional)


def with_shapes(ports: Sequence[Port], shapes: Shapes) -> list[Port]:
    """Applies the user's shapes. A name that one input's shape settles is settled for the others too."""
    by_name = {port.name: port for port in ports}
    settled: dict[int | str, int | str] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(f"a shape is given for {name!r}, but the model's inputs are {list(by_name)}")
        if isinstance(shape, str) or not all(
            isinstance(n, str) or (isinstance(n, int | np.integer) and n >= 0) for n in shape
        ):
            raise InputError(f"the shape of {name!r} must hold sizes and names, but is {shape!r}")
        shape, declared = tuple(n if isinstance(n, str) else int(n) for n in shape), by_name[name].shape
        if declared is not None:
            if len(shape) != len(declared):
                raise InputError(f"the input {name!r} has rank {len(declared)}, but the shape given is {shape}")
            settled.update((old, new) for old, new in zip(declared, shape, strict=True) if isinstance(old, str))
        by_name[name] = replace(by_name[name], shape=shape)
    return [
        port
        if port.name in shapes or port.shape is None
        else replace(port, shape=tuple(settled.get(size, size) for size in port.shape))
        for port in by_name.values()
    ]


def with_sizes(ports: Sequence[Port], sizes: Mapping[tuple[str, int], int]) -> list[Port]:
    """Settles the named sizes on some axes of some inputs, wherever those names appear."""
    shapes = {port.name: port.shape for port in ports}
    settled: dict[int | str, int] = {
        shape[axis]: size
        for (name, axis), size in sizes.items()
        if (shape := shapes.get(name)) and isinstance(shape[axis], str)
    }
    return [
        port if port.shape is None else replace(port, shape=tuple(settled.get(size, size) for size in port.shape))
        for port in ports
    ]


def batch_names(ports: Sequence[Port]) -> set[str]:
    """The sizes that seem to count a batch: they lead a shape with other open sizes or of an image, and no more."""
    shapes = [port.shape for port in ports if port.shape]
    leading = {shape[0] for shape in shapes if len(shape) > 2 or any(isinstance(size, str) for size in shape[1:])}
    return {size for size in leading if isinstance(size, str) and all(size not in shape[1:] for shape in shapes)}


def _declared_size(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    name = dim.dim_param
    # Exporters write these for "anything", and "?" starts the names of the compiler's own symbols.
    return name if isinstance(name, str) and name not in ("", "None", "-1") and not name.startswith("?") else fallback
