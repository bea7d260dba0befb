"""A process that calls what it is sent, within a time limit. Its errors, crashes and hangs all become a `Failure`."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback

GRACE_SECONDS = 5  # for an interrupted call to return, before its process is killed
TIMED_OUT = "timed out"


class Failure(Exception):  # noqa: N818
    pass


class Interruption(BaseException):
    """Not an `Exception`, which compilers catch in order to try something else."""


class Worker:
    def __init__(self, name):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(name, theirs))
        self.process.start()
        theirs.close()
        self.ending = None  # why it is gone

    def call(self, deadline, function, *arguments):
        """The deadline is by `time.monotonic`. What earlier calls left in the process is still there."""
        if self.ending or time.monotonic() >= deadline:
            raise Failure(self.ending or TIMED_OUT)
        try:
            self.pipe.send((deadline, function, arguments))
            if not self.pipe.poll(max(deadline - time.monotonic(), 0) + GRACE_SECONDS):
                self.kill(TIMED_OUT)
                raise Failure(TIMED_OUT)
            failure, result = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(GRACE_SECONDS)
            self.kill(f"its process ended with status {self.process.exitcode}")
            raise Failure(self.ending) from None
        if failure:
            raise Failure(failure)
        return result

    def kill(self, why="it was stopped"):
        """With whatever it has started."""
        if not self.ending:
            self.ending = why
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()  # in case it has not made its group yet


def serve(name, pipe):
    os.setpgid(0, 0)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            deadline, function, arguments = pipe.recv()
            try:
                with interrupted_at(deadline):
                    answer = None, function(*arguments)
            except Interruption:
                answer = TIMED_OUT, None
            except Exception as error:
                print(f"{name}: {traceback.format_exc(limit=-4)[-1500:]}", file=sys.stderr, flush=True)
                answer = " ".join(f"{type(error).__name__}: {error}".split())[:120], None
            pipe.send(answer)


@contextlib.contextmanager
def interrupted_at(deadline):
    def interrupt(*_):
        raise Interruption

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3), 2)  # again, if a finaliser swallows it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
