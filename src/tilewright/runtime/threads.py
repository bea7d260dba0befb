"""Which threads run a model: how many, whose, and on which cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tilewright.errors import InputError, ResourceError
from tilewright.runtime import _native

MAX_THREADS = 1024
KINDS = ("pool", "openmp")
_OPENMP_LIBRARIES = ("libgomp.so.1", "libomp.so.5", "libomp.so", "libiomp5.so", "libomp.dylib", "libgomp.1.dylib")


@dataclass(frozen=True)
class Threads:
    count: int
    cores: tuple[int, ...] = ()
    kind: str = "pool"

    @staticmethod
    def of(
        count: int | None = None, cores: Iterable[int] | None = None, kind: str = "pool", most: int = MAX_THREADS
    ) -> Threads:
        """From a user's options and environment. `most` limits only a count that neither of those gives."""
        if kind not in KINDS:
            raise InputError(f"threading must be one of {', '.join(KINDS)}, not {kind!r}")
        if cores is not None and kind != "pool":
            raise InputError("cores is for the built-in pool: pin OpenMP's threads with OMP_PLACES and OMP_PROC_BIND")
        pinned = () if cores is None else _checked(cores)
        count = thread_count(len(pinned) if count is None and pinned else count, most, kind)
        if _binds() and not pinned and kind == "pool":
            pinned = _native.allowed_cores()[:count]
        return Threads(count, pinned, kind)

    @property
    def pool(self) -> int:
        """The address of the pool, or 0 if the caller's thread is all there is to it."""
        return _pool(self) if self.count > 1 or self.cores else 0


def thread_count(threads: int | None, most: int = MAX_THREADS, kind: str = "pool") -> int:
    """OpenMP is asked for its own default, as its binding leaves the first thread a mask of one core."""
    name, given = "threads", str(threads)
    if threads is None:
        name = "TILEWRIGHT_NUM_THREADS"
        usual = _native.usable_cores() if kind == "pool" else _openmp().omp_get_max_threads()
        given = os.environ.get(name, "").strip() or str(min(usual, most))
    if not given.isdecimal() or not 1 <= int(given) <= MAX_THREADS:
        raise InputError(f"{name} must be a whole number from 1 to {MAX_THREADS}, but is {given}")
    return int(given)


def _binds() -> bool:
    given = os.environ.get("TILEWRIGHT_BIND_THREADS", "").strip() or "0"
    if given not in ("0", "1"):
        raise InputError(f"TILEWRIGHT_BIND_THREADS must be 0 or 1, but is {given}")
    return given == "1"


def _checked(cores: Iterable[int]) -> tuple[int, ...]:
    listed = list(cores) if isinstance(cores, Iterable) else []
    if not listed or not all(isinstance(core, Integral) and not isinstance(core, bool) for core in listed):
        raise InputError(f"cores must be a list of the numbers of one or more cores, but is {cores!r}")
    if not (allowed := _native.allowed_cores()):
        raise ResourceError("this system does not pin threads to cores")
    if outside := [core for core in listed if core not in allowed]:
        raise InputError(f"cores has {outside[0]}, but this thread may use only the cores {sorted(allowed)}")
    return tuple(map(int, listed))


@functools.cache
def _pool(threads: Threads) -> int:
    """Models with the same settings share their threads, so that one's idle threads never spin against another's."""
    return _native.create_pool(
        threads.count, threads.cores, 0 if threads.kind == "pool" else ctypes.addressof(_entries())
    )


@functools.cache
def _entries() -> Any:
    functions = _openmp().GOMP_parallel, _openmp().omp_get_thread_num
    return (ctypes.c_void_p * 2)(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))


@functools.cache
def _openmp() -> ctypes.CDLL:
    """The OpenMP runtime that the process has loaded, or failing that, one that is installed."""
    loaded = [(name, os.RTLD_NOLOAD) for name in (None, *_OPENMP_LIBRARIES)] if hasattr(os, "RTLD_NOLOAD") else []
    for name, mode in loaded + [(name, ctypes.DEFAULT_MODE) for name in _OPENMP_LIBRARIES]:
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name, mode), "GOMP_parallel"):
                return library
    raise ResourceError(f"threading='openmp' needs an OpenMP runtime, and none is among {', '.join(_OPENMP_LIBRARIES)}")
