"""Search spaces written by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright.api.te.schedule import GraphSchedule
from tilewright.errors import ScheduleError
from tilewright.schedule.knobs import Knobs


class Template:
    """Calling it gives the schedule of each knob's first option."""

    def __init__(self, function: Callable[[Knobs], GraphSchedule]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, knobs: Knobs | None = None) -> GraphSchedule:
        schedule = self._function(knobs or Knobs())
        if not isinstance(schedule, GraphSchedule):
            raise ScheduleError(f"a template must return a te.Schedule, not {type(schedule).__name__}")
        return schedule


def template(function: Callable[[Knobs], GraphSchedule]) -> Template:
    """Marks a function from knobs to a schedule for `tw.tune`. It asks for each with `knobs.choice(name, options)`."""
    return Template(function)
