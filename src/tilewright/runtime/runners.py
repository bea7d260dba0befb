"""Finds the kind of runner that an executable needs."""

from __future__ import annotations

from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu.runner import GpuRunner
from tilewright.runtime.randomness import RandomSource
from tilewright.runtime.runner import Runner
from tilewright.runtime.threads import Threads


def runner_for(executable: Executable, threads: Threads | None = None, random: RandomSource | None = None) -> Runner:
    return (GpuRunner if executable.device else Runner)(executable, threads, random)
