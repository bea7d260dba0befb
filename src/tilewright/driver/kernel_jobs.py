"""Builds a model's kernels: from the cache where it has them, and otherwise on every core."""

from __future__ import annotations

import dataclasses
import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.kernels import Lowered, lower_routine, lower_schedule
from tilewright.codegen.units import CompilationUnit, assembled, generate_code
from tilewright.driver import cache, progress
from tilewright.driver.workers import on_every_core
from tilewright.ir.definitions import Routine
from tilewright.ir.digest import Describer
from tilewright.ir.instrument import run_pass
from tilewright.ir.kernel import Kernel
from tilewright.ir.verify import verify_block
from tilewright.schedule.default import default_schedule
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target

KEY_DIGITS_IN_SYMBOL = 16


@dataclass(frozen=True)
class KernelJob:
    """All that a kernel's code depends on."""

    definition: Kernel | Routine
    schedule: Schedule | None  # None for the default, and for a routine
    target: Target
    debug: bool
    operators: tuple[str, ...]  # for its symbol to name, for debuggers and profilers

    def scheduled(self) -> KernelJob:
        """Returns the job with its default schedule worked out, if it takes one."""

        def schedule(kernel: Kernel) -> Schedule:
            return default_schedule(kernel, self.target)

        if self.schedule is not None or isinstance(self.definition, Routine):
            return self
        return dataclasses.replace(self, schedule=run_pass(schedule, self.definition))

    def lowered(self) -> Lowered:
        if isinstance(self.definition, Routine):
            lowered = run_pass(lower_routine, self.definition, self.target, self.debug)
        else:
            lowered = run_pass(lower_schedule, self.scheduled().schedule, self.target, self.debug)
        if self.debug:
            for function in lowered.functions:
                verify_block(function.body, function.buffers, function.grid)
        return lowered

    def symbol(self, *prefixes: str) -> str:
        return "_".join([*prefixes, *self.operators])


def built_units(jobs: Sequence[KernelJob]) -> list[CompilationUnit]:
    """Returns the unit of each job, assembled. Its symbol comes from its key, so it suits any model."""
    by_key = dict(zip(_keys(jobs), jobs, strict=True))
    pickled = {key: note for key in by_key if (note := cache.load_note(key)) is not None}
    missing = sorted((key for key in by_key if key not in pickled), key=lambda key: _effort(by_key[key]))

    def build(key: str) -> bytes:
        job = by_key[key]
        unit = generate_code(job.lowered(), job.symbol("kernel", key[:KEY_DIGITS_IN_SYMBOL]), job.target)
        return pickle.dumps(assembled(unit, job.target))

    progress.report("building kernels", len(pickled), len(jobs))
    with cache.storing_notes() as store:
        for key, note in on_every_core(build, missing):
            pickled[key] = note
            store(key, note)
            progress.report("building kernels", len(pickled), len(jobs))
    return [pickle.loads(pickled[key]) for key in by_key]


def _keys(jobs: Sequence[KernelJob]) -> list[str]:
    """Jobs that are alike are numbered, as one model cannot define a symbol twice."""
    keys, describer = [], Describer()
    seen: Counter[str] = Counter()
    for job in jobs:
        steps = None if job.schedule is None else job.schedule.steps
        contents = cache.key(describer.digest(job.definition), steps, job.target, job.debug, job.operators)
        keys.append(cache.key(contents, seen[contents]))
        seen[contents] += 1
    return keys


def _effort(job: KernelJob) -> int:
    """A rough measure of the time that it takes to build."""
    if isinstance(job.definition, Routine):
        return 1
    return sum(compute.body.depth for _, compute in job.definition.stages)
