"""The schedules that a user has written for some of a model's kernels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.driver.records import Steps, kernel_key
from tilewright.errors import ScheduleError
from tilewright.frontends.interface import Request
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target


@dataclass(frozen=True)
class ByHand:
    steps: Mapping[str, Steps]  # by the key of each kernel, in the order that the user gave them
    # What they were written for. A variant or another target may lack their kernels, and then does without them.
    request: Request
    target: Target

    @staticmethod
    def of(schedules: Sequence[Schedule], request: Request, target: Target) -> ByHand:
        steps = {kernel_key(schedule.kernel): tuple(schedule.steps) for schedule in schedules}
        if len(steps) < len(schedules):
            raise ScheduleError("two of the schedules are for the same kernel")
        return ByHand(steps, request, target)

    def require_used(self, kernels: Collection[str], request: Request, target: Target) -> None:
        """`kernels` are the keys of all those that a build has scheduled."""
        unused = [n for n, key in enumerate(self.steps) if key not in kernels]
        if unused and (request, target) == (self.request, self.target):
            raise ScheduleError(
                f"schedule number {unused[0]} is for no kernel of this model. Give `tasks` the same model, shapes, "
                "target, threads and other options as `compile`, since those decide what the kernels are"
            )
