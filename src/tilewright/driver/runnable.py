"""Whether an executable can run on this machine."""

from __future__ import annotations

import dataclasses

from tilewright.runtime import _native
from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu import find
from tilewright.runtime.host import why_not_runnable
from tilewright.runtime.threads import Threads
from tilewright.target import INSTRUCTION_SETS


def obstacle_to(executable: Executable) -> str | None:
    """Returns the reason that an executable cannot run here, or None if it can."""
    isa = next(isa for isa in INSTRUCTION_SETS if isa.name == executable.instruction_set)
    if reason := why_not_runnable(executable.triple, isa, executable.extensions):
        return reason
    return find.why_not_runnable(executable.device) if executable.device else None


def threads_here(threads: Threads) -> Threads:
    """Returns another process's threads, unpinned if this one may not use their cores."""
    if set(threads.cores) <= set(_native.allowed_cores()):
        return threads
    return dataclasses.replace(threads, cores=())
