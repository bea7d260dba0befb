"""The choices within a schedule. Rules and templates ask for each by name; the tuner decides some of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tilewright.errors import ScheduleError

T = TypeVar("T")


class Knob(NamedTuple):
    options: tuple[Any, ...]
    value: Any


class Knobs:
    """Gives the values in `chosen` where they are on offer, and else what `otherwise` picks, or the default.

    Each option gives a valid schedule whatever the others are, so every setting of the knobs is one.
    """

    def __init__(
        self, chosen: Mapping[str, Any] | None = None, otherwise: Callable[[tuple[Any, ...]], Any] | None = None
    ) -> None:
        self.asked: dict[str, Knob] = {}
        self._chosen = chosen or {}
        self._otherwise = otherwise

    def choice(self, name: str, options: Iterable[T]) -> T:
        """One of the options, of which the first is the default."""
        if name not in self.asked:
            offered: list[T] = []
            for option in options:
                offered += [] if option in offered else [option]
            if not offered:
                raise ScheduleError(f"the knob {name!r} has no options")
            if name in self._chosen and self._chosen[name] in offered:
                value = offered[offered.index(self._chosen[name])]
            else:
                value = self._otherwise(tuple(offered)) if self._otherwise else offered[0]
            self.asked[name] = Knob(tuple(offered), value)
        found: T = self.asked[name].value
        return found
