"""The code of a saved model. It stands in for `Variants`, but has no source to compile any more from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tilewright.errors import InputError, ResourceError, UnsupportedError
from tilewright.runtime import saved
from tilewright.runtime.executable import Executable
from tilewright.runtime.runner import Runner
from tilewright.runtime.threads import Threads
from tilewright.target import INSTRUCTION_SETS, host_processor, why_not_runnable


class Loaded:
    defaults = frozenset[str]()

    def __init__(self, path: Path, threads: int | None, cores: Iterable[int] | None, threading: str) -> None:
        self._path, self._executables = path, saved.read(path, mapped=True)
        executable = self._best()
        self.inputs, self.outputs, self.tuned = executable.inputs, executable.outputs, executable.tuned
        self.threads = Threads.of(threads, cores, threading, executable.threads)
        self.usual = Runner(executable, self.threads)

    def _best(self) -> Executable:
        """The variant with the best instructions that run here, and among those, one tuned for this processor."""
        sets = {isa.name: isa for isa in INSTRUCTION_SETS}
        ranked = sorted(
            self._executables,
            key=lambda e: (-len(e.extensions), list(sets).index(e.instruction_set), e.processor != host_processor()),
        )
        reasons = []
        for executable in ranked:
            reason = why_not_runnable(executable.triple, sets[executable.instruction_set], executable.extensions)
            if reason is None:
                return executable
            reasons.append(f"its code for {executable.processor} cannot, as {reason}")
        raise ResourceError(f"{self._path} does not run here: {'; '.join(reasons)}")

    def select(self, feeds: Mapping[str, Any]) -> tuple[Runner, Mapping[str, Any]]:
        return self.usual, feeds

    def run_specialised(self, feeds: Mapping[str, Any], out: Sequence[Any] | None, error: InputError) -> NoReturn:
        raise error

    def executables(self, targets: Sequence[str] | None) -> Sequence[Executable]:
        return self._executables if targets is None else self.origin()

    def origin(self) -> NoReturn:
        raise UnsupportedError(f"{self._path} holds only machine code: compile the original model for this")
