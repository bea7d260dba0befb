"""Threads, forks, signals and affinity."""

import multiprocessing
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_programs import build_program, tool
from reference import parse
from small_network import PIXELS, assert_dense, dense

import tilewright as tw
from tilewright.runtime.targets import parse_target

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def assert_passes_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def call_from_threads(model, calls):
    inputs = [PIXELS[: 1 + n % 64] * n for n in range(calls)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, list(pool.map(model, inputs)), strict=True):
            assert_dense(y, x)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_threads_share_a_model(threads):
    call_from_threads(tw.compile(dense(), threads=threads), 200)


def test_threads_compile_at_once():
    def compile_and_run(rows):
        assert_dense(tw.compile(dense(), {"pixels": (rows, 256)})(PIXELS[:rows]), PIXELS[:rows])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compile_and_run, [1, 1, 5, 5, 13, 64]))


def test_a_failure_stays_with_its_own_call():
    model = tw.compile(parse("(int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }"), threads=2)
    sixes = np.full(50_000, 6, np.int32)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(model, sixes, np.full_like(sixes, n % 2 * 3)) for n in range(60)]
    assert all(isinstance(call.exception(), tw.InputError) for call in calls[::2])
    assert all((call.result() == 2).all() for call in calls[1::2])


@forks
def test_a_child_forked_during_a_run_uses_the_model():
    model, stop = tw.compile(dense(), threads=2), threading.Event()

    def keep_running():
        while not stop.is_set():
            model(PIXELS)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            for _ in range(3):
                assert_dense(model(PIXELS))
                assert_passes_in_a_child(lambda: call_from_threads(model, 20))
        finally:
            stop.set()
        running.result()


@forks
def test_a_forked_child_compiles():
    tw.compile(dense(), threads=2)(PIXELS)
    assert_passes_in_a_child(lambda: assert_dense(tw.compile(dense(), threads=3)(PIXELS)))


@forks
def test_ctrl_c_stops_a_long_loop():
    model = tw.compile(
        parse("""(int64 n, float[2] x) => (float[2] y) <bool go = {1}> { y = Loop(n, go, x)
        <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] s) { d = Identity(c)  s = Neg(a) }> }""")
    )
    x = np.float32([1, 2])

    def interrupt():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()  # it runs only if the GIL is free
            model(np.int64(2**62), x)
        assert model(np.int64(3), x).tolist() == [-1, -2]

    assert_passes_in_a_child(interrupt)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity masks")
def test_the_affinity_mask_is_respected(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)

    def on_one_core():
        os.sched_setaffinity(0, core := {min(os.sched_getaffinity(0))})
        assert parse_target().threads == 1
        y = tw.compile(dense(), threads=4)(PIXELS)
        assert [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")] == [core] * 4
        assert_dense(y)

    assert_passes_in_a_child(on_one_core)


def test_the_pool_has_no_data_race(tmp_path):
    probe = [tool("gcc"), "-fsanitize=thread", "-xc", "-", "-o", tmp_path / "probe"]
    if subprocess.run(probe, input=b"int main(void) {}").returncode or subprocess.run(tmp_path / "probe").returncode:
        pytest.skip("ThreadSanitizer does not work here")
    program = build_program("gcc", "stress_pool", tmp_path, "-fsanitize=thread", "-g")
    result = subprocess.run(program, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
