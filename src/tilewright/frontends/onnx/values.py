"""ONNX's values, and how each crosses the boundary of a graph as plain tensors (see `Port`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tilewright.errors import UnsupportedError
from tilewright.ir.builder import placeholder
from tilewright.ir.expr import Expr, symbol
from tilewright.ir.graph import Tensor
from tilewright.ir.program import Port

OnnxValue: TypeAlias = Tensor


def receive(port: Port) -> tuple[OnnxValue, Sequence[Tensor]]:
    """The value of an input whose rank is known, and the placeholders that carry it."""
    assert port.shape is not None
    if port.sequence or port.optional:
        raise UnsupportedError(f"the input {port.name!r} is a sequence or an optional")
    tensor = placeholder(
        port.name, [symbol(size) if isinstance(size, str) else size for size in port.shape], port.dtype
    )
    return tensor, [tensor]


def send(name: str, value: OnnxValue) -> tuple[Port, Sequence[Tensor]]:
    """The port of an output, and the tensors that carry it."""
    return Port(name, value.dtype, tuple(str(size) if isinstance(size, Expr) else size for size in value.shape)), [
        value
    ]
