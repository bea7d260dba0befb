"""Tensors made from a few numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.frontends.torch.call import TorchCall, handles, number, shape_of
from tilewright.ir.dtypes import FLOAT64, INDEX, INT64
from tilewright.ir.expr import Size, Value
from tilewright.ir.graph import Tensor
from tilewright.operators import creation


@handles("full")
def full(call: TorchCall, shape: Sequence[Size], value: Value) -> Tensor:
    return creation.full(shape_of(shape), number(value, call.dtype))


@handles("full_like", "fill.Scalar")
def full_like(call: TorchCall, x: Tensor, value: Value) -> Tensor:
    return full(call, x.shape, value)


@handles("scalar_tensor", "prims::scalar_tensor")
def scalar_tensor(call: TorchCall, value: Value) -> Tensor:
    return full(call, (), value)


@handles("empty.memory_format", "empty_strided", "empty_permuted")
def empty(call: TorchCall, shape: Sequence[Size], order_in_memory: Any = None) -> Tensor:
    return full(call, shape, 0)


@handles("arange.start_step")
def arange(call: TorchCall, *bounds: Value) -> Tensor:
    is_whole = all(number(bound).dtype is INDEX for bound in bounds)
    start, stop, step = (number(bound, INT64 if is_whole or call.dtype is INT64 else FLOAT64) for bound in bounds)
    return creation.arange(start, stop, step)


@handles("prims::iota")
def iota(call: TorchCall, length: Size, start: Size, step: Size, requires_grad: bool) -> Tensor:
    return arange(call, start, start + length * step, step)
