"""What an operator's handler is given, and the tables of handlers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.handlers import Handlers
from tilewright.frontends.operands import elements, known_value, single
from tilewright.frontends.tensorflow.dataflow import Function, TfNode
from tilewright.frontends.tensorflow.sizes import exact
from tilewright.frontends.tensorflow.values import Packed, TensorList, TfValue, element_type
from tilewright.ir.builder import bind_size
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators.complex_numbers import Complex
from tilewright.operators.tracing import traced

_REQUIRED: Any = object()


class Context(Protocol):
    """What handlers may ask of the importer."""

    def stored(self, array: np.ndarray) -> Tensor: ...

    def guess_rank(self, size: Expr) -> None: ...

    def run(self, function: Function, arguments: Sequence[TfValue]) -> list[TfValue]: ...

    def translate(self, node: TfNode, inputs: Sequence[TfValue]) -> list[TfValue]: ...


@dataclass
class TfCall:
    """One node. An attribute that its handler never asks for is refused."""

    node: TfNode
    inputs: Sequence[TfValue]
    context: Context
    _read: set[str] = field(default_factory=set)

    @property
    def operator(self) -> str:
        return self.node.operator

    def value(self, position: int) -> TfValue:
        if position >= len(self.inputs):
            raise ModelError(f"input {position} is missing")
        return self.inputs[position]

    def __getitem__(self, position: int) -> Tensor:
        value = self.value(position)
        if not isinstance(value, Tensor):
            raise UnsupportedError(
                f"input {position} cannot be {'complex' if isinstance(value, Complex) else 'a variant'}"
            )
        return value

    @property
    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def tensor_list(self, position: int) -> TensorList:
        if not isinstance(value := self.value(position), TensorList):
            raise ModelError(f"input {position} must be a list of tensors")
        return value

    def scalar(self, position: int) -> Expr:
        return single(self[position], f"input {position}")

    def integers(self, position: int) -> list[int]:
        """Reads axes or the like, which must be known at compile time."""
        return [int(n) for n in known_value(self[position]).flat]

    def integer(self, position: int) -> int:
        if len(found := self.integers(position)) != 1:
            raise ModelError(f"input {position} must be one integer, but is {found}")
        return found[0]

    def indices(self, position: int) -> list[Expr]:
        """Reads integers that may be known only at run time."""
        return [exact(traced(e)) for e in elements(self[position])]

    def index(self, position: int) -> Expr:
        return exact(self.scalar(position))

    def sizes(self, position: int) -> list[Size]:
        return [bind_size(e) for e in self.indices(position)]

    def size(self, position: int) -> Size:
        return bind_size(self.index(position))

    def margins(self, position: int) -> list[tuple[Size, Size]]:
        """Reads a matrix with two amounts for each axis."""
        sizes = [as_size(size) for size in self.sizes(position)]
        return list(zip(sizes[::2], sizes[1::2], strict=True))

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """TensorFlow's own defaults are filled in already, so a `default` is for operators that lack the attribute."""
        self._read.add(name)
        value = self.node.attributes.get(name, default)
        if value is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return value

    def dtype(self, name: str) -> DType:
        return element_type(self.attribute(name))

    def choice(self, name: str, options: Collection[Any], default: Any = _REQUIRED) -> Any:
        if (value := self.attribute(name, default)) not in options:
            raise UnsupportedError(f"{name}={value!r} is not supported, only {', '.join(map(repr, options))}")
        return value

    def ignore(self, *names: str) -> None:
        """Accepts attributes that cannot change a result."""
        self._read.update(names)

    def refuse_unread(self) -> None:
        if unread := self.node.attributes.keys() - self._read:
            raise UnsupportedError(self.node.unsupported(unread))


Handler: TypeAlias = Callable[[TfCall], TfValue | Sequence[TfValue]]
HANDLERS = Handlers[Handler]()
COMPLEX_HANDLERS = Handlers[Handler]()  # for nodes with a complex input
PACKED_HANDLERS = Handlers[Handler]()  # for nodes with a ragged tensor in a variant as an input
handles = HANDLERS.handles
handles_complex = COMPLEX_HANDLERS.handles
handles_packed = PACKED_HANDLERS.handles


def is_supported(operator: str) -> bool:
    return operator in HANDLERS or operator in COMPLEX_HANDLERS or operator in PACKED_HANDLERS


def handler_for(operator: str, inputs: Sequence[TfValue]) -> Handler:
    for kind, table in ((Complex, COMPLEX_HANDLERS), (Packed, PACKED_HANDLERS)):
        if operator in table and (operator not in HANDLERS or any(isinstance(value, kind) for value in inputs)):
            return table[operator]
    return HANDLERS[operator]
