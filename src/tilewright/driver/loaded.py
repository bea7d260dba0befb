"""The code of a saved model. It stands in for `Variants`, but has no source to compile any more from."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tilewright.driver.runnable import obstacle_to, threads_here
from tilewright.driver.variants import Run
from tilewright.errors import InputError, ResourceError, UnsupportedError
from tilewright.ir.intrinsics import INTRINSICS
from tilewright.runtime import saved
from tilewright.runtime.executable import Executable
from tilewright.runtime.host import host_processor
from tilewright.runtime.randomness import RandomSource
from tilewright.runtime.runner import Runner
from tilewright.runtime.runners import runner_for
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads
from tilewright.target import INSTRUCTION_SETS


class Loaded:
    defaults = frozenset[str]()
    files = ()  # a saved model may replace the one that it was loaded from

    def __init__(
        self,
        path: Path,
        threads: int | None,
        cores: Iterable[int] | None,
        threading: str,
        mapped: bool = False,
        seed: int | None = None,
    ) -> None:
        self._path, self._executables = path, saved.read(path, mapped)
        if seed is not None:
            self._executables = tuple(dataclasses.replace(one, seed=seed) for one in self._executables)
        executable = self._best()
        self._random = RandomSource(executable.seed)
        self._link(executable, Threads.of(threads, cores, threading, executable.threads))

    def __getstate__(self) -> tuple[Path, Sequence[Executable], Threads, RandomSource]:
        """The code for every target goes along, as the other process may run on another processor."""
        return self._path, self._executables, self.threads, self._random

    def __setstate__(self, state: tuple[Path, tuple[Executable, ...], Threads, RandomSource]) -> None:
        self._path, self._executables, threads, self._random = state
        self._link(self._best(), threads_here(threads))

    def _link(self, executable: Executable, threads: Threads) -> None:
        self.inputs, self.outputs, self.tuned = executable.inputs, executable.outputs, executable.tuned
        self.states, self.threads = executable.states, threads
        self.usual = runner_for(executable, threads, self._random)

    def _best(self) -> Executable:
        reasons = []
        for executable in sorted(self._executables, key=_preference):
            if (reason := obstacle_to(executable)) is None:
                return executable
            device = executable.device
            name = (device.architecture or device.api) if device else executable.processor
            reasons.append(f"its code for {name} cannot, as {reason}")
        raise ResourceError(f"{self._path} does not run here: {'; '.join(reasons)}")

    def stateful(self) -> Runner | None:
        return self.usual if self.states else None

    def select(self, feeds: Mapping[str, Any]) -> tuple[Runner, Mapping[str, Any]]:
        return self.usual, feeds

    def run_specialised(self, feeds: Mapping[str, Any], run: Run, error: InputError) -> NoReturn:
        raise error

    def executables(self, targets: Sequence[str] | None) -> Sequence[Executable]:
        return self._executables if targets is None else self.origin()

    def origin(self) -> NoReturn:
        raise UnsupportedError(f"{self._path} holds only machine code: compile the original model for this")


def _preference(executable: Executable) -> tuple[int, ...]:
    """Sorts the newest CUDA first, then OpenCL, then the fastest instructions here, then code for this processor."""
    gpu = executable.device.capability if executable.device else -1
    isa = [isa.name for isa in INSTRUCTION_SETS].index(executable.instruction_set)
    here = dataclasses.replace(parse_target(), extensions=executable.extensions)
    fast = [row for row in here.fast_intrinsics if row.feature]
    has_slow = any(row.feature and row not in fast for row in here.intrinsics)
    fastest = min(map(INTRINSICS.index, fast), default=len(INTRINSICS))
    return -gpu, has_slow, fastest, -len(fast), isa, executable.processor != host_processor()
