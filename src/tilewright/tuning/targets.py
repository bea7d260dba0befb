"""What can be tuned: a model or a template. Each gives its tasks, and compiles with what the tuner chose."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.driver.applied_records import RecordsFile
from tilewright.driver.build import Build
from tilewright.driver.compiler import Compiler
from tilewright.driver.recorded import Recorded
from tilewright.driver.records import Choices, Records, algorithms_in
from tilewright.driver.variants import Variants, without_feeds
from tilewright.frontends.interface import Request
from tilewright.frontends.typical_sizes import Typical
from tilewright.ir.program import Program
from tilewright.runtime.executable import Executable
from tilewright.schedule.knobs import Knob, Knobs
from tilewright.tuning.device import Device
from tilewright.tuning.tasks import Task, tasks_of


@dataclass(eq=False)
class TuningTarget:
    """The model that is being tuned, with its options."""

    compiler: Compiler
    request: Request

    @property
    def program(self) -> Program:
        """The program after the graph passes. No schedule changes those, so they run once for all the builds."""
        return self._optimised[0]

    @property
    def algorithms(self) -> Mapping[str, Knob]:
        """The knobs that the graph passes asked for, such as the method of each convolution."""
        return self._optimised[1].asked

    @functools.cached_property
    def _optimised(self) -> tuple[Program, Knobs]:
        with without_feeds():
            program = self.compiler.program(self.request)
        build = Build(program, self.compiler.target, algorithms=Knobs(algorithms_in(self.compiler.choices)))
        return dataclasses.replace(program, graph=build.graph, is_grouped=True), build.algorithms

    def changed(self, **options: Any) -> TuningTarget:
        return TuningTarget(dataclasses.replace(self.compiler, **options), self.request)

    def on(self, device: Device) -> TuningTarget:
        is_there = (self.compiler.target, self.compiler.threads) == (device.target, device.threads)
        return self if is_there else self.changed(target=device.target, threads=device.threads)

    def tasks(self, typical: Typical) -> list[Task]:
        return tasks_of(self.program.graph, self.compiler.target, typical, self)

    def executable(self, choices: Choices) -> Executable:
        return Build(self.program, self.compiler.target, scheduler=Recorded(choices)).executable()

    def compile(self, records: Records) -> Variants:
        file = RecordsFile(records.path.absolute())
        compiler = dataclasses.replace(self.compiler, choices=records.choices(), records=file)
        return Variants(compiler, self.request)
