"""The steps that a schedule has taken, as plain data and as the Python that takes them again.

The step `("c", "split", "c_i1", 16)` prints as `c_i1o, c_i1i = c.split(c_i1, 16)`.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tilewright.schedule.axes import Axis

if TYPE_CHECKING:
    from tilewright.schedule.stage import Stage

Step: TypeAlias = tuple[str | int, ...]  # a stage's name, a method's name, and then arguments as names or numbers


class StageDeclaration(NamedTuple):
    """A stage with the axes that it started with, which a script gives variables before any step uses them."""

    stage: Stage
    axes: Sequence[Axis]
    reduce_axes: Sequence[Axis]

    @staticmethod
    def of(stage: Stage) -> StageDeclaration:
        return StageDeclaration(stage, stage.axes, stage.reduce_axes)


class StepCall(NamedTuple):
    """One call of a stage's method. Its arguments and results are numbers, strings, stages or axes."""

    stage: Stage
    method: str
    arguments: Sequence[object]
    results: Sequence[object]
    new_stages: Sequence[StageDeclaration]

    @property
    def step(self) -> Step:
        arguments = (argument if isinstance(argument, int) else str(argument) for argument in self.arguments)
        return (self.stage.name, self.method, *arguments)


def script(first_stages: Iterable[StageDeclaration], calls: Iterable[StepCall]) -> str:
    """Returns Python that applies the calls to a plain schedule `s`."""
    names = _ScriptNames()
    lines = []
    for declaration in first_stages:
        lines.append(f"{names.of(declaration.stage)} = s[{declaration.stage.name!r}]")
        lines.extend(_axis_assignments(declaration, names))
    for call in calls:
        assigned = f"{names.listed(call.results)} = " if call.results else ""
        lines.append(f"{assigned}{names.of(call.stage)}.{call.method}({names.listed(call.arguments)})")
        for declaration in call.new_stages:
            lines.extend(_axis_assignments(declaration, names))
    return "\n".join(lines)


def _axis_assignments(declaration: StageDeclaration, names: _ScriptNames) -> Iterator[str]:
    if declaration.axes:
        yield f"[{names.listed(declaration.axes)}] = {names.of(declaration.stage)}.axes"
    if declaration.reduce_axes:
        yield f"[{names.listed(declaration.reduce_axes)}] = {names.of(declaration.stage)}.reduce_axes"


class _ScriptNames:
    """Gives each stage and axis a distinct Python identifier, whatever text its own name is."""

    def __init__(self) -> None:
        self._identifiers: dict[object, str] = {}
        self._taken = {"s", "__debug__", *keyword.kwlist}

    def of(self, value: object) -> str:
        """Returns the identifier of a stage or an axis, or the literal of a number or a string."""
        if isinstance(value, int | str):
            return repr(value)
        if value not in self._identifiers:
            name = re.sub(r"\W", "_", str(value), flags=re.ASCII)
            if not name or name[0].isdigit():
                name = f"_{name}"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._identifiers[value] = name
        return self._identifiers[value]

    def listed(self, values: Iterable[object]) -> str:
        return ", ".join(map(self.of, values))
