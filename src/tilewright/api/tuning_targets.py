"""Makes what the tuner works on out of what users give it: a model or a template."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

from tilewright.api.model import ModelSource, prepare
from tilewright.api.te.schedule import GraphSchedule, is_for_a_size, replaying
from tilewright.api.te.templates import Template
from tilewright.codegen.kernels import check_schedule
from tilewright.driver.compiler import Compiler
from tilewright.driver.records import Choices, Records, kernel_key
from tilewright.driver.variants import Variants
from tilewright.errors import ScheduleError
from tilewright.frontends.interface import Request, Shapes
from tilewright.frontends.typical_sizes import Typical
from tilewright.runtime.executable import Executable
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.redundancy import repeats_work
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import replay
from tilewright.target import Target
from tilewright.tuning.device import Device
from tilewright.tuning.targets import TuningTarget
from tilewright.tuning.tasks import Task


def prepare_for(
    device: Device,
    model: ModelSource,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    **options: Any,
) -> tuple[Compiler, Request]:
    """Does as `prepare` does for the device's own target, which knows more than its name, such as cache sizes."""
    compiler, request = prepare(model, shapes, "cpu", device.threads, outputs, debug=False, **options)
    return dataclasses.replace(compiler, target=device.target), request


class TemplateTuningTarget(TuningTarget):
    """One kernel, whose baseline is the template's first options."""

    def __init__(self, template: Template, first: GraphSchedule, device: Device) -> None:
        self._template, self._first = template, first
        super().__init__(*prepare_for(device, self._first.graph, schedule=self._first))
        # Times are recorded against the baseline, so templates that start from different ones must not share them.
        self._key = hashlib.sha256(f"{kernel_key(self._first.kernel)} {self._first.steps}".encode()).hexdigest()[:32]

    def tasks(self, typical: Typical) -> list[Task]:
        (task,) = (task for task in super().tasks(typical) if not is_for_a_size(task._workload.kernel))
        return [
            dataclasses.replace(
                task, name=getattr(self._template, "__name__", task.name), _key=self._key, _space=self._schedule
            )
        ]

    def executable(self, choices: Choices) -> Executable:
        return self._compiler_for(choices).executable(self.request)

    def compile(self, records: Records) -> Variants:
        return Variants(self._compiler_for(records.choices()), self.request)

    def _compiler_for(self, choices: Choices) -> Compiler:
        steps = choices.get(self._key) or self._first.steps
        return dataclasses.replace(self.compiler, scheduler=replaying(steps))

    def _schedule(self, knobs: Knobs) -> Schedule:
        return _legal_schedule(self._template, knobs, self._first, self.compiler.target)


def with_template(task: Task, template: Template) -> Task:
    """Returns a task whose search covers a template's schedules.

    Its baseline stays the default schedule. The records then mean the same as any others of that kernel, and a model
    takes the template's best only if that is faster than what it would have had.
    """
    default = task._space(Knobs())

    def space(knobs: Knobs) -> Schedule:
        if not knobs.choice("by the template", (False, True)):
            return default
        schedule = _legal_schedule(template, knobs, default, task._target)
        return default if repeats_work(schedule) else schedule

    return dataclasses.replace(task, _space=space)


def _legal_schedule(template: Template, knobs: Knobs, baseline: Schedule, target: Target) -> Schedule:
    """A setting that the template finds illegal is no candidate: it stands for the baseline, which is known."""
    try:
        schedule = template(knobs)
        check_schedule(replay(schedule.kernel, schedule.steps), target)
    except ScheduleError:
        return baseline
    if kernel_key(schedule.kernel) != kernel_key(baseline.kernel):
        raise ScheduleError("a template must schedule the same graph whatever its knobs are")
    return schedule
