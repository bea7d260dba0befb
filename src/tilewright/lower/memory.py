"""The memory plan. A tensor of fixed size gets an offset in the arena, and any other a block that grows on demand.

Memory is reused as soon as its last reader is done, lowest address first, which keeps the arena small and in cache.
Blocks outlive a call, so a shape that has been seen costs no allocation.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from tilewright.lower.steps import ARENA, VARIABLES, Place
from tilewright.runtime.memory import ALIGNMENT


@dataclass(eq=False)
class Memory:
    place: Place
    size: int | None = None  # if it is part of the arena
    is_planned: bool = False  # rather than the caller's
    users: int = 1

    @property
    def grows(self) -> bool:
        return self.place.area == "output" or (self.place.area == "block" and self.place.number != ARENA)


class MemoryPlan:
    def __init__(self) -> None:
        self.arena_bytes = 0
        self.block_count = VARIABLES + 1
        self._gaps: list[tuple[int, int]] = []  # start and end, in order
        self._typical_bytes: dict[int, int] = {}  # by block
        self._free_blocks: list[int] = []

    def fixed(self, size: int) -> Memory:
        size = max(-(-size // ALIGNMENT), 1) * ALIGNMENT
        for n, (start, end) in enumerate(self._gaps):
            if end - start >= size or end == self.arena_bytes:
                self._gaps[n : n + 1] = [(start + size, end)] if end - start > size else []
                break
        else:
            start = self.arena_bytes
        self.arena_bytes = max(self.arena_bytes, start + size)
        return Memory(Place("block", ARENA, start), size, is_planned=True)

    def growing(self, typical_bytes: int) -> Memory:
        """Takes the free block nearest in size, so that small tensors do not tie up large blocks."""
        if self._free_blocks:
            block = min(reversed(self._free_blocks), key=lambda block: abs(self._typical_bytes[block] - typical_bytes))
            self._free_blocks.remove(block)
        else:
            block, self.block_count = self.block_count, self.block_count + 1
        self._typical_bytes[block] = max(typical_bytes, self._typical_bytes.get(block, 0))
        return Memory(Place("block", block), is_planned=True)

    def release(self, memory: Memory) -> None:
        memory.users -= 1
        if memory.users or not memory.is_planned:
            return
        if memory.size is None:
            self._free_blocks.append(memory.place.number)
            return
        start, end = memory.place.offset, memory.place.offset + memory.size
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first, start = first - 1, self._gaps[first - 1][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            last, end = last + 1, self._gaps[last][1]
        self._gaps[first:last] = [(start, end)]
