"""The distinct kernels of a model. Each is scheduled and lowered once, however many nodes use it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.codegen.host.steps import LaunchSizes
from tilewright.codegen.kernels import Lowered, lower_routine, lower_schedule, scatter_routine
from tilewright.ir.cost import operations
from tilewright.ir.definitions import Routine, Scatter
from tilewright.ir.expr import ZERO, Expr, index
from tilewright.ir.kernel import Kernel, SizeParameters
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule.default import Scheduler, default_schedule
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target


@dataclass(frozen=True)
class LibraryEntry:
    name: str
    schedule: Schedule | None
    lowered: Lowered


@dataclass(frozen=True)
class Instance:
    """An entry, with the sizes of one of its uses."""

    name: str
    lowered: Lowered
    actual: Rewriter  # from the entry's parameters to the graph's sizes
    launches: tuple[LaunchSizes, ...]


def generalized(definition: Kernel | Routine | Scatter) -> tuple[Kernel | Routine, bool, dict[Expr, Expr]]:
    """A definition with parameters for its sizes, whether it updates its result, and the value of each parameter."""
    parameters = SizeParameters()
    plain = scatter_routine(definition) if isinstance(definition, Scatter) else definition
    general = parameters.kernel(plain) if isinstance(plain, Kernel) else parameters.routine(plain)
    return general, isinstance(definition, Scatter), parameters.arguments


def flops_of(kernel: Kernel) -> Expr:
    return sum((operations(compute) for _, compute in kernel.stages), ZERO)


class Library:
    def __init__(self, target: Target, debug: bool, scheduler: Scheduler = default_schedule) -> None:
        self.entries: dict[tuple[Kernel | Routine, bool], LibraryEntry] = {}
        self._instances: dict[Kernel | Routine | Scatter, Instance] = {}
        self.target, self._debug, self._scheduler = target, debug, scheduler

    def instance(self, definition: Kernel | Routine | Scatter) -> Instance:
        if (found := self._instances.get(definition)) is None:
            found = self._instances[definition] = self._instantiate(definition)
        return found

    def _instantiate(self, definition: Kernel | Routine | Scatter) -> Instance:
        general, updates, arguments = generalized(definition)
        if (general, updates) not in self.entries:
            self.entries[general, updates] = self._lower(general, updates)
        entry, actual = self.entries[general, updates], Rewriter(arguments)
        flops = actual(flops_of(general)) if isinstance(general, Kernel) else ZERO
        traffic = actual(sum((index(b.size) * b.dtype.bytes for b in general.operands + general.results), ZERO))
        launches = tuple(
            LaunchSizes(
                tuple(map(actual, function.symbols)),
                actual(index(function.tasks)),
                actual(function.scratch[1]),
                *((flops, traffic) if n == 0 else (ZERO, ZERO)),
            )
            for n, function in enumerate(entry.lowered.functions)
        )
        return Instance(entry.name, entry.lowered, actual, launches)

    def _lower(self, definition: Kernel | Routine, updates: bool) -> LibraryEntry:
        name = f"kernel{len(self.entries)}"
        if isinstance(definition, Routine):
            return LibraryEntry(name, None, lower_routine(definition, self.target, self._debug, updates))
        schedule = self._scheduler(definition, self.target)
        return LibraryEntry(name, schedule, lower_schedule(schedule, self.target, self._debug))
