"""The memory plan. A tensor of fixed size gets an offset in the arena, and any other a block that grows on demand.

Memory is reused as soon as its last reader is done, lowest address first, which keeps the arena small and in cache.
Blocks outlive a call, so a shape that has been seen costs no allocation. A large output, such as a gradient, holds
other tensors until it is written: see `output_reuse.py`.

A scatter or an append that is the last reader of its base works in the base's memory, and a block that is appended to
doubles when it is full. A block enters and leaves a loop or a branch by being swapped with another, not copied.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field
from typing import Literal

from tilewright.codegen.host.steps import ARENA, VARIABLES, Place
from tilewright.codegen.weights import aligned
from tilewright.runtime.memory import ALIGNMENT


@dataclass(eq=False)
class Space:
    """Memory that is handed out by offset."""

    start: Place
    limit: float = math.inf
    used: int = 0
    _gaps: list[tuple[int, int]] = field(default_factory=list)  # start and end, in order

    def take(self, size: int) -> Memory | None:
        """Returns the lowest free range of `size` bytes, or None if that would pass the limit."""
        size = max(aligned(size), ALIGNMENT)
        position, start, end = self._first_fit(size)
        if start + size > self.limit:
            return None
        remainder = [(start + size, end)] if start + size < end else []
        self._gaps[position : position + 1] = remainder
        self.used = max(self.used, start + size)
        return Memory(self.start._replace(offset=start), size, self, is_planned=True)

    def give_back(self, start: int, end: int) -> None:
        """Frees a range, and merges it with the gaps that touch it."""
        position = bisect.bisect(self._gaps, (start, end))
        if position < len(self._gaps) and self._gaps[position][0] == end:
            _, end = self._gaps.pop(position)
        if position > 0 and self._gaps[position - 1][1] == start:
            position -= 1
            start, _ = self._gaps.pop(position)
        self._gaps.insert(position, (start, end))

    def _first_fit(self, size: int) -> tuple[int, int, int]:
        """Returns the position, start and end of the first gap that is large enough, or is at the top and can grow."""
        for position, (start, end) in enumerate(self._gaps):
            if end - start >= size or end == self.used:
                return position, start, end
        return len(self._gaps), self.used, self.used


@dataclass(eq=False)
class Memory:
    """The memory of one tensor, or of several that are views of one another."""

    place: Place
    size: int = 0
    space: Space | None = None  # that it is a part of
    is_planned: bool = False  # rather than the caller's
    users: int = 1
    is_donated: bool = False  # by the enclosing graph, which will not read it again
    is_state: bool = False  # so what is overwritten must be preserved first, and the block may not be swapped

    @property
    def is_block(self) -> bool:
        """Whether it is all of a block, which can be swapped with another."""
        return self.grows and self.place.area == "block"

    @property
    def is_private(self) -> bool:
        """Whether its one user may overwrite it, or keep it for longer. A part of an output is never private."""
        return self.users == 1 and (self.is_planned or self.is_donated) and self.place.area == "block"

    def share(self) -> Memory:
        """Counts one more user, who must release it too, and returns the same memory."""
        self.users += 1
        return self

    def for_region(self, *, is_donated: bool = False) -> Memory:
        """Returns the same memory as an input of a nested graph, which counts its users apart."""
        return Memory(self.place, self.size, self.space, is_donated=is_donated)

    @property
    def grows(self) -> bool:
        return self.space is None and self.place.area in ("output", "block", "staging")


class MemoryPlan:
    def __init__(self, area: Literal["block", "staging"] = "block") -> None:
        self.block_count = VARIABLES + 1
        self._arena = Space(Place(area, ARENA))
        self._typical_bytes: dict[int, int] = {}  # by block
        self._free_blocks: list[int] = []

    @property
    def arena_bytes(self) -> int:
        return self._arena.used

    def fixed(self, size: int) -> Memory:
        memory = self._arena.take(size)
        assert memory is not None
        return memory

    def set_aside(self) -> Place:
        """Returns a new block, which is never reused."""
        self.block_count += 1
        return self._arena.start._replace(number=self.block_count - 1)

    def growing(self, typical_bytes: int) -> Memory:
        """Takes the free block nearest in size, so that small tensors do not tie up large blocks."""
        if self._free_blocks:
            block = min(reversed(self._free_blocks), key=lambda block: abs(self._typical_bytes[block] - typical_bytes))
            self._free_blocks.remove(block)
        else:
            block = self.set_aside().number
        self._typical_bytes[block] = max(typical_bytes, self._typical_bytes.get(block, 0))
        return Memory(self._arena.start._replace(number=block), is_planned=True)

    def release(self, memory: Memory) -> None:
        memory.users -= 1
        if memory.users or not memory.is_planned:
            return
        if memory.space is None:
            self._free_blocks.append(memory.place.number)
        else:
            memory.space.give_back(memory.place.offset, memory.place.offset + memory.size)
