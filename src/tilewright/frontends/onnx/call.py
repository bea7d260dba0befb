"""What an operator's handler is given, and the table of handlers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx

from tilewright.errors import ModelError
from tilewright.frontends.handlers import Handlers
from tilewright.frontends.onnx.values import OnnxValue
from tilewright.frontends.operands import elements, known_value
from tilewright.ir import scalar
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.strings import StringTable

_REQUIRED: Any = object()


class Context(Protocol):
    """What handlers may ask of the importer."""

    strings: StringTable
    dynamic_sizes: Mapping[str, tuple[str, int]]  # for each named size of the inputs, an input and axis that have it

    def stored(self, array: np.ndarray) -> Tensor: ...

    def guess_rank(self, size: Expr) -> None: ...

    def assume(self, condition: Expr, otherwise: str) -> bool:
        """Whether a handler may rely on a condition on sizes that all but a few feeds meet, to keep its sizes simple.

        If so, each run checks it, and feeds that break it get code of their own. `otherwise` says what they do.
        """

    def subgraph(self, graph: onnx.GraphProto, inputs: Sequence[OnnxValue]) -> list[OnnxValue]: ...


@dataclass
class OnnxCall:
    """One node. Attributes are plain: numbers, str, lists, arrays for tensors, and protos for graphs and types."""

    operator: str
    opset: int
    inputs: list[OnnxValue | None]
    attributes: dict[str, Any]
    wanted: list[bool]  # for each output, whether it has a name
    context: Context

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.attributes.get(name, default)
        if value is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return value

    def optional(self, position: int) -> Tensor | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        if value is not None and not isinstance(value, Tensor):
            raise ModelError(f"input {position} must be a tensor, not a sequence, a map or an optional")
        return value

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise ModelError(f"input {position} is missing")
        return tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def value(self, position: int) -> OnnxValue:
        """An input that may be a sequence or an optional."""
        value = self.inputs[position] if position < len(self.inputs) else None
        if value is None:
            raise ModelError(f"input {position} is missing")
        return value

    def values(self, first: int = 0) -> list[OnnxValue]:
        return [self.value(position) for position in range(first, len(self.inputs))]

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def known_ints(self, position: int, attribute: str | None = None) -> list[int] | None:
        """Integers needed at compile time, from an input or from the attribute that older opsets have instead."""
        if attribute in self.attributes:
            return [int(n) for n in np.ravel(self.attributes[attribute])]
        tensor = self.optional(position)
        return None if tensor is None else [int(n) for n in known_value(tensor).flat]

    def indices(self, position: int, attribute: str | None = None) -> list[Expr] | None:
        """Like `known_ints`, but they may be known only at run time. `bind_size` makes a size from them."""
        if attribute in self.attributes:
            return [scalar.const(n, INDEX) for n in np.ravel(self.attributes[attribute])]
        tensor = self.optional(position)
        return None if tensor is None else [scalar.cast(e, INDEX) for e in elements(tensor)]


Handler: TypeAlias = Callable[[OnnxCall], OnnxValue | Sequence[OnnxValue | None]]
HANDLERS = Handlers[Handler]()  # by name, which outside the default domain is "domain::name"
handles = HANDLERS.handles
