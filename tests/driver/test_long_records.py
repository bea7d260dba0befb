"""A long file of records is parsed once, in little memory."""

import json
import tracemalloc

import pytest
from reference import parse

import tilewright as tw
from tilewright.driver import cache, records
from tilewright.driver.applied_records import read_summary
from tilewright.runtime.targets import parse_target

TARGET = parse_target("haswell", 1)
MODEL = parse("(float[24,40] a, float[40,48] b) => (float[24,48] y) { y = MatMul(a, b) }")


def line(kind, kernel, steps, **details):
    fields = {"kind": kind, "kernel": kernel, "target": records.target_key(TARGET), "threads": 1, "steps": steps}
    return json.dumps({"version": 1, **fields, **details}) + "\n"


def trial(number, seconds=1.0):
    features = {f"feature.{n}": number + n / 8 for n in range(100)}
    steps = [["t0", "split", "t0_i1", number]] * 20
    return line("trial", "other", steps, seconds=seconds, baseline=1.0, features=features)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "records.jsonl").write_text("".join(map(trial, range(400))) + 2 * trial(1000, seconds=0.5))
    return path


def test_reading_holds_far_less_than_the_file(path):
    tracemalloc.start()
    summary = records.summarise(path, TARGET, must_exist=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary.choices == {"other": (("t0", "split", "t0_i1", 1000),) * 20}
    assert peak < path.stat().st_size / 4


def test_it_is_parsed_again_only_after_a_change(path, monkeypatch):
    first = read_summary(path, TARGET, must_exist=True)
    with monkeypatch.context() as patched:
        patched.delattr(records, "_record")
        assert read_summary(path, TARGET, must_exist=True) == first
    assert read_summary(path, parse_target("haswell", 2), must_exist=True).choices == {}
    path.write_text(path.read_text().replace('"other"', '"OTHER"'))
    assert list(read_summary(path, TARGET, must_exist=True).choices) == ["OTHER"]
    for note in cache.folder().iterdir():
        note.write_bytes(note.read_bytes().replace(b"OTHER", b"wrong"))
    assert list(read_summary(path, TARGET, must_exist=True).choices) == ["OTHER"]


def test_a_cache_hit_repeats_each_warning_about_records(path):
    key = records.kernel_key(tw.tasks(MODEL, target="haswell", threads=1)[0]._workload.kernel)
    path.write_text(path.read_text() + line("choice", key, [["t0", "split", "t0_i1", -1]]) + '{"version":1,"ki')
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            tw.compile(MODEL, target="haswell", threads=1, records=path)
        for warning, words in zip(caught, ["line 404", "illegal", "match none"], strict=True):
            assert words in str(warning.message)
