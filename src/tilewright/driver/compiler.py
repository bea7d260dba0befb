"""Compiles one source with one set of options, as many variants of it as its feeds call for."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.codegen.weights import WeightBlob
from tilewright.driver import cache, notices, progress
from tilewright.driver.applied_records import RecordsFile, read_summary
from tilewright.driver.build import Build
from tilewright.driver.by_hand import ByHand
from tilewright.driver.garbage import collect_graphs, seldom_collecting
from tilewright.driver.precision import Accuracy, Feeds, Precision
from tilewright.driver.recorded import Recorded
from tilewright.driver.records import Choices, RecordsPath, algorithms_in, records_path
from tilewright.driver.state import load_with_state
from tilewright.errors import ResourceError
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Imported, Source
from tilewright.ir.digest import digest_of
from tilewright.ir.instrument import run_pass
from tilewright.ir.program import Program
from tilewright.passes.state.separate import with_state_separated
from tilewright.runtime.executable import Executable
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads
from tilewright.schedule.default import Scheduler
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

MIN_BYTES_TO_COLLECT = 96 << 20  # of weights, for their memory to be worth the time of a full collection


@dataclass(frozen=True)
class Compiler:
    source: Source
    target: Target
    threads: Threads
    debug: bool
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
        return self._prepared(self._read(request), request)

    def cached(self, request: Request) -> Executable | None:
        """Returns the cached executable, if that can be found without reading the model."""
        found = None if self.source.key is None else cache.load(self._cache_name(self.source.key, request))
        if found is not None and self.source.has_external_data(found.external_data):
            return found
        return None

    def executable(self, request: Request) -> Executable:
        """The cache holds no seed, so that all seeds share an entry."""
        try:
            with progress.shown(), seldom_collecting():
                if self.source.key is None:
                    found = self._by_contents(request)
                else:
                    found = _warned_of(self.cached(request)) or self._compiled(self.source.key, request)
        except MemoryError:
            raise ResourceError(f"there is not enough memory to compile {self.source.label}") from None
        return dataclasses.replace(found, seed=self.seed)

    def _by_contents(self, request: Request) -> Executable:
        """Serves a source that must be read to be known, as a graph or a model with custom operators must."""
        imported = self._read(request)
        key = digest_of(imported.program)
        found = None if self.scheduler else _warned_of(cache.load(self._cache_name(key, request)))
        found = found or self._compiled(key, request, imported)
        return dataclasses.replace(found, defaults=imported.defaults, external_data=imported.external_data)

    def _compiled(self, key: str, request: Request, imported: Imported | None = None) -> Executable:
        """Compiles, and stores the result in the cache."""
        with notices.collecting() as messages:
            built, blob = self._without_weights(request, imported)
        progress.report("packing weights")
        if blob.size >= MIN_BYTES_TO_COLLECT:
            collect_graphs()
        weights = run_pass(functools.partial(blob.pack_weights, lets_go=True))
        built = dataclasses.replace(built, weights=weights, warnings=tuple(messages))
        if self.scheduler is None:
            cache.store(self._cache_name(key, request), built)
        return built

    def _without_weights(self, request: Request, imported: Imported | None) -> tuple[Executable, WeightBlob]:
        imported = imported or self._read(request)
        recorded = self._recorded()
        build = self._build(self._prepared(imported, request), recorded, shares_kernels=True)
        if self.by_hand:
            build.jobs  # noqa: B018  (this meets every kernel)
            self.by_hand.require_used(recorded.kernels, request, self.target)
        built = dataclasses.replace(
            build.without_weights(),
            defaults=imported.defaults,
            external_data=imported.external_data,
            tuned=tuple(recorded.matched),
        )
        return built, build.host.weights

    def executables(self, request: Request, targets: Sequence[str]) -> list[Executable]:
        compilers = {compiler.target: compiler for compiler in map(self.for_target, targets)}
        executables = [compiler.executable(request) for compiler in compilers.values()]
        first = next(iter(compilers.values()))
        first.warn_of_unused_records([matched for executable in executables for matched in executable.tuned])
        return executables

    def build(self, request: Request) -> Build:
        return self._build(self.program(request), self._recorded())

    def build_for_export(self, request: Request, name: str) -> Build:
        """Returns a build whose symbols start with `name`."""
        recorded = self._recorded()
        build = self._build(self.program(request), recorded, exported_as=name)
        build.jobs  # noqa: B018  (this consults the records)
        self.warn_of_unused_records(recorded.matched)
        return build

    def accuracy(self, request: Request, feeds: Sequence[Feeds]) -> Accuracy:
        imported = load_with_state(self.source, request)
        return self.precision.accuracy(imported.program, self.target, _compiled_in(imported, request), feeds)

    def _cache_name(self, key: str, request: Request) -> str:
        pinned = [(name, x.dtype.name, x.shape, x.tolist()) for name, x in request.pinned.items()]
        plain = dataclasses.replace(request, pinned={})
        schedules = (self.choices, self.by_hand and self.by_hand.steps)
        return cache.key(key, self.target, self.debug, self.precision.key, schedules, plain, pinned)

    def _recorded(self) -> Recorded:
        return Recorded(self.choices, self.by_hand.steps if self.by_hand else None)

    def _read(self, request: Request) -> Imported:
        progress.report("reading the model")
        return load_with_state(self.source, request)

    def _prepared(self, imported: Imported, request: Request) -> Program:
        program = self.precision.applied(imported.program, self.target, _compiled_in(imported, request))
        return with_state_separated(program, self.target)

    def _build(
        self, program: Program, recorded: Recorded, exported_as: str | None = None, shares_kernels: bool = False
    ) -> Build:
        scheduler = self.scheduler or recorded
        algorithms = Knobs(algorithms_in(self.choices))
        return Build(program, self.target, self.debug, scheduler, algorithms, exported_as, shares_kernels)


def _warned_of(found: Executable | None) -> Executable | None:
    """Repeats the warnings of a cached compile."""
    for message in found.warnings if found else ():
        notices.warn(message)
    return found


def _compiled_in(imported: Imported, request: Request) -> set[str]:
    """Returns the inputs that this variant does not take, though feeds for the model may hold them."""
    return {*request.pinned, *(name for name in imported.defaults if name not in request.overridden)}
