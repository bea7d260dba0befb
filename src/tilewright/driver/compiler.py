"""Compiles one source with one set of options, as many variants of it as its feeds call for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.driver import cache
from tilewright.driver.build import Build, Progress
from tilewright.driver.precision import Accuracy, Feeds, Precision
from tilewright.driver.recorded import Recorded
from tilewright.driver.source import Imported, Source
from tilewright.errors import ResourceError
from tilewright.frontends.interface import Request
from tilewright.ir.program import Program
from tilewright.lower.library import Scheduler
from tilewright.runtime.executable import Executable
from tilewright.runtime.threads import Threads
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.records import Choices, Records, RecordsPath, algorithms_in
from tilewright.target import Target, parse_target


@dataclass(frozen=True)
class Compiler:
    source: Source
    target: Target
    threads: Threads
    debug: bool
    progress: Progress
    scheduler: Scheduler | None = None  # by hand, and only for a graph, which is never cached
    choices: Choices = field(default_factory=dict)  # from tuning records
    records: RecordsPath = None  # the file of those
    precision: Precision = field(default_factory=Precision)

    def with_records(self, records: Records) -> Compiler:
        return dataclasses.replace(self, choices=records.choices(), records=records.path.absolute())

    def for_target(self, text: str) -> Compiler:
        target = parse_target(text, self.target.threads)
        if target == self.target:
            return self
        other = dataclasses.replace(self, target=target)
        return other if self.scheduler else other.with_records(Records(self.records, target))

    def program(self, request: Request) -> Program:
        return self._load(request).program

    def cached(self, request: Request) -> Executable | None:
        name = self._cache_name(request)
        found = None if name is None else cache.load(name)
        if found is not None and found.external_data == self.source.external_digests(dict(found.external_data)):
            return found
        return None

    def executable(self, request: Request) -> Executable:
        if (found := self.cached(request)) is not None:
            return found
        try:
            program, defaults, external = self._load(request)
            built = self._build(program, recorded := Recorded(self.choices)).executable()
        except MemoryError:
            raise ResourceError(f"there is not enough memory to compile {self.source.label}") from None
        built = dataclasses.replace(
            built,
            defaults=defaults,
            external_data=self.source.external_digests(external),
            tuned=tuple(recorded.matched),
        )
        if (name := self._cache_name(request)) is not None:
            cache.store(name, built)
        return built

    def executables(self, request: Request, targets: Sequence[str]) -> list[Executable]:
        compilers = {compiler.target: compiler for compiler in map(self.for_target, targets)}
        return [compiler.executable(request) for compiler in compilers.values()]

    def build(self, request: Request, exported_as: str | None = None) -> Build:
        return self._build(self.program(request), Recorded(self.choices), exported_as)

    def accuracy(self, request: Request, feeds: Sequence[Feeds]) -> Accuracy:
        imported = self.source.load(request)
        return self.precision.accuracy(imported.program, self.target, _compiled_in(imported, request), feeds)

    def _cache_name(self, request: Request) -> str | None:
        if self.source.key is None:
            return None
        pinned = [(name, x.dtype.name, x.shape, x.tolist()) for name, x in request.pinned.items()]
        plain = dataclasses.replace(request, pinned={})
        return cache.key(self.source.key, self.target, self.debug, self.precision.key, self.choices, plain, pinned)

    def _load(self, request: Request) -> Imported:
        self.progress("reading the model")
        imported = self.source.load(request)
        program = self.precision.applied(imported.program, self.target, _compiled_in(imported, request))
        return imported._replace(program=program)

    def _build(self, program: Program, recorded: Recorded, exported_as: str | None = None) -> Build:
        scheduler, algorithms = self.scheduler or recorded, Knobs(algorithms_in(self.choices))
        return Build(program, self.target, self.debug, self.progress, scheduler, algorithms, exported_as)


def _compiled_in(imported: Imported, request: Request) -> set[str]:
    """The inputs that this variant does not take, though feeds for the model may hold them."""
    return {*request.pinned, *(name for name in imported.defaults if name not in request.overridden)}
