"""The choices within a schedule. Rules and templates ask for each by name; the tuner decides some of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tilewright.errors import ScheduleError

T = TypeVar("T")


class Knob(NamedTuple):
    """A choice that was asked for: its distinct options, and the one that was given."""

    options: tuple[Any, ...]
    value: Any


class Knobs:
    """Answers the choices of one schedule, and remembers them in `asked`.

    Each option must give a valid schedule whatever the other knobs are, so that the tuner can try any setting.

    Args:
        chosen: Values by the names of their knobs. One that is not among its knob's options is ignored.
        otherwise: Picks among the options of any other knob. Without it, those take their defaults.
    """

    def __init__(
        self, chosen: Mapping[str, Any] | None = None, otherwise: Callable[[tuple[Any, ...]], Any] | None = None
    ) -> None:
        self.asked: dict[str, Knob] = {}
        self._chosen = chosen or {}
        self._otherwise = otherwise

    def choice(self, name: str, options: Iterable[T]) -> T:
        """Asks for the value of a knob.

        Args:
            name: The knob's name, which tuning records store. Asking for it again gives the same value.
            options: The values that it can take, of which the first is the default. Repeats are dropped.

        Returns:
            One of the options.

        Example:
            panels, columns = s[c].split(j, knobs.choice("width", [16, 8, 32]))
        """
        if name not in self.asked:
            distinct = _without_repeats(options)
            if not distinct:
                raise ScheduleError(f"the knob {name!r} has no options")
            self.asked[name] = Knob(distinct, self._pick(name, distinct))
        value: T = self.asked[name].value
        return value

    def _estimated_choice(self, name: str, options: Sequence[T], estimate: Callable[[], T]) -> T:
        """Asks for a knob whose default is slow to work out, and so is worked out only if it is going to be used."""
        is_decided = self._otherwise is not None or (name in self._chosen and self._chosen[name] in options)
        if len(options) > 1 and not is_decided and (default := estimate()) in options:
            options = [default, *options]
        return self.choice(name, options)

    def _pick(self, name: str, options: tuple[Any, ...]) -> Any:
        if name in self._chosen and self._chosen[name] in options:
            return options[options.index(self._chosen[name])]  # the option itself, as an equal value may differ in type
        return self._otherwise(options) if self._otherwise else options[0]


def _without_repeats(options: Iterable[T]) -> tuple[T, ...]:
    distinct: list[T] = []  # not a set, as options need not be hashable
    for option in options:
        if option not in distinct:
            distinct.append(option)
    return tuple(distinct)
