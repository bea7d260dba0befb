"""The host program: the native code around the kernels, which works out sizes, finds memory and follows control flow.

Its variables are symbols. A step that can fail has a `site`, which names the nodes that it stands for.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr

ARENA, VARIABLES = 0, 1  # the blocks of fixed size; the others grow on demand
NO_SITE = 0  # for a step that stands for no node
WORD_BYTES = 8  # of a size, a variable or a pointer
MAX_BYTES = 2**63 - 1  # the most that a word can ask for


class Place(NamedTuple):
    """An address: `offset` bytes into one of the areas that a run has.

    With a GPU, the blocks, inputs and outputs are the device's, and "staging" names blocks of the host's. A
    "state" is an entry in the table of states, and not a state's data.
    """

    area: Literal["weights", "block", "staging", "input", "output", "input shape", "output shape", "state", "arguments"]
    number: int = 0
    offset: int = 0

    def word(self, position: int) -> Place:
        """Returns the place of an element of the array of 64-bit words that starts here."""
        return self._replace(offset=self.offset + WORD_BYTES * position)

    def __str__(self) -> str:
        if self.area == "block" and self.number == ARENA:
            name = "arena"
        elif self.area in ("weights", "arguments"):
            name = self.area
        else:
            name = f"{self.area} {self.number}"
        return f"{name}+{self.offset}" if self.offset else name


class FunctionName(NamedTuple):
    kernel: str  # in the library
    position: int  # among that kernel's functions

    def __str__(self) -> str:
        return f"{self.kernel}_{self.position}" if self.position else self.kernel


class LaunchSizes(NamedTuple):
    arguments: tuple[Expr, ...]  # for the function's symbols
    tasks: Expr
    scratch_bytes: Expr
    flops: Expr
    traffic_bytes: Expr


@dataclass(frozen=True)
class Launch:
    site: int
    function: FunctionName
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
    """Stops the run unless `condition` holds. The `details` fill the braces in `message`."""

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
    """Makes a block or an output large enough for `size` bytes, keeping the first `kept` bytes that it holds."""

    site: int
    place: Place
    size: Expr
    kept: Expr


@dataclass(frozen=True)
class Copy:
    """Copies `size` bytes from `source` to `offset` bytes past `target`."""

    target: Place
    offset: Expr
    source: Place
    size: Expr
    site: int = NO_SITE


@dataclass(frozen=True)
class Clear:
    place: Place
    size: Expr


@dataclass(frozen=True)
class PreserveRange:
    """Saves `size` bytes from `start` in a state's block, to be put back if the call fails."""

    site: int
    place: Place
    start: Expr
    size: Expr


@dataclass(frozen=True)
class PreserveRows:
    """Does the same for each of `count` starts that are in memory."""

    site: int
    place: Place
    starts: Place
    count: Expr
    size: Expr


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


MemoryStep: TypeAlias = Read | Write | Reserve | Copy | Clear | PreserveRange | PreserveRows | Swap
Step: TypeAlias = Launch | CallHost | Require | Assign | MemoryStep | HostIf | HostWhile
