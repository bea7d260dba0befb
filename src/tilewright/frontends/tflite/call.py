"""What an operator's handler is given, and the table of handlers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.handlers import Handlers
from tilewright.frontends.operands import MAX_FOR_AXES, elements, known_value, require_short, single
from tilewright.frontends.tensorflow.importer import TfImporter
from tilewright.frontends.tensorflow.sizes import exact
from tilewright.frontends.tensorflow.values import TfValue
from tilewright.frontends.tflite.model import ABSENT, Operator, Subgraph, TensorInfo
from tilewright.frontends.tflite.resources import Handle, Resources
from tilewright.ir.builder import bind_size
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.tracing import traced

TfliteValue: TypeAlias = TfValue | Handle  # only Flex operators give values of TensorFlow that are not tensors

_REQUIRED: Any = object()


class Operand(NamedTuple):
    """A tensor, with what the file says of it: above all, how it is quantised."""

    tensor: Tensor
    info: TensorInfo


class Context(Protocol):
    """What handlers may ask of the translator."""

    resources: Resources
    tensorflow: TfImporter  # for Flex operators. It also keeps the strings, and the guesses about ranks

    def subgraph(self, position: int, arguments: Sequence[TfliteValue]) -> list[TfliteValue]:
        """Translates a subgraph in place, and returns its results."""


@dataclass
class TfliteCall:
    """One operator. An option that is set, and that its handler never asks for, is refused."""

    operator: Operator
    subgraph: Subgraph
    inputs: Sequence[TfliteValue | None]
    context: Context
    unread: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self._options = dict(self.operator.options)
        self.unread = dict(self.operator.options)

    @property
    def kind(self) -> str:
        return self.operator.kind

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise ModelError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        if value is not None and not isinstance(value, Tensor):
            raise ModelError(f"input {position} must be a tensor, and not a resource or a list")
        return value

    @property
    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def handle(self, position: int) -> Handle:
        if not isinstance(value := self.inputs[position], Handle):
            raise ModelError(f"input {position} must be a resource")
        return value

    def info(self, position: int) -> TensorInfo:
        if position >= len(self.inputs) or self.operator.inputs[position] == ABSENT:
            raise ModelError(f"input {position} is missing")
        return self.subgraph.tensors[self.operator.inputs[position]]

    def operand(self, position: int) -> Operand:
        return Operand(self[position], self.info(position))

    def optional_operand(self, position: int) -> Operand | None:
        return None if self.optional(position) is None else self.operand(position)

    @property
    def results(self) -> list[TensorInfo]:
        return [self.subgraph.tensors[position] for position in self.operator.outputs]

    @property
    def result(self) -> TensorInfo:
        return self.results[0]

    def single(self, position: int) -> Expr:
        return single(self[position], f"input {position}")

    def indices(self, position: int) -> list[Expr]:
        """Returns a short list of integers, which may be known only at run time."""
        require_short(self[position], MAX_FOR_AXES)
        return [exact(traced(e)) for e in elements(self[position])]

    def sizes(self, position: int) -> list[Size]:
        return [bind_size(e) for e in self.indices(position)]

    def size(self, position: int) -> Size:
        return bind_size(exact(self.single(position)))

    def integers(self, position: int) -> list[int]:
        """Returns a short list of integers that must be known to compile, such as axes."""
        return [int(n) for n in known_value(self[position]).flat]

    def integer(self, position: int) -> int:
        found = self.integers(position)
        if len(found) != 1:
            raise ModelError(f"input {position} must be a single value, but is {found}")
        return found[0]

    def option(self, name: str, default: Any = _REQUIRED) -> Any:
        """`default` must be the schema's, since the reader leaves out an option that has that value."""
        self.unread.pop(name, None)
        if name not in self._options and default is _REQUIRED:
            raise ModelError(f"the option {name!r} is missing")
        return self._options.get(name, default)

    def choice(self, name: str, choices: Mapping[str, Any], default: str) -> Any:
        """Returns what `choices` has for the value of an enumeration."""
        if (value := self.option(name, default)) not in choices:
            raise UnsupportedError(f"{name}={value} is not supported, only {', '.join(choices)}")
        return choices[value]

    def redundant(self, *names: str) -> None:
        """Accepts options that only repeat what the operator's tensors show."""
        for name in names:
            self.unread.pop(name, None)

    def add_options(self, options: Mapping[str, Any]) -> None:
        """A custom operator's handler decodes its options itself."""
        self._options.update(options)
        self.unread.update(options)

    def update_variable(self, position: int, value: Tensor) -> None:
        """Writes to an input that is a variable tensor, as a recurrent layer does with its state."""
        if not (info := self.info(position)).is_variable:
            raise ModelError(f"input {position} holds state, so it must be a variable tensor")
        self.context.resources.assign(info, value)


Handler: TypeAlias = Callable[[TfliteCall], TfliteValue | Sequence[TfliteValue]]
HANDLERS = Handlers[Handler]()
handles = HANDLERS.handles
