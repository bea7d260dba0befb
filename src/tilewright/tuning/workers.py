"""Calls functions in other processes, so that a crash or a hang costs one call.

A worker is this module run as a program. Unlike those of `multiprocessing`, it never imports the user's script.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import queue
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, TypeVar

from tilewright.errors import Error, ResourceError

START_SECONDS = 120.0
T = TypeVar("T")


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

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()


class Pending(Generic[T]):
    def __init__(self, process: _Process, call: Callable[[], T], timeout: float) -> None:
        self._process, self._timeout = process, timeout
        process.send(pickle.dumps(call))
        self.deadline = time.monotonic() + timeout
        self.replies = process.replies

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
        answered = wait([p.replies for p in running], min(p.deadline for p in running) - time.monotonic())
        for pending in [p for p in running if p.replies in answered or p.deadline <= time.monotonic()]:
            n, worker = running.pop(pending)
            idle.append(worker)
            try:
                results[n] = pending.result()
            except WorkerError as error:
                results[n] = error
    return [results[n] for n in range(len(calls))]


class _Process:
    def __init__(self, module: str) -> None:
        self.is_busy = self._has_started = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as the process)
        their_requests, self._requests = Pipe(duplex=False)
        self.replies, their_replies = Pipe(duplex=False)
        with their_requests, their_replies:
            pipes = their_requests.fileno(), their_replies.fileno()
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, module, *map(str, pipes)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=pipes,
                process_group=0,  # out of the reach of Ctrl-C, even while it starts
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )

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
        with contextlib.suppress(BrokenPipeError):  # `receive` says what became of it
            self._requests.send_bytes(message)

    def receive(self, deadline: float) -> bytes:
        if not self.replies.poll(max(deadline - time.monotonic(), 0)):
            self._kill()
            raise TimeoutError("it did not answer")
        try:
            message = self.replies.recv_bytes()
        except (EOFError, OSError):
            raise WorkerError(self._cause_of_death()) from None
        self.is_busy = False
        return message

    def close(self) -> None:
        self._kill()
        for file in (self._requests, self.replies, self._log):
            file.close()

    def _kill(self) -> None:
        self._popen.kill()
        self._popen.wait()

    def _cause_of_death(self) -> str:
        status = self._popen.wait()
        cause = f"it crashed ({signal.strsignal(-status)})" if status < 0 else f"it ended with status {status}"
        self._log.seek(0)
        return ": ".join([cause, *self._log.read().decode(errors="replace").strip().splitlines()[-1:]])


def _serve(module: str, requests: Connection, replies: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """The pipe closes however the parent ends, and this thread sees that even during a call that hangs."""
        try:
            while True:
                calls.put(requests.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    importlib.import_module(module)
    gc.freeze()  # a build makes a great many objects and few cycles, so collecting less often speeds it up
    gc.set_threshold(100_000)
    replies.send_bytes(b"")
    while True:
        try:
            reply = pickle.dumps((None, pickle.loads(calls.get())()))
        except Exception as error:
            reply = pickle.dumps((str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}", None))
        replies.send_bytes(reply)


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2]), writable=False), Connection(int(sys.argv[3]), readable=False))
