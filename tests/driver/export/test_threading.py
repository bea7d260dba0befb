"""How many threads an exported model runs on, whose they are, and where they are pinned."""

import json
import os

import pytest
from c_programs import build_with_export, run

CORES = sorted(os.sched_getaffinity(0))[:2] if hasattr(os, "sched_getaffinity") else []
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="this process has one core")
WRAP = "-Wl,--wrap=sched_setaffinity"


def reporter(net, program):
    def report(*arguments, mask=CORES, status=0, **env):
        printed = run("taskset", "-c", ",".join(map(str, mask)), program, *arguments, cwd=net, env=env, status=status)
        return printed if status else json.loads(printed)

    return report


@pytest.fixture(scope="module")
def report(net, tmp_path_factory):
    return reporter(net, build_with_export(net, "report_threads", tmp_path_factory.mktemp("pool") / "report", WRAP))


def test_the_option_comes_before_the_environment_and_that_before_the_mask(report):
    assert report("pool", 4, TILEWRIGHT_NUM_THREADS="3") == {"threads": 4, "caller": [], "workers": [], "loops": 0}
    assert report("pool", 0, TILEWRIGHT_NUM_THREADS="3", mask=CORES[:1])["threads"] == 3
    assert report("pool", 0, mask=CORES[:1])["threads"] == 1
    assert report("pool", 1)["threads"] == 1


@two_cores
def test_pinning_by_option(report):
    assert report("pool", 0, *CORES[::-1]) == {"threads": 2, "caller": CORES[1:], "workers": CORES[:1], "loops": 0}
    assert report("pool", 1, CORES[1]) == {"threads": 1, "caller": CORES[1:], "workers": [], "loops": 0}
    assert report("pool", 3, *CORES)["workers"] == CORES


@two_cores
def test_pinning_by_environment(report):
    found = report("pool", 2, TILEWRIGHT_BIND_THREADS="1")
    assert sorted(found["caller"] + found["workers"]) == CORES
    assert report("pool", 2, TILEWRIGHT_BIND_THREADS="0")["workers"] == []


@two_cores
def test_pinning_stays_within_the_inherited_mask(report):
    found = report("pool", 3, mask=CORES[1:], TILEWRIGHT_BIND_THREADS="1")
    assert found["caller"] == found["workers"] == CORES[1:]
    assert f"may not be pinned to core {CORES[0]}" in report("pool", 0, CORES[0], mask=CORES[1:], status=2)


def test_an_idle_model_uses_no_processor(report):
    assert report("pool", 3, WATCH_IDLE="1")["idle_load"] < 0.05


@pytest.mark.parametrize("kind", ["in_order", "in_reverse", "on_new_threads"])
def test_the_applications_parallel_for(report, kind):
    found = report(kind, 3, TILEWRIGHT_BIND_THREADS="1")
    assert found["loops"] >= 12 and found["caller"] == found["workers"] == []
    assert found["threads"] == 1 or kind == "on_new_threads"


@pytest.mark.parametrize("library", ["libgomp.so.1", "libomp.so.5"])
def test_openmp(net, tmp_path, library):
    if run("gcc", f"-print-file-name={library}").strip() == library:
        pytest.skip(f"{library} is not installed")
    flags = (WRAP, "-fopenmp", "-Wl,--as-needed", f"-l:{library}")
    program = build_with_export(net, "report_threads", tmp_path / "report", *flags)
    needed = run("readelf", "--dynamic", program)
    assert library in needed and needed.count("omp.so") == 1
    report = reporter(net, program)
    assert report("openmp", 3)["threads"] == 3
    assert report("openmp", 0, OMP_NUM_THREADS="1")["threads"] == 1
    assert report("openmp", 0, OMP_PROC_BIND="true")["threads"] == len(CORES)
    assert report("openmp", 3, OMP_DYNAMIC="true", OMP_THREAD_LIMIT="1", KMP_WARNINGS="0")["threads"] == 1
