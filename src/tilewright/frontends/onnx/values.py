"""ONNX's values, and how each becomes plain tensors: to enter or leave the model, a branch or a loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.interface import input_tensor
from tilewright.ir import scalar
from tilewright.ir.builder import compute, placeholder
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import BOOL, INT64, DType
from tilewright.ir.expr import FALSE, TRUE, Expr, symbol
from tilewright.ir.graph import Tensor
from tilewright.ir.program import Port, dense_port
from tilewright.operators.sequences import Listed, Outline, Packed, by_rank, common_outline, outline, pack

Payload: TypeAlias = Tensor | Listed | Packed


@dataclass(frozen=True)
class Maybe:
    """An optional. Where it is absent, the payload only gives it a type."""

    present: Expr
    payload: Payload


@dataclass(frozen=True)
class Maps:
    """One map, if the values are a vector. If they are a matrix, a sequence of maps that share their keys."""

    keys: Tensor
    values: Tensor


OnnxValue: TypeAlias = Payload | Maybe | Maps
_MAPS_MISPLACED = "a map cannot be part of an optional or a sequence, or pass through a branch or a loop"


def unwrapped(value: OnnxValue) -> Payload:
    """The element of an optional, which must be present. Any other value stands for itself."""
    if isinstance(value, Maps):
        raise UnsupportedError(_MAPS_MISPLACED)
    if not isinstance(value, Maybe):
        return value
    require_of_data(value.present, "the optional is empty")
    return value.payload


def only_tensors(outputs: Sequence[OnnxValue]) -> list[Tensor]:
    tensors = [value for value in outputs if isinstance(value, Tensor)]
    if len(tensors) < len(outputs):
        raise ModelError("the body gives a sequence or an optional where a tensor is needed")
    return tensors


@dataclass(frozen=True)
class Form:
    """How a value is laid out as tensors. Values that meet, as at the end of two branches, take a common form."""

    container: type[Payload]
    dtype: DType
    outlines: tuple[Outline, ...]  # of the tensor, of each listed item, or of each rank in a packed sequence
    optional: bool = False
    absent: bool = False  # surely, so that the outlines bind nothing

    @staticmethod
    def of(value: OnnxValue) -> Form:
        if isinstance(value, Maps):
            raise UnsupportedError(_MAPS_MISPLACED)
        if isinstance(value, Maybe):
            return replace(Form.of(value.payload), optional=True, absent=value.present is FALSE)
        return Form(type(value), value.dtype, (outline(value.shape),) if isinstance(value, Tensor) else value.outlines)

    def __str__(self) -> str:
        if self.container is Tensor:
            return f"a {self.dtype} tensor of rank {self.ranks[0]}"
        return f"a sequence of {self.dtype}"

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(map(len, self.outlines))

    @property
    def layout(self) -> tuple[object, ...]:
        """All that `rebuild` relies on."""
        return self.container, self.optional, self.absent, self.outlines if self.container is Packed else self.ranks

    def join(self, other: Form) -> Form | None:
        """A form that holds both, or None for two tensors of different ranks."""
        if self.dtype is not other.dtype or (self.container is Tensor) != (other.container is Tensor):
            raise ModelError(f"one value cannot be both {self} and {other}")
        if self.absent or other.absent:
            return replace(self if other.absent else other, optional=True)
        optional = self.optional or other.optional
        if self.container is other.container and self.ranks == other.ranks:
            return replace(self, outlines=tuple(map(common_outline, self.outlines, other.outlines)), optional=optional)
        if self.container is Tensor:
            return None
        return Form(Packed, self.dtype, by_rank(self.outlines + other.outlines), optional)

    def tensors(self, value: OnnxValue) -> list[Tensor]:
        """The tensors that carry a value in this form."""
        present, payload = (value.present, value.payload) if isinstance(value, Maybe) else (TRUE, unwrapped(value))
        payload = self.blank() if present is FALSE else payload
        flag = [compute((), lambda: present)] if self.optional else []
        if isinstance(payload, Tensor):
            return [*flag, payload]
        if isinstance(payload, Listed) and self.container is Listed:
            return [*flag, *payload.items]
        packed = pack(payload, self.outlines)
        return [*flag, packed.elements, packed.shapes]

    def rebuild(self, tensors: Iterator[Tensor]) -> OnnxValue:
        """The value that the next few tensors carry."""
        if self.optional:
            present = next(tensors)[()]
            return Maybe(FALSE if self.absent else present, self._payload(tensors))
        return self._payload(tensors)

    def blank(self) -> Payload:
        """The payload of an absent optional."""
        if self.container is Packed:
            return pack(Listed((), self.dtype), self.outlines)
        zero = scalar.const(0, self.dtype)
        return self._payload(compute([size or 0 for size in one], lambda *_: zero) for one in self.outlines)

    def _payload(self, tensors: Iterator[Tensor]) -> Payload:
        if self.container is Packed:
            return Packed(next(tensors), next(tensors), self.outlines)
        return (
            Listed(tuple(next(tensors) for _ in self.outlines), self.dtype)
            if self.container is Listed
            else next(tensors)
        )


def receive(port: Port, planned: Mapping[str, int]) -> tuple[OnnxValue, Sequence[Tensor]]:
    """The value of an input whose rank is known, and the placeholders that carry it."""
    assert port.shape is not None
    if port.key_dtype is not None:
        if len(port.shape) != 1:
            raise UnsupportedError(f"the input {port.name!r} is a sequence of maps, which is not supported")
        values = input_tensor(port, planned)
        keys = placeholder(port.name, values.shape, port.key_dtype)
        return Maps(keys, values), [keys, values]
    name, tensors = port.name, [placeholder(port.name, (), BOOL)] if port.optional else []
    if port.sequence:
        tensors.append(placeholder(name, [symbol(f"{name}.elements")], port.dtype))
        tensors.append(placeholder(name, [symbol(f"{name}.length"), len(port.shape)], INT64))
    else:
        tensors.append(input_tensor(port, planned))
    form = Form(Packed if port.sequence else Tensor, port.dtype, (outline(port.shape),), port.optional)
    return form.rebuild(iter(tensors)), tensors


def send(name: str, value: OnnxValue) -> tuple[Port, Sequence[Tensor]]:
    """The port of an output, and the tensors that carry it."""
    if isinstance(value, Maps):
        return replace(dense_port(name, value.values), key_dtype=value.keys.dtype), [value.keys, value.values]
    form = Form.of(value)
    if form.container is Tensor:
        tensors = form.tensors(value)
        return replace(dense_port(name, tensors[-1]), optional=form.optional), tensors
    form = replace(form, container=Packed, outlines=by_rank(form.outlines))
    shape = None
    if len(form.outlines) == 1:
        shape = tuple(f"{name}.{axis}" if size is None else size for axis, size in enumerate(form.outlines[0]))
    return Port(name, form.dtype, shape, True, form.optional), form.tensors(value)
