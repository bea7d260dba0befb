"""Limits how much work is queued on a GPU at once.

Nothing stops work that is queued, and Python sees no signal while it waits for the device. So a long run goes in
batches, with a wait after each, where Ctrl-C can take effect.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from tilewright.runtime.gpu.device import Command

BATCH_SECONDS = 0.1
FIRST_BATCH_WORK = 1e9  # until the device has been timed; even a CPU that stands in for one does this in time
FLOPS_PER_BYTE = 10  # roughly what a GPU computes while it moves one byte


def work_of(flops: int, traffic_bytes: int) -> int:
    return flops + FLOPS_PER_BYTE * traffic_bytes


class Pace:
    """Learns how much work the device does in BATCH_SECONDS, from the batches that it has done."""

    def __init__(self) -> None:
        self._batch_work = FIRST_BATCH_WORK
        self._queued_work = 0
        self._start = 0.0

    @property
    def is_batch_full(self) -> bool:
        return self._queued_work >= self._batch_work

    def note_queued(self, work: int) -> None:
        if not self._queued_work:
            self._start = time.perf_counter()
        self._queued_work += work

    def note_done(self) -> None:
        """The device has finished all that was queued."""
        if self._queued_work >= FIRST_BATCH_WORK:  # the time of less work says little about the device's rate
            rate = self._queued_work / (time.perf_counter() - self._start)
            self._batch_work = max(rate * BATCH_SECONDS, FIRST_BATCH_WORK)
        self._queued_work = 0

    def batches(self, commands: Sequence[tuple[Command, int]]) -> list[list[Command]]:
        """Divides commands, each given with its work, into one or more batches."""
        batches: list[list[Command]] = [[]]
        filled = 0
        for command, work in commands:
            if filled >= self._batch_work:
                batches.append([])
                filled = 0
            batches[-1].append(command)
            filled += work
        return batches
