"""The host program: the native code around the kernels, which works out sizes, finds memory and follows control flow.

Its variables are symbols. A step that can fail has a `site`, which names the nodes that it stands for.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tilewright.codegen.loops.function import Function
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr

ARENA, VARIABLES = 0, 1  # the blocks of fixed size; the others grow on demand


class Place(NamedTuple):
    """An address: `offset` bytes into one of the areas that a run has.

    With a GPU, the blocks, inputs and outputs are the device's, and "staging" names blocks of the host's.
    """

    area: Literal["weights", "block", "staging", "input", "output", "input shape", "output shape", "arguments"]
    number: int = 0
    offset: int = 0

    def __str__(self) -> str:
        name = (
            "arena"
            if self[:2] == ("block", ARENA)
            else self.area
            if self.area in ("weights", "arguments")
            else f"{self.area} {self.number}"
        )
        return f"{name}+{self.offset}" if self.offset else name


class LaunchSizes(NamedTuple):
    arguments: tuple[Expr, ...]  # for the function's symbols
    tasks: Expr
    scratch_bytes: Expr
    flops: Expr
    traffic_bytes: Expr


@dataclass(frozen=True)
class Launch:
    site: int
    function: Function
    places: tuple[Place, ...]
    sizes: LaunchSizes


@dataclass(frozen=True)
class CallHost:
    """Calls Python, which finds `places` and then `sizes` among the arguments, and may leave sizes there in turn."""

    site: int
    number: int
    places: tuple[Place, ...]
    sizes: tuple[Expr, ...]


@dataclass(frozen=True)
class Require:
    site: int
    condition: Expr
    message: str
    details: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Assign:
    """Evaluates all the values, and then sets the symbols."""

    symbols: tuple[Expr, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Read:
    symbol: Expr
    place: Place
    dtype: DType


@dataclass(frozen=True)
class Write:
    place: Place
    value: Expr


@dataclass(frozen=True)
class Reserve:
    """Makes a block or an output large enough, keeping the start of what it holds."""

    site: int
    place: Place
    size: Expr
    kept: Expr


@dataclass(frozen=True)
class Copy:
    target: Place
    offset: Expr
    source: Place
    size: Expr
    site: int = 0


@dataclass(frozen=True)
class Swap:
    """Exchanges the memory of two blocks."""

    first: Place
    second: Place


@dataclass(frozen=True)
class HostIf:
    condition: Expr
    then: list[Step]
    otherwise: list[Step]


@dataclass(frozen=True)
class HostWhile:
    """A loop, which Ctrl-C can stop."""

    site: int
    condition: Expr
    body: list[Step]


Step: TypeAlias = Launch | CallHost | Require | Assign | Read | Write | Reserve | Copy | Swap | HostIf | HostWhile
