"""The example program reads .npy files as users save them, and reports times."""

import io
import re
import subprocess

import numpy as np
import pytest
from c_programs import run
from small_models import noise

X = noise(5, 64)


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.fixture(scope="module")
def program(export_net, link_example):
    return link_example(export_net())


@pytest.fixture
def example(program, tmp_path):
    def example(x, *options, status=0):
        (tmp_path / "x.npy").write_bytes(x)
        np.save(tmp_path / "picks.npy", np.arange(5))
        return run(program, "--seconds", 0, "x.npy", "picks.npy", *options, cwd=tmp_path, status=status)

    return example


@pytest.mark.parametrize(
    "contents",
    [saved(np.asfortranarray(X)), saved(X.astype(">f4")), saved(X, (2, 0)), saved(X, (3, 0))],
    ids=["fortran order", "big-endian", "format 2", "format 3"],
)
def test_forms_of_npy(example, tmp_path, contents):
    assert example(contents) == ""
    np.testing.assert_array_equal(np.load(tmp_path / "output_0.npy"), 2 * X[:, ::-1], strict=True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "cannot read x.npy: it is not a .npy file"),
        (b"PK" + saved(X), "not a .npy file"),
        (saved(X)[:40], "cut short"),
        (saved(X)[:-1], "does not fit its shape"),
        (saved(X) + b"more", "does not fit its shape"),
        (saved(X).replace(b"(5, 64)", b"(-5,64)"), "does not fit its shape"),
        (saved(X).replace(b"shape", b"sizes"), "has no shape"),
        (saved(X).replace(b"<f4", b"<f0"), "does not hold numbers"),
        (saved(np.array(["text"])), "does not hold numbers"),
        (saved(np.zeros(3, [("a", "f4")])), "does not hold numbers"),
        (saved(np.float64(X)), "'x' must be float32, but is float64"),
        (saved(X[0]), "'x' must have rank 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files_are_refused(example, contents, message):
    assert message in example(contents, status=1)


def test_no_damage_to_a_header_crashes_it(program, example, tmp_path):
    whole, generator = saved(np.asfortranarray(X)), np.random.default_rng(0)
    example(whole)
    for at in range(6, whole.index(b"}")):
        (tmp_path / "x.npy").write_bytes(
            whole[:at] + bytes([generator.choice(list(b"\0\xff09-,)'"))]) + whole[at + 1 :]
        )
        done = subprocess.run([program, "--seconds", "0", "x.npy", "picks.npy"], cwd=tmp_path, capture_output=True)
        assert (done.returncode, done.stderr[:6]) in ((0, b""), (1, b"error:"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["third.npy"], "one file for each input, in order: x picks"),
        (["--threads"], "usage:"),
        (["--fast", "1"], "usage:"),
        (["--threads", "two"], "'two' is not a number"),
        (["--cores", "5000"], "core 5000"),
        (["--openmp"], "without OpenMP"),
        (["--weights", "absent"], "cannot read absent"),
    ],
)
def test_wrong_options_are_refused(example, options, message):
    assert message in example(saved(X), *options, status=1)


def test_it_reports_times(example):
    found = re.match(r"median (\S+) ms, p10 (\S+) ms, p90 (\S+) ms, delta \S+ ms", example(saved(X), "--seconds", 0.02))
    median, low, high = map(float, found.groups())
    assert 0 < low <= median <= high
