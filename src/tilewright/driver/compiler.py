"""Compiles one source with one set of options, as many variants of it as its feeds call for."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.driver import cache, notices
from tilewright.driver.applied_records import RecordsFile, read_summary
from tilewright.driver.build import Build, Progress
from tilewright.driver.by_hand import ByHand
from tilewright.driver.precision import Accuracy, Feeds, Precision
from tilewright.driver.recorded import Recorded
from tilewright.driver.records import Choices, RecordsPath, algorithms_in, records_path
from tilewright.errors import ResourceError
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Imported, Source
from tilewright.ir.program import Program
from tilewright.runtime.executable import Executable
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads
from tilewright.schedule.default import Scheduler
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target


@dataclass(frozen=True)
class Compiler:
    source: Source
    target: Target
    threads: Threads
    debug: bool
    progress: Progress
    scheduler: Scheduler | None = None  # for a whole graph as one kernel, which is never cached
    by_hand: ByHand | None = None
    choices: Choices = field(default_factory=dict)  # from tuning records
    records: RecordsFile | None = None  # the file of those
    precision: Precision = field(default_factory=Precision)
    seed: int | None = None  # for random operators

    @property
    def files(self) -> list[Path]:
        """The files that it compiles from."""
        return [*self.source.files, *([self.records.path] if self.records else [])]

    def with_records(self, given: RecordsPath) -> Compiler:
        """Applies a file of tuning records that the user names, or with None, the user's own."""
        path = records_path(given)
        file = RecordsFile(path.absolute(), named_as=None if given is None else str(path))
        return self._with_records(file, must_exist=given is not None)

    def _with_records(self, file: RecordsFile, must_exist: bool = False) -> Compiler:
        summary = read_summary(file.path, self.target, must_exist)
        if summary.damage:
            warnings.warn(summary.damage, stacklevel=2)
        file = dataclasses.replace(file, other_targets=summary.other_targets)
        return dataclasses.replace(self, choices=summary.choices, records=file)

    def warn_of_unused_records(self, matched: Sequence[bool]) -> None:
        """`matched` says of each kernel whether the records knew it."""
        if self.records is not None:
            self.records.warn_if_unused(matched)

    def for_target(self, text: str) -> Compiler:
        target = parse_target(text, self.target.threads)
        if target == self.target:
            return self
        other = dataclasses.replace(self, target=target)
        return other if self.records is None else other._with_records(self.records)

    def program(self, request: Request) -> Program:
        return self._load(request).program

    def cached(self, request: Request) -> Executable | None:
        name = self._cache_name(request)
        found = None if name is None else cache.load(name)
        if found is not None and self.source.has_external_data(found.external_data):
            return found
        return None

    def executable(self, request: Request) -> Executable:
        return dataclasses.replace(self._unseeded_executable(request), seed=self.seed)

    def _unseeded_executable(self, request: Request) -> Executable:
        """Returns the cached executable, or compiles one. It has no seed, so that all seeds share a cache entry."""
        if (found := self.cached(request)) is not None:
            for message in found.warnings:
                notices.warn(message)
            return found
        try:
            with notices.collecting() as messages:
                program, defaults, external = self._load(request)
                recorded = self._recorded()
                build = self._build(program, recorded)
                if self.by_hand:
                    build.schedules  # noqa: B018  (this meets every kernel)
                    self.by_hand.require_used(recorded.kernels, request, self.target)
                built = build.executable()
        except MemoryError:
            raise ResourceError(f"there is not enough memory to compile {self.source.label}") from None
        built = dataclasses.replace(
            built, defaults=defaults, external_data=external, tuned=tuple(recorded.matched), warnings=tuple(messages)
        )
        if (name := self._cache_name(request)) is not None:
            cache.store(name, built)
        return built

    def executables(self, request: Request, targets: Sequence[str]) -> list[Executable]:
        compilers = {compiler.target: compiler for compiler in map(self.for_target, targets)}
        executables = [compiler.executable(request) for compiler in compilers.values()]
        first = next(iter(compilers.values()))
        first.warn_of_unused_records([matched for executable in executables for matched in executable.tuned])
        return executables

    def build(self, request: Request) -> Build:
        return self._build(self.program(request), self._recorded())

    def build_for_export(self, request: Request, name: str) -> Build:
        """Returns a build that is lowered already, and whose symbols start with `name`."""
        recorded = self._recorded()
        build = self._build(self.program(request), recorded, exported_as=name)
        build.host  # noqa: B018  (lowering consults the records)
        self.warn_of_unused_records(recorded.matched)
        return build

    def accuracy(self, request: Request, feeds: Sequence[Feeds]) -> Accuracy:
        imported = self.source.load(request)
        return self.precision.accuracy(imported.program, self.target, _compiled_in(imported, request), feeds)

    def _cache_name(self, request: Request) -> str | None:
        if self.source.key is None:
            return None
        pinned = [(name, x.dtype.name, x.shape, x.tolist()) for name, x in request.pinned.items()]
        plain = dataclasses.replace(request, pinned={})
        schedules = (self.choices, self.by_hand and self.by_hand.steps)
        return cache.key(self.source.key, self.target, self.debug, self.precision.key, schedules, plain, pinned)

    def _recorded(self) -> Recorded:
        return Recorded(self.choices, self.by_hand.steps if self.by_hand else None)

    def _load(self, request: Request) -> Imported:
        self.progress("reading the model")
        imported = self.source.load(request)
        program = self.precision.applied(imported.program, self.target, _compiled_in(imported, request))
        return imported._replace(program=program)

    def _build(self, program: Program, recorded: Recorded, exported_as: str | None = None) -> Build:
        scheduler = self.scheduler or recorded
        algorithms = Knobs(algorithms_in(self.choices))
        return Build(program, self.target, self.debug, self.progress, scheduler, algorithms, exported_as)


def _compiled_in(imported: Imported, request: Request) -> set[str]:
    """Returns the inputs that this variant does not take, though feeds for the model may hold them."""
    return {*request.pinned, *(name for name in imported.defaults if name not in request.overridden)}
