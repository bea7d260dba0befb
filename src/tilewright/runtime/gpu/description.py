"""What the schedule rules and the back end know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass

# The compute capabilities of the Tegra chips. Thor's is 101 in CUDA 12, and 110 in CUDA 13.
_TEGRA = frozenset({53, 62, 72, 87, 88, 101, 110})


def runs_cubin(card: int, compiled_for: int) -> bool:
    """Whether a card of one compute capability runs the machine code for another.

    By "Binary Compatibility" in CUDA's programming guide, a cubin also runs on later minor revisions of its own major
    one, but only among desktop cards: never to or from a Tegra.
    """
    if card in _TEGRA or compiled_for in _TEGRA:
        return card == compiled_for
    return card // 10 == compiled_for // 10 and card >= compiled_for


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
