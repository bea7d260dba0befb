"""What the schedule rules and the back end know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    api: str  # "cuda" or "opencl"
    name: str  # as the driver gives it, or else the architecture's
    capability: int  # CUDA's, as in 90 for sm_90, and 0 for OpenCL
    multiprocessors: int
    max_threads: int  # of a block
    shared_bytes: int  # the most that a block can have

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}" if self.api == "cuda" else ""

    @property
    def warp(self) -> int:
        """How many neighbouring threads can exchange registers."""
        return 32 if self.api == "cuda" else 1

    @property
    def has_tensor_cores(self) -> bool:
        """Those that take 16 steps of float16 or bfloat16 at once."""
        return self.capability >= 80

    @property
    def copies_in_background(self) -> bool:
        """From global to shared memory."""
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the last has ended. Each then waits before it touches what others write."""
        return self.capability >= 90
