"""The count, kind and pinning of a model's threads."""

import ctypes.util
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from small_network import PIXELS, assert_dense, dense

import tilewright as tw
from tilewright.runtime import measure
from tilewright.runtime.threads import Threads

ALLOWED = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
pins = pytest.mark.skipif(len(ALLOWED) < 2, reason="this needs two cores, on Linux")


def in_a_new_process(script, *prefix, **environment):
    """In the script, `check(**options)` runs a model, and returns the cores of each thread that it started."""
    start = """if 1:
        import os, tilewright as tw
        from small_network import PIXELS, assert_dense, dense
        def check(**options):
            others = set(os.listdir("/proc/self/task"))
            model = tw.compile(dense(), {"pixels": PIXELS.shape}, **options)
            for _ in range(200):
                assert_dense(model(PIXELS))
            return [sorted(os.sched_getaffinity(int(t))) for t in set(os.listdir("/proc/self/task")) - others]
        """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"} | environment
    command = [*prefix, sys.executable, "-c", start + script]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.strip()


@pins
def test_cores_pin_the_workers_and_the_caller_gets_its_mask_back():
    first, second = ALLOWED[:2]
    found = in_a_new_process(f"print(check(cores=[{second}, {first}]), sorted(os.sched_getaffinity(0)))")
    assert found == f"[[{first}]] {ALLOWED}"


@pins
def test_binding_stays_within_the_inherited_mask():
    last = ALLOWED[-1]
    found = in_a_new_process("print(check(threads=3))", "taskset", "-c", str(last), TILEWRIGHT_BIND_THREADS="1")
    assert found == f"[[{last}], [{last}]]"


@pins
def test_a_core_outside_the_mask_is_refused():
    os.sched_setaffinity(0, ALLOWED[:1])
    try:
        with pytest.raises(tw.InputError, match=rf"cores has {ALLOWED[1]}.*only the cores \[{ALLOWED[0]}\]"):
            tw.compile(dense(), cores=ALLOWED[:2])
    finally:
        os.sched_setaffinity(0, ALLOWED)


@pins
def test_the_options_come_before_the_environment(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "5")
    monkeypatch.setenv("TILEWRIGHT_BIND_THREADS", "1")
    assert Threads.of(None, [ALLOWED[1]]) == Threads(1, (ALLOWED[1],))
    assert Threads.of(None, None, "openmp") == Threads(5, (), "openmp")
    assert len(set(Threads.of(2).cores)) == 2
    assert_dense(tw.compile(dense(), cores=ALLOWED[1:2])(PIXELS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cores": []}, "cores must be a list"),
        ({"cores": 2}, "cores must be a list"),
        ({"cores": "01"}, "cores must be a list"),
        ({"threading": "tbb"}, "pool, openmp"),
        ({"threading": "openmp", "cores": [0]}, "OMP_PLACES"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(dense(), **options)


def test_a_wrong_variable(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BIND_THREADS", "yes")
    with pytest.raises(tw.InputError, match="TILEWRIGHT_BIND_THREADS must be 0 or 1"):
        tw.compile(dense())


@pytest.mark.skipif(sys.platform != "linux", reason="this is not Linux")
@pytest.mark.parametrize(("ours", "other"), [("gomp", "omp"), ("omp", "gomp")])
def test_the_openmp_runtime_that_is_loaded_is_the_one_used(ours, other):
    library = ctypes.util.find_library(ours) or pytest.skip(f"lib{ours} is not installed")
    script = f"""import ctypes; ctypes.CDLL({library!r}); workers = check(threading="openmp")
        print(len(workers), "/lib{other}.so" in open("/proc/self/maps").read())"""
    assert in_a_new_process(script, OMP_NUM_THREADS="3", OMP_PROC_BIND="true", TILEWRIGHT_NUM_THREADS="") == "2 False"


@pytest.mark.skipif(sys.platform != "linux", reason="this is not Linux")
def test_an_idle_model_has_only_sleeping_threads():
    def running():
        states = (Path(f"/proc/self/task/{task}/stat").read_text() for task in os.listdir("/proc/self/task"))
        return sum(state.rpartition(")")[2].split()[0] == "R" for state in states)

    tw.compile(dense(), threads=4)(PIXELS)
    for _ in range(200):
        time.sleep(0.02)
        if running() == 1:
            return
    pytest.fail("a thread is still spinning")


def test_a_benchmark_warns_only_of_spread_out_times(monkeypatch, recwarn):
    model = tw.compile(dense())
    monkeypatch.setattr(measure, "benchmark", lambda run: measure.Benchmark(1.1, 1.0, 1.2, 1.1))
    assert str(model.benchmark({})) == "1.10 s (p10 1.00 s, p90 1.20 s, delta 1.10 s)" and not recwarn
    monkeypatch.setattr(measure, "benchmark", lambda run: measure.Benchmark(1.1, 1.0, 1.75, 1.1))
    with pytest.warns(UserWarning, match=r"too noisy.*1\.75 times"):
        model.benchmark({})
