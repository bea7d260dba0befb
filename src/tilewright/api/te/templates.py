"""Search spaces written by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright.api.te.schedule import GraphSchedule
from tilewright.errors import ScheduleError
from tilewright.schedule.knobs import Knobs
from tilewright.tuning.tasks import TaskSchedule

HandSchedule = GraphSchedule | TaskSchedule


class Template:
    """A function from knobs to a schedule. Called with no knobs, it takes the first option of each."""

    def __init__(self, function: Callable[[Knobs], HandSchedule]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, knobs: Knobs | None = None) -> HandSchedule:
        schedule = self._function(knobs or Knobs())
        if not isinstance(schedule, HandSchedule):
            raise ScheduleError(
                f"a template must return a te.Schedule or a task's schedule, not {type(schedule).__name__}"
            )
        return schedule


def template(function: Callable[[Knobs], HandSchedule]) -> Template:
    """Marks a function as a space of schedules for `tw.tune` to search.

    Args:
        function: A function from knobs to a `Schedule`. It asks for each decision with `knobs.choice(name, options)`,
            and must schedule the same graph whatever the answers are. If it starts from `task.schedule()`, it competes
            with that kernel's default, and the task's model uses the records.

    Returns:
        A template. Calling it with no arguments gives the schedule for the first option of each knob.

    Example:
        >>> x = te.placeholder((64,), name="x")
        >>> y = te.compute((64,), lambda i: x[i] + 1, name="y")
        >>> @te.template
        ... def vectorized(knobs):
        ...     s = te.Schedule(te.graph([x], [y]))
        ...     outer, inner = s[y].split(s[y].axes[0], knobs.choice("width", [8, 16, 32]))
        ...     s[y].vectorize(inner)
        ...     return s
        >>> default = vectorized()
    """
    return Template(function)
