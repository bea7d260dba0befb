"""The schedule that a kernel gets when neither a user nor a tuning record gives it one."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.ir.kernel import Kernel
from tilewright.schedule.cpu.default import cpu_schedule
from tilewright.schedule.gpu.default import gpu_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target

Scheduler = Callable[[Kernel, Target], Schedule | None]  # None leaves a kernel to the default


def default_schedule(kernel: Kernel, target: Target, knobs: Knobs | None = None) -> Schedule:
    """Writes a schedule by the target's rules.

    Each choice that a rule makes is a knob whose first option is the cost model's. With `knobs`, this gives any other
    point of the space that the rules span, which is how the tuner searches.
    """
    knobs = knobs or Knobs()
    return gpu_schedule(kernel, target.gpu, knobs) if target.gpu else cpu_schedule(kernel, target, knobs)
