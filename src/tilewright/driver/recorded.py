"""Applies tuning records, and schedules by hand, to a model's kernels."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.codegen.kernels import check_schedule
from tilewright.driver import notices
from tilewright.driver.records import Choices, Steps, kernel_key
from tilewright.errors import ScheduleError
from tilewright.ir.kernel import Kernel
from tilewright.schedule.redundancy import repeats_work
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import replay
from tilewright.target import Target


class Recorded:
    """Gives the schedule that was written by hand or that the records chose, if any, and notes which kernels it met."""

    def __init__(self, choices: Choices, by_hand: Mapping[str, Steps] | None = None) -> None:
        self._choices, self._by_hand = choices, by_hand or {}
        self.kernels: set[str] = set()  # their keys
        self.matched: list[bool] = []  # whether the records know each

    def __call__(self, kernel: Kernel, target: Target) -> Schedule | None:
        key = kernel_key(kernel) if self._choices or self._by_hand else ""
        self.kernels.add(key)
        self.matched.append(key in self._choices)
        if key in self._by_hand:
            return replay(kernel, self._by_hand[key])
        if (steps := self._choices.get(key)) is not None:
            try:
                schedule = replay(kernel, steps)
                check_schedule(schedule, target)
                if repeats_work(schedule):
                    raise ScheduleError("it repeats more and more work as the dynamic sizes grow")
                return schedule
            except ScheduleError as error:
                self.matched[-1] = False
                notices.warn(f"a tuning record is skipped, as its schedule is illegal: {error}")
        return None
