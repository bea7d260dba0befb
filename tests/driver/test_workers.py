"""Kernels are built in forked workers, which no kind of program notices."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from small_network import IMAGE, convolution_and_attention

import tilewright as tw
from tilewright.driver import workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this is not Linux")
OUTPUTS = ["e", "queries", "p", "y"]  # which end a kernel each


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    """All but the first item go to workers."""
    monkeypatch.setenv("TILEWRIGHT_BUILD_PROCESSES", "2")
    monkeypatch.setattr(workers, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(workers, "MIN_SECONDS_TO_SHARE", 0)


def process_of_each(function=lambda _: None, count=6):
    def work(n):
        function(n)
        return str(os.getpid()).encode()

    return {n: int(process) for n, process in workers.on_every_core(work, range(count))}


def assert_gone(processes):
    for process in set(processes) - {os.getpid()}:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_the_work_is_shared_and_no_process_is_left():
    processes = process_of_each()
    assert sorted(processes) == list(range(6)) and len(set(processes.values())) == 3
    assert_gone(processes.values())


def test_workers_build_the_same_code(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    shared = tw.compile(convolution_and_attention(), outputs=OUTPUTS)
    monkeypatch.setenv("TILEWRIGHT_BUILD_PROCESSES", "1")
    alone = tw.compile(convolution_and_attention(), outputs=OUTPUTS)
    first, second = (model._variants.usual.executable.objects for model in (shared, alone))
    assert len(first) > 3 and first == second
    np.testing.assert_equal(shared(IMAGE), alone(IMAGE))


def test_what_a_killed_worker_left_is_done_here():
    parent = os.getpid()
    processes = process_of_each(lambda _: os.getpid() == parent or os.kill(os.getpid(), signal.SIGKILL))
    assert list(processes.values()) == [parent] * 6


def test_without_a_fork_all_is_done_here(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert list(process_of_each().values()) == [os.getpid()] * 6


def test_an_error_is_raised_as_usual():
    with pytest.raises(ZeroDivisionError):
        process_of_each(lambda n: 1 / (n - 4))


def test_an_interrupt_ends_the_workers_at_once():
    def work(n):
        time.sleep(600 * (n == 4))
        return str(os.getpid()).encode()

    results = workers.on_every_core(work, range(6))
    processes = [int(next(results)[1]) for _ in range(2)]
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt)
    assert_gone(processes)


def test_a_worker_holds_no_file_of_the_programs(tmp_path):
    with (tmp_path / "open").open("w") as file:
        path = f"/proc/self/fd/{file.fileno()}"
        is_open = dict(workers.on_every_core(lambda _: bytes([os.path.exists(path)]), range(3)))
    assert is_open == {0: b"\1", 1: b"\0", 2: b"\0"}


UNGUARDED = """
import atexit, multiprocessing, os, signal
from tilewright.driver import workers

workers.TRIAL_SECONDS = workers.MIN_SECONDS_TO_SHARE = 0
atexit.register(print, "exit")
print("start")

def count():
    print(len({result for _, result in workers.on_every_core(lambda _: b"%d" % os.getpid(), range(5))}))

count()
daemon = multiprocessing.get_context("fork").Process(target=count, daemon=True)
daemon.start()
daemon.join()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
count()
"""


def test_a_script_without_a_main_guard_a_daemon_and_a_server_that_reaps(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    done = subprocess.run([sys.executable, "-c", UNGUARDED], capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (["start", "3", "3", "3", "exit"], "")


def test_a_wrong_number_of_processes_is_explained(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BUILD_PROCESSES", "none")
    with pytest.raises(tw.InputError, match="TILEWRIGHT_BUILD_PROCESSES"):
        process_of_each()
