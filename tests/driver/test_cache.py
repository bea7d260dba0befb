"""The cache saves compiling again, and never changes an answer."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from reference import parse
from small_network import PIXELS, WEIGHTS, assert_dense, dense, saved_with_external_data

import tilewright as tw
from tilewright import te
from tilewright.driver import cache
from tilewright.driver.build import Build


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The executables that are really built."""
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    made, build = [], Build.without_weights
    monkeypatch.setattr(Build, "without_weights", lambda self: made.append(build(self)) or made[-1])
    return made


def entries():
    return sorted(cache.folder().glob("model-*"))


def with_rows(rows):
    return tw.compile(dense(), {"pixels": (rows, 256)})


def test_a_second_compile_is_a_hit(builds):
    first, second = tw.compile(dense()), tw.compile(dense())
    assert len(builds) == len(entries()) == 1
    assert (first.inputs, first.outputs) == (second.inputs, second.outputs)
    assert_dense(second(PIXELS))


def test_the_key_covers_every_option(builds):
    options = [
        {},
        {"threads": 2},
        {"target": "haswell"},
        {"target": "neoverse-n1"},
        {"shapes": {"pixels": (1, 256)}},
        {"shapes": {"pixels": ("batch", 256)}},
        {"outputs": ["y", "pixels"]},
        {"debug": True},
    ]
    for option in options * 2:
        tw.compile(dense(), **{"threads": 1} | option)
    assert len(builds) == len(entries()) == len(options)


@pytest.mark.parametrize("changed", ["model.onnx", "weights.bin"])
def test_the_key_covers_the_weights(tmp_path, changed):
    path = tmp_path / "model.onnx"
    (saved_with_external_data if changed == "weights.bin" else onnx.save)(dense(), path)
    assert_dense(tw.compile(path)(PIXELS))
    file, before = tmp_path / changed, (tmp_path / changed).stat()
    file.write_bytes(file.read_bytes().replace(WEIGHTS.tobytes(), (-WEIGHTS).tobytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_dense(tw.compile(path)(PIXELS), weights=-WEIGHTS)


def test_a_damaged_entry_is_rebuilt(builds):
    tw.compile(dense())
    (entry,) = entries()
    good = entry.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 64]) + good[at + 1 :] for at in (0, 19, 27, 30, 2000, len(good) - 1)]
    for count, damaged in enumerate([b"", good[:20], good[:-1], good + b"\0", *flipped], 2):
        entry.write_bytes(damaged)
        assert_dense(tw.compile(dense())(PIXELS))
        assert len(builds) == count and entry.stat().st_size == len(good)


def test_the_entry_unused_for_longest_goes_first(builds, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")  # room for three
    for rows in (1, 2, 3, 1, 4):
        with_rows(rows)
        for entry in cache.folder().iterdir():  # as if a minute passed
            os.utime(entry, (0, entry.stat().st_mtime - 60))
    assert len(builds) == 4 and sum(entry.stat().st_size for entry in entries()) <= 1 << 20
    for rows in (1, 3, 4):
        with_rows(rows)
    assert len(builds) == 4


def test_a_cap_of_zero_stores_nothing(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    assert_dense(tw.compile(dense())(PIXELS))
    assert not cache.folder().exists()


def test_a_bad_cap(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "2GB")
    with pytest.raises(tw.InputError, match="TILEWRIGHT_CACHE_MB"):
        tw.compile(dense())


def test_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # which stops even root, as permissions would not
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "file" / "cache"))
    assert_dense(tw.compile(dense())(PIXELS))


def test_processes_share_the_cache(builds, tmp_path):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    script = "import sys, tilewright as tw; print(flush=True); sys.stdin.read(); tw.compile(sys.argv[1])"
    command = [sys.executable, "-c", script, path]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # now that all are ready, they start together
        process.stdin.close()
    assert [process.wait(60) for process in processes] == [0, 0, 0]
    assert_dense(tw.compile(path)(PIXELS))
    assert not builds and len(entries()) == 1


def scaled(factor=2.0, weights=(1.0, 2.0), name="y", combine=te.maximum):
    x, table, k = te.placeholder(("n", 2), name="x"), te.constant(weights), te.reduce_axis(2)
    reduction = te.comm_reducer(lambda a, b: combine(a, b), 0)
    return te.graph([x], [te.compute(x.shape[:1], lambda i: reduction(x[i, k] * table[k] * factor, axis=k), name=name)])


def test_a_graph_is_known_by_its_contents(builds):
    ones = np.ones((1, 2), np.float32)
    assert [tw.compile(scaled())(ones).item() for _ in range(2)] == [4, 4]
    assert len(builds) == 1
    changes = [{"factor": 3.0}, {"weights": (1.0, 5.0)}, {"name": "z"}, {"combine": lambda a, b: a + b}]
    assert [tw.compile(scaled(**change))(ones).item() for change in changes] == [6, 10, 4, 6]
    assert len(builds) == 5


def test_a_custom_operator_is_known_by_what_it_builds(builds):
    model = parse("(float[2] x) => (float[2] y) { y = acme.Scale(x) }")
    model.opset_import.add(domain="acme", version=1)
    for factor, count in [(2, 1), (2, 1), (3, 2)]:
        compiled = tw.compile(model, ops={"acme::Scale": lambda x, factor=factor: x * factor})
        assert (compiled(np.float32([1, 2])).tolist(), len(builds)) == ([factor, 2 * factor], count)
