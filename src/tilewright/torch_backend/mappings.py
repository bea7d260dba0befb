"""Tells whether memory that is mapped from a file, as safetensors' weights are, still holds what the file does.

Linux gives a process its own copy of a privately mapped page at the first write, and shows which pages are such copies.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np

_PRIVATE_FILE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) ...p \S+ \S+ \d+ +(/(?!dev/).*)$", re.MULTILINE)
# The top bits of a page's entry say: present, swapped out, and belonging to a file.
_FLAGS_SHIFT, _IN_MEMORY_OR_SWAP, _OF_FILE = 61, 0b110, 0b001


class MappedMemory:
    def __init__(self) -> None:
        self._mappings: list[tuple[int, int, bytes]] = []
        self._spans: list[tuple[int, int]] = []
        self._files: dict[bytes, tuple[int, int, int]] = {}
        self._faults = -1
        with contextlib.suppress(OSError):
            found = _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes()) if sys.platform == "linux" else []
            self._mappings = [(int(start, 16), int(end, 16), path) for start, end, path in found]

    def add(self, address: int, size: int) -> bool:
        """Starts to watch some memory, if it is mapped from a file and has not been written to."""
        for start, end, path in self._mappings:
            with contextlib.suppress(OSError):
                if start <= address <= end - size and not _has_copies([(address, size)]):
                    self._files.setdefault(path, _stamp(path))
                    self._spans.append((address, size))
                    return True
        return False

    def is_unchanged(self) -> bool:
        """The first write to a page is a fault, so the pages need no look unless the process has had one."""
        if not self._spans:
            return True
        faults = _fault_count()
        try:
            if any(_stamp(path) != stamp for path, stamp in self._files.items()):
                return False
            if faults != self._faults and _has_copies(self._spans):
                return False
        except OSError:
            return False
        self._faults = faults
        return True


def _fault_count() -> int:
    import resource  # which Windows lacks

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def _stamp(path: bytes) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _has_copies(spans: list[tuple[int, int]]) -> bool:
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for address, size in spans:
            first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
            entries = np.frombuffer(os.pread(table.fileno(), 8 * (last + 1 - first), 8 * first), np.uint64)
            flags = (entries >> _FLAGS_SHIFT).astype(np.uint8)
            if entries.size <= last - first or ((flags & _IN_MEMORY_OR_SWAP > 0) & (flags & _OF_FILE == 0)).any():
                return True
    return False
