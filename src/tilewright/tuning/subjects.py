"""What can be tuned: a model or a template. Each gives its tasks, and compiles with what the tuner chose."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.driver.applied_records import RecordsFile
from tilewright.driver.build import Build
from tilewright.driver.compiler import Compiler
from tilewright.driver.recorded import Recorded
from tilewright.driver.variants import Variants
from tilewright.errors import ScheduleError
from tilewright.frontends.interface import Request, Shapes
from tilewright.ir.program import Program
from tilewright.lower.kernels import check_schedule
from tilewright.model import Model, ModelSource, prepare, without_feeds
from tilewright.runtime.executable import Executable
from tilewright.schedule.knobs import Knob, Knobs
from tilewright.schedule.records import Choices, Records, algorithms_in, kernel_key
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import replay
from tilewright.te.templates import Template
from tilewright.tuning.device import Device
from tilewright.tuning.tasks import Task, Typical, tasks_of


def prepare_for(
    device: Device,
    model: ModelSource,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    **options: Any,
) -> tuple[Compiler, Request]:
    """For the device's own target, which says more than its name does, such as the sizes of its caches."""
    compiler, request = prepare(model, shapes, "cpu", device.threads, outputs, False, **options)
    return dataclasses.replace(compiler, target=device.target), request


@dataclass(eq=False)
class ModelSubject:
    compiler: Compiler
    request: Request

    @property
    def program(self) -> Program:
        """After the graph passes, which no schedule changes, so that they run once for all the builds."""
        return self._optimised[0]

    @property
    def algorithms(self) -> Mapping[str, Knob]:
        """What those passes had to choose."""
        return self._optimised[1].asked

    @functools.cached_property
    def _optimised(self) -> tuple[Program, Knobs]:
        with without_feeds():
            program = self.compiler.program(self.request)
        build = Build(program, self.compiler.target, algorithms=Knobs(algorithms_in(self.compiler.choices)))
        return dataclasses.replace(program, graph=build.graph, is_grouped=True), build.algorithms

    def changed(self, **options: Any) -> ModelSubject:
        return ModelSubject(dataclasses.replace(self.compiler, **options), self.request)

    def on(self, device: Device) -> ModelSubject:
        is_there = (self.compiler.target, self.compiler.threads) == (device.target, device.threads)
        return self if is_there else self.changed(target=device.target, threads=device.threads)

    def tasks(self, typical: Typical) -> list[Task]:
        return tasks_of(self.program.graph, self.compiler.target, typical, self)

    def executable(self, choices: Choices) -> Executable:
        return Build(self.program, self.compiler.target, scheduler=Recorded(choices)).executable()

    def compile(self, records: Records) -> Model:
        file = RecordsFile(records.path.absolute())
        compiler = dataclasses.replace(self.compiler, choices=records.choices(), records=file)
        return Model(Variants(compiler, self.request))


class TemplateSubject(ModelSubject):
    """One kernel, whose baseline is the template's first options."""

    def __init__(self, template: Template, device: Device) -> None:
        self._template, self._first = template, template()
        super().__init__(*prepare_for(device, self._first.graph, schedule=self._first))
        # Times are recorded against the baseline, so templates that start from different ones must not share them.
        self._key = hashlib.sha256(f"{kernel_key(self._first.kernel)} {self._first.steps}".encode()).hexdigest()[:32]

    def tasks(self, typical: Typical) -> list[Task]:
        (task,) = super().tasks(typical)
        return [
            dataclasses.replace(
                task, name=getattr(self._template, "__name__", task.name), _key=self._key, _space=self._schedule
            )
        ]

    def executable(self, choices: Choices) -> Executable:
        return self._compiler_for(choices).executable(self.request)

    def compile(self, records: Records) -> Model:
        return Model(Variants(self._compiler_for(records.choices()), self.request))

    def _compiler_for(self, choices: Choices) -> Compiler:
        steps = choices.get(self._key) or self._first.steps
        return dataclasses.replace(self.compiler, scheduler=lambda kernel, _: replay(kernel, steps))

    def _schedule(self, knobs: Knobs) -> Schedule:
        """A setting that the template finds illegal is no candidate: it stands for the baseline, which is known."""
        try:
            schedule = self._template(knobs)
            check_schedule(replay(schedule.kernel, schedule.steps), self.compiler.target)
        except ScheduleError:
            return self._first
        if kernel_key(schedule.kernel) != kernel_key(self._first.kernel):
            raise ScheduleError("a template must schedule the same graph whatever its knobs are")
        return schedule
