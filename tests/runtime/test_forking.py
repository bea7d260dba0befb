"""A process that forks, is interrupted or is restricted, while models compile and run."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from reference import parse
from small_network import PIXELS, assert_dense, dense, with_weights

import tilewright as tw
from tilewright import te
from tilewright.driver import build
from tilewright.runtime import forking

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning"),
]
PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1
UNSUPPORTED = 77  # an exit status


def status_of_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def compile_and_run():
    assert_dense(tw.compile(dense(), threads=1)(PIXELS))


def test_a_child_compiles_though_another_thread_was_in_the_passes(monkeypatch):
    parent, optimized = os.getpid(), build.optimized
    has_started, may_finish = threading.Event(), threading.Event()

    def stalled(*arguments):
        if os.getpid() == parent:
            has_started.set()
            may_finish.wait()
        return optimized(*arguments)

    monkeypatch.setattr(build, "optimized", stalled)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(compile_and_run)
        has_started.wait()
        status = status_of_child(compile_and_run)
        may_finish.set()
        compiling.result()
    assert status == 0


def test_a_fork_waits_for_a_call_into_llvm():
    has_started = threading.Event()

    def call_llvm():
        with llvm.ffi.lib._lock:
            has_started.set()
            time.sleep(0.1)

    threading.Thread(target=call_llvm).start()
    has_started.wait()
    assert status_of_child(compile_and_run) == 0
    with ThreadPoolExecutor(1) as pool:  # the parent has let go of the lock too
        pool.submit(llvm.get_process_triple).result(60)


def test_a_fork_waits_for_an_import_that_a_compile_started(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.2)\nFACTOR = 3.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = parse("(float[2] x) => (float[2] y) { y = Triple(x) }")

    def triple(x):
        import slow_to_import

        return te.compute(x.shape, lambda i: x[i] * slow_to_import.FACTOR)

    def check():
        assert tw.compile(model, ops={"Triple": triple})(np.float32([1, 2])).tolist() == [3, 6]

    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(check)
        while "slow_to_import" not in sys.modules and not compiling.done():
            time.sleep(0.001)
        assert status_of_child(check) == 0
        compiling.result()


def test_a_lock_is_free_in_a_child():
    lock = forking.Lock()

    def take():
        with lock:
            pass

    with lock:
        assert status_of_child(take) == 0


def test_ctrl_c_stops_a_run_between_kernels():
    layers = " ".join(f"t{n} = MatMul(x{n}, w)  x{n + 1} = Tanh(t{n})" for n in range(60))
    source = parse(f"(float[n,256] x0) => (float[n,256] x60) {{ {layers} }}")
    with_weights(source, w=np.eye(256, dtype=np.float32))
    model, x = tw.compile(source, threads=1), np.ones((12_000, 256), np.float32)

    def interrupt():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        out = np.full_like(x, np.nan)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            model.run({"x0": x}, [out])
        assert not (out[-1] == model(x[:1])).any(), "the last kernel ran"

    statuses = [status_of_child(interrupt)]
    forker = threading.Thread(target=lambda: statuses.append(status_of_child(interrupt)))  # its child's main thread
    forker.start()
    forker.join()
    assert statuses == [0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="the restriction is Linux's")
def test_a_process_that_may_not_map_executable_memory_is_told_so(tmp_path):
    model = tw.compile(dense(), threads=1)
    model.save(tmp_path / "model.twm")

    def restricted():
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0))):
            os._exit(UNSUPPORTED)
        for attempt in (compile_and_run, lambda: tw.load(tmp_path / "model.twm")):
            with pytest.raises(tw.ResourceError, match="may not map executable memory"):
                attempt()
        assert_dense(model(PIXELS))

    status = status_of_child(restricted)
    if status == UNSUPPORTED:
        pytest.skip("this kernel lacks PR_SET_MDWE")
    assert status == 0
