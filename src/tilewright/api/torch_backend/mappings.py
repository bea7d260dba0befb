"""Where a process's memory comes from, and whether what is mapped from a file still holds what the file does.

Linux gives a process its own copy of a privately mapped page at the first write, and shows which pages are such copies.
That covers the weights that safetensors loads.
"""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) ...([ps]) \S+ \S+ \d+ *(.*)$", re.MULTILINE)
# The top bits of a page's entry say: present, swapped out, and belonging to a file.
_FLAGS_SHIFT, _IN_MEMORY_OR_SWAP, _OF_FILE = 61, 0b110, 0b001


class AddressRange(NamedTuple):
    start: int
    end: int


class _Mapping(NamedTuple):
    span: AddressRange
    is_private: bool
    path: bytes  # empty or in brackets, for memory that belongs to no file


class AddressSpace:
    """The process's mappings as they are now. It knows of none but on Linux."""

    def __init__(self) -> None:
        self._mappings: list[_Mapping] = []
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._mappings = [
                    _Mapping(AddressRange(int(start, 16), int(end, 16)), sharing == b"p", path)
                    for start, end, sharing, path in _MAPPING.findall(Path("/proc/self/maps").read_bytes())
                ]

    def is_anonymous(self, span: AddressRange) -> bool:
        """Whether the memory is this process's alone, so that only its own writes can change it."""
        found = self._overlapping(span)
        return bool(found) and all(mapping.is_private and not mapping.path.startswith(b"/") for mapping in found)

    def private_file(self, span: AddressRange) -> bytes | None:
        """The path of the file that the memory is a private mapping of, if there is one."""
        found = self._overlapping(span)
        if len(found) != 1 or not found[0].is_private:
            return None
        path = found[0].path
        return path if path.startswith(b"/") and not path.startswith(b"/dev/") else None

    def _overlapping(self, span: AddressRange) -> list[_Mapping]:
        first = bisect.bisect_right(self._mappings, span.start, key=lambda mapping: mapping.span.end)
        last = bisect.bisect_left(self._mappings, span.end, key=lambda mapping: mapping.span.start)
        return self._mappings[first:last]


class MappedFiles:
    """Watches spans of memory that are private mappings of files."""

    def __init__(self) -> None:
        self._spans: list[AddressRange] = []
        self._files: dict[bytes, tuple[int, int, int]] = {}
        self._faults = -1

    def add(self, span: AddressRange, path: bytes) -> bool:
        """Starts to watch a span, unless it has been written to already."""
        with contextlib.suppress(OSError):
            if not _has_copies([span]):
                self._files.setdefault(path, _stamp(path))
                self._spans.append(span)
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
    return status.st_ino, status.st_size, status.st_ctime_ns


def _has_copies(spans: list[AddressRange]) -> bool:
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for start, end in spans:
            first, last = start // mmap.PAGESIZE, (end - 1) // mmap.PAGESIZE
            entries = np.frombuffer(os.pread(table.fileno(), 8 * (last + 1 - first), 8 * first), np.uint64)
            flags = (entries >> _FLAGS_SHIFT).astype(np.uint8)
            if entries.size <= last - first or ((flags & _IN_MEMORY_OR_SWAP > 0) & (flags & _OF_FILE == 0)).any():
                return True
    return False
