"""Has Linux record writes to pages of memory, whoever makes them and through whatever pointer.

From version 6.7, a userfaultfd can write-protect pages asynchronously: the kernel lifts the protection at the first
write, with no signal and no handler, and the PAGEMAP_SCAN request lists the pages that have lost it. The memory stays
where it is and stays its allocator's. See Documentation/admin-guide/mm/pagemap.rst in Linux, whose headers
<linux/userfaultfd.h> and <linux/fs.h> give the numbers below.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.api.torch_backend.mappings import AddressRange

_USERFAULTFD_CALLS = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # the kind of userfaultfd that needs no privilege
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_API_VERSION = 0xAA
_FEATURE_WP_UNPOPULATED, _FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 1 << 1, 1 << 0
_PAGEMAP_SCAN = 0xC0606610
_SCAN_CHECK_WPASYNC = 1 << 1  # fails on memory that is no longer registered, as after it has been freed
_PAGE_IS_WRITTEN = 1 << 1


class _Scan(ctypes.Structure):
    """Linux's `struct pm_scan_arg`."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("size", "flags", "start", "end", "walk_end", "vec", "vec_len", "max_pages"),
            *("category_inverted", "category_mask", "category_anyof_mask", "return_mask"),
        )
    )


class _Recorder(NamedTuple):
    """What one process has of the kernel's service. It does not cover the process's forks."""

    userfaultfd: int
    pagemap: int
    users: weakref.WeakSet[WrittenPages]
    lock: threading.Lock


def whole_pages(span: AddressRange) -> AddressRange:
    """The pages that lie wholly inside a span. If there are none, it ends before it starts, or where it does."""
    return AddressRange(span.start + -span.start % mmap.PAGESIZE, span.end - span.end % mmap.PAGESIZE)


class WrittenPages:
    """Watches spans of whole pages from now on. `spans` has those that the kernel agreed to."""

    def __init__(self, spans: Sequence[AddressRange]) -> None:
        self.spans: list[AddressRange] = []
        self._process = os.getpid()
        self._recorder = _recorder(self._process) if spans else None
        self._was_written = False
        self._found = (ctypes.c_uint64 * 3)()  # room for the one `struct page_region` that settles the matter
        self._scans: list[bytes] = []
        if self._recorder is None:
            return
        with self._recorder.lock:
            # Protecting a page erases the record of its writes, so others that may watch it read that record first.
            for other in self._recorder.users:
                other.is_unchanged()
            self.spans = [span for span in spans if _protect(self._recorder.userfaultfd, span)]
            self._scans = list(map(self._scan_of, self.spans))
            self._recorder.users.add(self)

    def is_unchanged(self) -> bool:
        """False if any of the pages may have been written to."""
        if self._recorder is None:
            return True
        if self._process != os.getpid():
            return False
        try:
            if any(_request(self._recorder.pagemap, _PAGEMAP_SCAN, scan) for scan in self._scans):
                self._was_written = True
        except OSError:
            self._was_written = True
        return not self._was_written

    def _scan_of(self, span: AddressRange) -> bytes:
        scan = _Scan(
            size=ctypes.sizeof(_Scan),
            flags=_SCAN_CHECK_WPASYNC,
            start=span.start,
            end=span.end,
            vec=ctypes.addressof(self._found),
            vec_len=1,
            category_mask=_PAGE_IS_WRITTEN,
            return_mask=_PAGE_IS_WRITTEN,
        )
        return bytes(scan)


@functools.cache
def _recorder(process: int) -> _Recorder | None:
    """None on other systems, on older kernels, and where a container forbids userfaultfd."""
    if sys.platform != "linux" or platform.machine() not in _USERFAULTFD_CALLS:
        return None
    number, flags = _USERFAULTFD_CALLS[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY
    userfaultfd = ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(flags))
    if userfaultfd < 0:
        return None
    try:
        features = _FEATURE_WP_ASYNC | _FEATURE_WP_UNPOPULATED
        _request(userfaultfd, _UFFDIO_API, struct.pack("3Q", _API_VERSION, features, 0))
        pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        os.close(userfaultfd)
        return None
    return _Recorder(userfaultfd, pagemap, weakref.WeakSet(), threading.Lock())


def _protect(userfaultfd: int, span: AddressRange) -> bool:
    size = span.end - span.start
    with contextlib.suppress(OSError):
        _request(userfaultfd, _UFFDIO_REGISTER, struct.pack("4Q", span.start, size, _REGISTER_MODE_WP, 0))
        _request(userfaultfd, _UFFDIO_WRITEPROTECT, struct.pack("3Q", span.start, size, _WRITEPROTECT_MODE_WP))
        return True
    return False


def _request(descriptor: int, request: int, argument: bytes) -> int:
    import fcntl  # which Windows lacks

    return int(fcntl.ioctl(descriptor, request, bytearray(argument)))
