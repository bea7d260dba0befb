"""Calls functions in other processes, so that a crash or a hang costs one call.

A worker is a new interpreter that serves calls. Unlike those of `multiprocessing`, it never imports the user's script.
Calls go to its standard input and replies come from its standard output. Threads read both, as only some systems can
wait on several pipes.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import queue
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import IO, Generic, TypeVar, cast

from tilewright.errors import Error, ResourceError

START_SECONDS = 120.0
T = TypeVar("T")
_GREETING = b"tilewright worker\n"  # follows whatever Python's own start wrote to the pipe
_LENGTH = struct.Struct("<Q")
_WAKE_SECONDS = 0.1  # on Windows, Ctrl-C takes effect only between waits
_WINDOWS_EXCEPTIONS = 0xC0000000  # the least status of a crash

Reply = futures.Future[bytes | None]  # None, if the process ended instead


class WorkerError(Exception):
    """A call raised, crashed or took too long."""


class Worker:
    """A process that makes one call at a time. After a crash or a hang, the next call starts another."""

    def __init__(self, module: str) -> None:
        self._module = module  # imported as it starts, so that no call's time limit counts that
        self._process: _Process | None = None

    def start(self) -> None:
        """Returns at once. A process whose last call was abandoned is replaced, as its reply is still to come."""
        if self._process and (self._process.is_busy or self._process.has_ended):
            self.stop()
        self._process = self._process or _Process(self._module)

    def ready(self) -> _Process:
        self.start()
        assert self._process
        self._process.wait_until_started()
        return self._process

    def submit(self, call: Callable[[], T], timeout: float) -> Pending[T]:
        return Pending(self.ready(), call, timeout)

    def interrupt(self) -> None:
        """Ends the call that another thread is waiting for."""
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()


class Pending(Generic[T]):
    def __init__(self, process: _Process, call: Callable[[], T], timeout: float) -> None:
        self._process, self._timeout = process, timeout
        process.send(pickle.dumps(call))
        self.deadline = time.monotonic() + timeout
        self.reply = process.reply

    def result(self) -> T:
        result: T
        try:
            error, result = pickle.loads(self._process.receive(self.deadline))
        except TimeoutError:
            raise WorkerError(f"it took more than {self._timeout:g} s") from None
        if error:
            raise WorkerError(error)
        return result


def call_all(workers: Sequence[Worker], calls: Sequence[Callable[[], T]], timeout: float) -> list[T | WorkerError]:
    """Shares out the calls, and returns once every worker is idle."""
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.ready()
    idle, waiting = list(workers), list(enumerate(calls))
    running: dict[Pending[T], tuple[int, Worker]] = {}
    results: dict[int, T | WorkerError] = {}
    while waiting or running:
        while waiting and idle:
            (n, call), worker = waiting.pop(0), idle.pop()
            running[worker.submit(call, timeout)] = n, worker
        _wait_for_any([p.reply for p in running], min(p.deadline for p in running))
        for pending in [p for p in running if p.reply.done() or p.deadline <= time.monotonic()]:
            n, worker = running.pop(pending)
            idle.append(worker)
            try:
                results[n] = pending.result()
            except WorkerError as error:
                results[n] = error
    return [results[n] for n in range(len(calls))]


def _wait_for_any(replies: Collection[Reply], deadline: float) -> None:
    while not any(reply.done() for reply in replies) and (left := deadline - time.monotonic()) > 0:
        futures.wait(replies, min(left, _WAKE_SECONDS), futures.FIRST_COMPLETED)


class _Process:
    def __init__(self, module: str) -> None:
        self.is_busy = self._has_started = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the process)
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import sys, {__name__} as workers; workers._serve(sys.argv[1])", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # Out of the reach of Ctrl-C, even while it starts: each system reads one of these two.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self._requests, self._replies = cast(IO[bytes], self._popen.stdin), cast(IO[bytes], self._popen.stdout)
        self._expect(_read_greeting)

    @property
    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    def wait_until_started(self) -> None:
        if not self._has_started:
            try:
                self.receive(time.monotonic() + START_SECONDS)
            except (WorkerError, TimeoutError) as error:
                raise ResourceError(f"cannot start a worker with {sys.executable}: {error}") from None
            self._has_started = True

    def send(self, message: bytes) -> None:
        self.is_busy = True
        with contextlib.suppress(OSError):  # `receive` says what became of it
            _write(self._requests, message)
        self._expect(_read)

    def receive(self, deadline: float) -> bytes:
        _wait_for_any([self.reply], deadline)
        if not self.reply.done():
            self.kill()
            raise TimeoutError("it did not answer")
        if (message := self.reply.result()) is None:
            raise WorkerError(self._cause_of_death())
        self.is_busy = False
        return message

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()

    def close(self) -> None:
        self.kill()
        for file in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):  # from the rest of a call that it never read
                file.close()

    def _expect(self, read: Callable[[IO[bytes]], bytes | None]) -> None:
        def listen() -> None:
            try:
                reply.set_result(read(self._replies))
            except Exception as error:
                reply.set_exception(error)

        self.reply = reply = Reply()
        threading.Thread(target=listen, daemon=True).start()

    def _cause_of_death(self) -> str:
        status = self._popen.wait()
        if status < 0:
            cause = f"it crashed ({signal.strsignal(-status)})"
        elif status >= _WINDOWS_EXCEPTIONS:
            cause = f"it crashed (exception {status:#x})"
        else:
            cause = f"it ended with status {status}"
        self._log.seek(0)
        return ": ".join([cause, *self._log.read().decode(errors="replace").strip().splitlines()[-1:]])


def _write(pipe: IO[bytes], message: bytes) -> None:
    pipe.writelines([_LENGTH.pack(len(message)), message])
    pipe.flush()


def _read(pipe: IO[bytes]) -> bytes | None:
    """None, if the pipe closes first."""
    if len(head := pipe.read(_LENGTH.size)) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(head)
    return message if len(message := pipe.read(length)) == length else None


def _read_greeting(pipe: IO[bytes]) -> bytes | None:
    return next((line for line in pipe if line.endswith(_GREETING)), None)


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Moves them out of the way of calls, which then read nothing and print to the log."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return pipes


def _crash_quietly() -> None:
    """With no core file and no dialogue box."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(3)  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _serve(module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _crash_quietly()
    requests, replies = _take_pipes()
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """The pipe closes however the parent ends, and this thread sees that even during a call that hangs."""
        try:
            while (call := _read(requests)) is not None:
                calls.put(call)
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    importlib.import_module(module)
    gc.freeze()  # a build makes a great many objects and few cycles, so collecting less often speeds it up
    gc.set_threshold(100_000)
    replies.write(_GREETING)
    replies.flush()
    while True:
        try:
            reply = pickle.dumps((None, pickle.loads(calls.get())()))
        except Exception as error:
            reply = pickle.dumps((str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}", None))
        _write(replies, reply)
