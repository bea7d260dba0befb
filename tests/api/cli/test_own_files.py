"""No command overwrites a file that it reads, and none is silent about records that it cannot use."""

import json
import os
from pathlib import Path

import pytest

SCALE = "(float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("run m.onnx --input x.json --output w.npz", "w.npz"),
        ("compile m.onnx -o w.twm", "w.twm"),
        ("bench m.onnx --report w.html", "w.html"),
        ("tune m.onnx --records r.jsonl --report w.html", "w.html"),
        ("tune m.onnx --records w.jsonl", "w.jsonl"),
    ],
)
def test_external_data_is_never_overwritten(cli, save_model, words, name, link):
    save_model(SCALE, save_as_external_data=True, size_threshold=0, location="w.bin" if link else name)
    if link:
        link("w.bin", name)
    Path("x.json").write_text("[1, 1]")
    before = Path(name).read_bytes()
    result = cli(*words.split())
    assert result.status == 1 and "would overwrite" in result.err
    assert Path(name).read_bytes() == before


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("words", ["compile m.onnx -o m.twm", "export m.onnx -o out"])
def test_shipping_warns_of_records_that_match_nothing(cli, save_model, words):
    save_model(SCALE)
    record = {"version": 1, "kind": "choice", "kernel": "0", "target": "other", "threads": 7, "steps": None}
    Path("r.jsonl").write_text(json.dumps(record))
    for _ in range(2):
        result = cli(*words.split(), "--records", "r.jsonl")
        assert result.status == 0 and result.err.count("match none") == 1
        assert "other on 7 threads" in result.err
