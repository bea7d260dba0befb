"""A schedule: the stages of one kernel, and the list of the steps that have changed them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright.errors import ScheduleError
from tilewright.ir.kernel import Kernel
from tilewright.schedule.axes import Axis
from tilewright.schedule.calls import StageDeclaration, Step, StepCall, script
from tilewright.schedule.stage import Level, Stage

__all__ = ["Axis", "Level", "Schedule", "Stage"]


class Schedule:
    """How a kernel's loops and storage are arranged.

    It starts as plain loops, one stage after another, and the methods of its stages change it. It prints as the Python
    that rebuilds it from such a plain schedule `s`.

    Attributes:
        stages: The stages, each after those that it reads.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.stages = [Stage(self, buffer, compute) for buffer, compute in kernel.stages]
        self.calls: list[StepCall] = []
        self._names = {buffer.name for buffer in kernel.operands} | {stage.name for stage in self.stages}
        self._first_stages = [StageDeclaration.of(stage) for stage in self.stages]

    def __getitem__(self, name: str) -> Stage:
        """Returns the stage that has a name."""
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise ScheduleError(f"there is no stage {name!r}, only {self.stages}")

    def __str__(self) -> str:
        return script(self._first_stages, self.calls)

    @property
    def steps(self) -> list[Step]:
        """The steps taken so far, as data that JSON can hold and that a tuning record stores.

        Example:
            s[c].split(j, 16)
            assert s.steps == [("c", "split", "c_i1", 16)]
        """
        return [call.step for call in self.calls]

    def producers(self, consumer: Stage) -> list[Stage]:
        """Finds the stages that one reads directly.

        Args:
            consumer: A stage of this schedule.

        Returns:
            Those stages, in the schedule's order. Inputs and weights are not stages.

        Example:
            assert s.producers(s[d]) == [s[c]]
        """
        return [stage for stage in self.stages if stage.buffer in consumer.compute.body.sources]

    def consumers(self, producer: Stage) -> list[Stage]:
        """Finds the stages that read one directly.

        Args:
            producer: A stage of this schedule.

        Returns:
            Those stages, in the schedule's order.

        Example:
            assert s.consumers(s[c]) == [s[d]]
        """
        return [stage for stage in self.stages if producer.buffer in stage.compute.body.sources]

    def downstream(self, producer: Stage) -> list[Stage]:
        """Finds the stages that read one, directly or not.

        Args:
            producer: A stage of this schedule.

        Returns:
            Those stages, in the schedule's order.

        Example:
            packed = s[c].cache_read(b)
            assert s.downstream(packed) == [s[c], s[d]]
        """
        reached = {producer.buffer}
        for stage in self.stages:
            if not reached.isdisjoint(stage.compute.body.sources):
                reached.add(stage.buffer)
        return [stage for stage in self.stages if stage.buffer in reached and stage is not producer]

    def levels(self) -> Iterator[Level]:
        """Yields each level at which some stage is computed, stored or prefetched."""
        for stage in self.stages:
            for level in (stage.compute_level, stage.store_level):
                if level is not None:
                    yield level
            for _, level in stage.prefetches:
                yield level

    def name_of(self, key: str) -> str:
        """Returns the name of the buffer that a user means. `te.Schedule` also knows buffers by their tensors."""
        return key

    def stage_of(self, key: Stage | str) -> Stage:
        """Returns the stage that a user means, by itself or by anything that indexes the schedule."""
        return key if isinstance(key, Stage) else self[key]

    def axis_of(self, stage: Stage, key: Axis) -> Axis:
        """Returns the axis of a stage that a user means. `te.Schedule` also knows those of `te.reduce_axis`."""
        if not isinstance(key, Axis):
            raise ScheduleError(f"{key!r} is not a loop of {stage}, whose loops are {stage.loops}")
        return key

    def new_name(self, stem: str) -> str:
        """Reserves and returns a name for a new stage: the stem, followed by the first number that is free."""
        name = next(f"{stem}{n}" for n in itertools.count() if f"{stem}{n}" not in self._names)
        self._names.add(name)
        return name
