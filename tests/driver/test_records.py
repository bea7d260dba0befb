"""The records file: its format, the ways that it gets resaved and damaged, and how a compile applies it."""

import codecs
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from paths import TESTS
from reference import parse

import tilewright as tw
from tilewright.driver.records import Records, kernel_key
from tilewright.runtime.targets import parse_target

SAMPLE = TESTS / "samples" / "records-v1.jsonl"
TEXT = "(float[24,40] a, float[40,48] b) => (float[24,48] y) { y = MatMul(a, b) }"
HASWELL = parse_target("haswell", 1)
STEPS = (("t0", "split", "t0_i1", 8), ("t0", "reorder", "t0_r0", "t0_i1i"), ("t0", "vectorize", "t0_i1i"))


def key():
    return kernel_key(tw.tasks(parse(TEXT), threads=1)[0]._workload.kernel)


def test_the_frozen_sample_of_version_1_reads_whole_and_applies():
    records = Records(SAMPLE, HASWELL)
    assert [(r.kind, r.seconds, r.error) for r in records.all] == [
        ("trial", 1e-06, None),
        ("trial", None, "running failed: it took over 5 s"),
        ("choice", None, None),
    ]
    assert records.all[0].knobs == {"t0.tile": (4, 24)}
    model = tw.compile(parse(TEXT), target="haswell", threads=1, records=SAMPLE)
    assert model.tuned == (1, 1)
    assert "t0.split(t0_i1, 8)" in model.source("schedule")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(":1,", ":1.0,").replace(",8]", ",8.0]").encode(),
        lambda text: text.rstrip().encode("utf-8-sig") * 2,
    ],
    ids=["BOM", "CRLF", "blank lines", "no last line end", "UTF-16", "points", "concatenated"],
)
def test_a_resaved_file_reads_the_same(tmp_path, resave):
    (path := tmp_path / "records.jsonl").write_bytes(resave(SAMPLE.read_text()))
    with warnings.catch_warnings(action="error"):
        records = Records(path, HASWELL)
    assert records.all[:3] == Records(SAMPLE, HASWELL).all
    assert records.choices() == {key(): STEPS}


def test_a_torn_line_is_skipped_and_the_next_record_survives_it(tmp_path):
    (path := tmp_path / "records.jsonl").write_text(SAMPLE.read_text() + '{"version":1,"kind":"tri')
    with pytest.warns(UserWarning, match="line 4"):
        Records(path, HASWELL).add("choice", key(), None)
    with pytest.warns(UserWarning, match="line 4"):
        assert Records(path, HASWELL).choices() == {key(): None}


def test_two_writers_lose_nothing(tmp_path):
    def write(name):
        records = Records(tmp_path / "records.jsonl", HASWELL)
        for n in range(200):
            records.add("trial", f"{name}{n}", STEPS * 50, seconds=1.0, baseline=1.0)

    Records(tmp_path / "records.jsonl", HASWELL).add("choice", "first", None)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    assert len({record.kernel for record in Records(tmp_path / "records.jsonl", HASWELL).all}) == 401


def test_an_unconfirmed_trial_counts_only_when_repeated_and_clearly_ahead(tmp_path):
    records = Records(tmp_path / "records.jsonl", HASWELL)
    for kernel, times in {"lucky": [0.5], "close": [0.99, 0.98], "clear": [0.8, 0.85]}.items():
        for seconds in times:
            records.add("trial", kernel, STEPS, seconds=seconds, baseline=1.0)
    assert records.choices() == {"lucky": None, "close": None, "clear": STEPS}


def test_records_apply_to_another_model_with_the_same_kernel_and_pass_the_cache(tmp_path):
    other = parse(
        "(float[24,40] p, float[40,48] q) => (float[24,48] z, float[24,40] n) { z = MatMul(p, q) n = Neg(p) }"
    )
    assert tw.compile(other, threads=1).tuned == (0, 2)
    Records(None, parse_target("cpu", 1)).add("choice", key(), STEPS)
    a, b = np.ones((24, 40), np.float32), np.ones((40, 48), np.float32)
    for _ in range(2):
        model = tw.compile(other, threads=1)
        assert model.tuned == (1, 2)
        assert (model(a, b)[0] == 40).all()


def test_records_that_match_nothing_say_what_they_were_measured_for():
    with pytest.warns(UserWarning, match="match none.*haswell on 1 threads"):
        tw.compile(parse(TEXT), target="haswell", threads=2, records=SAMPLE)


@pytest.mark.parametrize(
    "steps", [[["t0", "__init__"]], [["t0", "split", "t0_i1", -1]], [["t0", "vectorize", "t0_i0"]]]
)
def test_an_illegal_schedule_is_skipped(tmp_path, steps):
    Records(path := tmp_path / "records.jsonl", parse_target("cpu", 1)).add("choice", key(), steps)
    with pytest.warns(UserWarning) as caught:
        model = tw.compile(parse(TEXT), threads=1, records=path)
    assert "illegal" in str(caught[0].message)
    assert (model(np.ones((24, 40), np.float32), np.ones((40, 48), np.float32)) == 40).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), ("name,age\n", "not a file of"), (json.dumps({"version": 2}), "version 2")],
)
def test_a_wrong_file_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "wrong").write_text(content)
    with pytest.raises(tw.InputError, match=f"{message}"):
        tw.compile(parse(TEXT), records=tmp_path / "wrong")
