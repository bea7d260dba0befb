"""The steps that a schedule has taken, as plain data and as the Python that takes them again."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

Step: TypeAlias = tuple[str | int, ...]  # a stage's name, a method's name, and then arguments as names or numbers


class Naming(NamedTuple):
    """A stage, with the axes that it starts with."""

    stage: object
    axes: Sequence[object]
    reduce_axes: Sequence[object]


class StepCall(NamedTuple):
    """Arguments are numbers, names, or the stages and axes themselves, which print as their names."""

    stage: object
    method: str
    arguments: Sequence[object]
    results: Sequence[object]
    new_stage: Naming | None

    @property
    def step(self) -> Step:
        return (str(self.stage), self.method, *(a if isinstance(a, int) else str(a) for a in self.arguments))


def script(stages: Iterable[Naming], calls: Iterable[StepCall]) -> str:
    """Python that applies the calls to a plain schedule `s`."""
    names, lines = _Variables(), []
    for naming in stages:
        lines += [f"{names.of(naming.stage)} = s[{str(naming.stage)!r}]", *names.unpacking(naming)]
    for call in calls:
        assigned = f"{names.listed(call.results)} = " if call.results else ""
        lines.append(f"{assigned}{names.of(call.stage)}.{call.method}({names.listed(call.arguments)})")
        lines += names.unpacking(call.new_stage) if call.new_stage else ()
    return "\n".join(lines)


class _Variables:
    """A distinct identifier for each stage and axis, whatever text its name is."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken = {"s", "__debug__", *keyword.kwlist}

    def of(self, thing: object) -> str:
        if isinstance(thing, int | str):
            return repr(thing)
        if thing not in self._names:
            name = re.sub(r"\W|^(?=\d)", "_", str(thing), flags=re.ASCII) or "_"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._names[thing] = name
        return self._names[thing]

    def listed(self, things: Iterable[object]) -> str:
        return ", ".join(map(self.of, things))

    def unpacking(self, naming: Naming) -> Iterator[str]:
        for attribute, axes in (("axes", naming.axes), ("reduce_axes", naming.reduce_axes)):
            if axes:
                yield f"[{self.listed(axes)}] = {self.of(naming.stage)}.{attribute}"
