import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import faulty_trials
import numpy as np
import pytest
from reference import parse
from small_network import built, convolution_and_attention, dense

import tilewright as tw
from tilewright.ir import scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT32, INT8
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.runtime.targets import parse_target
from tilewright.tuning import local
from tilewright.tuning.measure import Limits
from tilewright.tuning.samples import Expected
from tilewright.tuning.workers import Worker, WorkerError
from tilewright.tuning.workload import Workload

pytestmark = pytest.mark.long

TARGET = parse_target("cpu", 2)
IS_WINDOWS = sys.platform == "win32"


@pytest.fixture(scope="module")
def trial_runner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "build", faulty_trials.build)
        with local.LocalTrialRunner(TARGET, Limits(builders=2, repeat=1, min_repeat_ms=0)) as trial_runner:
            yield trial_runner


def scaled(factor, dtype=FLOAT32):
    x, y = Buffer("x", (40,), FLOAT32), Buffer("y", (40,), dtype)
    body = scalar.cast(x.at(*axes_of(x.shape)) * factor, dtype)
    return Workload(Kernel((x,), ((y, Compute((x,), y.shape, body)),), (y,)), ((),))


def errors(trial_runner, workload, baseline, *candidates):
    outcomes = list(trial_runner.measure(workload, baseline, candidates))
    for outcome in outcomes:
        assert (outcome.seconds is None) == (outcome.baseline is None) == (outcome.error is not None)
    return [outcome.error for outcome in outcomes]


@pytest.mark.parametrize(
    "model",
    [
        convolution_and_attention(),
        dense(),
        parse("(float[3,8] table, int64[n] ids) => (float[n,8] y) { y = Gather(table, ids) }"),
        parse("(int32[500] a, int32[500] b) => (int32[500] y) { y = Div(a, b) }"),
        parse("(float16[9,7] x) => (float16[9,7] y) { r = Log(x)  y = Softmax(r) }"),
    ],
    ids=["weights", "open size", "indices", "divisors", "logarithm"],
)
def test_plain_loops_agree_with_the_default_schedule(trial_runner, model):
    schedules = built(model, "cpu").schedules
    assert schedules
    for schedule in schedules.values():
        count = len(Workload(schedule.kernel, ()).symbols)
        workload = Workload(schedule.kernel, ((3,) * count, (37,) * count) if count else ((),))
        assert errors(trial_runner, workload, schedule.steps, []) == [None]


def test_a_crash_or_a_wrong_result_costs_one_trial(trial_runner):
    faults = {
        ("build", "crash"): "building failed: it " + ("" if IS_WINDOWS else "crashed (Abort"),
        ("run", "crash"): "running failed: it crashed (" + ("exception 0xc0000005" if IS_WINDOWS else "Segmentation"),
        ("y", "split", "nowhere", 2): "'nowhere' is not a loop of y",
        ("build", "other", scaled(2.01)): "its result is wrong",
        ("run", "idle"): "40 of 40 values differ",
    }
    found = errors(trial_runner, scaled(2), [], *(steps for fault in faults for steps in ([fault], [])))
    assert found[1::2] == [None] * len(faults)
    for error, expected in zip(found[::2], faults.values(), strict=True):
        assert expected in error
    assert found[0].endswith("last words")


def test_unwritten_integers_are_noticed(trial_runner):
    assert "40 of 40 values differ" in errors(trial_runner, scaled(9, INT8), [], [], [("run", "idle")])[1]


def test_a_hang_costs_one_trial(monkeypatch):
    monkeypatch.setattr(local, "build", faulty_trials.build)
    with local.LocalTrialRunner(TARGET, Limits(builders=2, build_timeout=3, timeout=2)) as trial_runner:
        assert errors(trial_runner, scaled(2), [], [("build", "hang")], [("run", "hang")], []) == [
            "building failed: it took more than 3 s",
            "running failed: it took more than 2 s",
            None,
        ]


def test_a_wrong_baseline_is_caught_by_the_interpreter(trial_runner):
    (error,) = errors(trial_runner, scaled(5), [("build", "other", scaled(6))], [])
    assert error.startswith("the baseline failed: its result differs from the reference")


def test_a_target_that_cannot_run_here_is_refused():
    with pytest.raises(tw.ResourceError, match="cannot time a kernel here"):
        tw.tune(dense(), target="neoverse-n1" if TARGET.isa.architecture == "x86_64" else "haswell")


def test_rounding_is_allowed_for_but_special_values_must_match():
    expected = Expected(scaled(1).kernel, np.float32([1, 0, np.inf, np.nan]))
    assert expected.fault(np.float32([1.00001, 1e-6, np.inf, np.nan])) is None
    assert "4 of 4" in expected.fault(np.float32([1.01, np.nan, -np.inf, 0]))


def test_a_worker_ignores_ctrl_c_and_forgets_an_abandoned_call():
    worker = Worker("os")
    try:
        first = worker.submit(os.getpid, 60).result()
        worker.submit(partial(signal.raise_signal, signal.SIGINT), 60).result()
        with pytest.raises(WorkerError, match="ValueError"):
            worker.submit(partial(int, "x"), 60).result()
        assert worker.submit(os.getpid, 60).result() == first
        worker.submit(partial(time.sleep, 3600), 60)
        assert worker.submit(os.getpid, 60).result() not in (first, None)
    finally:
        worker.stop()


def test_printing_and_reading_do_not_disturb_a_worker(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('starting', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    worker, every_byte = Worker("os"), bytes(range(256)) * 4096
    try:
        assert worker.submit(partial(os.write, 1, b"noise"), 60).result() == 5
        assert worker.submit(partial(os.read, 0, 1), 60).result() == b""
        assert worker.submit(partial(bytes, every_byte), 60).result() == every_byte
    finally:
        worker.stop()


def test_a_worker_that_cannot_start_says_why():
    worker = Worker("no_such_module")
    try:
        with pytest.raises(tw.ResourceError, match="status 1: ModuleNotFoundError"):
            worker.ready()
    finally:
        worker.stop()


def test_a_busy_worker_dies_with_its_parent(tmp_path):
    """The script has no main guard. The worker's end of the connection closes only when it dies."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        hang = f"import socket, time; held = socket.create_connection({server.getsockname()}); time.sleep(120)"
        (script := tmp_path / "script.py").write_text(
            "import functools\nfrom tilewright.tuning.workers import Worker\n"
            f"Worker('os').submit(functools.partial(exec, {hang!r}), 120).result()"
        )
        with subprocess.Popen([sys.executable, script]) as parent, server.accept()[0] as lifeline:
            parent.kill()
            lifeline.settimeout(60)
            with contextlib.suppress(ConnectionResetError):
                assert lifeline.recv(1) == b""
