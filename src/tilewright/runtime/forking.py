"""Makes a fork safe while other threads compile, load or run a model.

A forked child has only the thread that forked, so a lock that another thread held stays held for ever. There are two
remedies. A lock around work that the child can simply do again is released in the child. Work that would be left half
done, such as a call into LLVM or an import, is allowed to end before the fork.
"""

from __future__ import annotations

import _imp
import concurrent.futures.thread  # noqa: F401  (its hook stops thread pools, so ours must be registered later, to run first)
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
import weakref
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_RETRY_SECONDS = 0.01
_MAX_IMPORT_SECONDS = 60  # an import may itself be waiting for the thread that forks

_awaited: list[Any] = []
_released_in_child: weakref.WeakSet[Lock] = weakref.WeakSet()
_forker = threading.local()  # what each forking thread holds until its fork is done


class Lock:
    """A lock that a forked child finds free. What it guards must be valid wherever its holder is stopped."""

    def __init__(self) -> None:
        self._lock = self._held = threading.Lock()
        _released_in_child.add(self)

    def __enter__(self) -> None:
        lock = self._lock
        lock.acquire()
        self._held = lock  # which is no longer `_lock` if the holder itself forks

    def __exit__(self, *_: object) -> None:
        self._held.release()


def wait_for(lock: Any) -> None:
    """Makes every fork wait until no other thread holds a reentrant lock."""
    _awaited.append(lock)


def _before_fork() -> None:
    """Takes all the locks, or else lets go of them all and tries again, so that their order cannot cause a deadlock."""
    give_up = time.monotonic() + _MAX_IMPORT_SECONDS
    while True:
        with contextlib.ExitStack() as held:
            _imp.acquire_lock()  # no import can start while it is held
            held.callback(_imp.release_lock)
            imports_are_done = not _is_importing_elsewhere() or time.monotonic() > give_up
            if imports_are_done and all(_acquire(lock, held) for lock in _awaited):
                _forker.held = held.pop_all()
                return
        time.sleep(_RETRY_SECONDS)


def _acquire(lock: Any, held: contextlib.ExitStack) -> bool:
    if not lock.acquire(timeout=_RETRY_SECONDS):
        return False
    held.callback(lock.release)
    return True


def _is_importing_elsewhere() -> bool:
    """Whether another thread is in an import that our code started, directly or through a library."""
    innermost_frames = sys._current_frames()
    del innermost_frames[threading.get_ident()]
    for innermost in innermost_frames.values():
        is_importing = False
        for frame, _ in traceback.walk_stack(innermost):
            is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            if is_importing and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
                return True
    return False


def _after_fork() -> None:
    held = vars(_forker).pop("held", None)  # there is none if Ctrl-C ended the wait
    if held is not None:
        held.close()


def _after_fork_in_child() -> None:
    _after_fork()
    for lock in _released_in_child:
        lock._lock = threading.Lock()
    if sys.version_info < (3, 12):
        _release_cached_properties()


def _release_cached_properties() -> None:
    """Before Python 3.12, a `cached_property` holds one lock for all the objects of its class while it computes."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != _PACKAGE or module is None:
            continue
        classes = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]
        for member in (member for kind in classes for member in vars(kind).values()):
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
