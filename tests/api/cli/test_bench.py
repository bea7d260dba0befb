import importlib.util
import json
import multiprocessing
import sys

import pytest

from tilewright.api.cli import bench, race
from tilewright.api.cli.ceilings import Ceilings

pytestmark = pytest.mark.long

MODEL = "(float[batch, width] x) => (float[batch, width] y) { [squash] y = Tanh(x) }"


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(bench, "ROUNDS", 1)
    monkeypatch.setattr(race, "TURN_SECONDS", 0.01)


def test_alone_it_names_the_sizes_that_it_chose_and_each_kernels_nodes(cli, save_model):
    save_model(MODEL)
    result = cli("bench", "m.onnx", "--profile", "--threads", "1")
    assert "'batch' as 1, 'width' as 128" in result.err
    assert result.out.startswith("m.onnx, 1 thread\nengine ")
    assert "Tanh: 'squash'" in result.out


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["onnxruntime", "openvino"])), reason="needs the extra peers")
def test_the_peers_get_the_same_feeds(cli, save_model):
    save_model(MODEL)
    result = cli("bench", "m.onnx", "--against", "onnxruntime,openvino", "--json", "--shape", "x=batch,7")
    report = json.loads(result.out)
    assert report["shapes"] == {"x": [1, 7]}
    assert list(report["engines"]) == ["tilewright", "onnxruntime", "openvino"]
    for figures in report["engines"].values():
        assert set(figures) == {"median", "p10", "p90", "delta", "ready", "difference"}
        assert figures["difference"] < 1e-5


def test_an_engines_error_is_passed_on_and_its_process_ends(cli, save_model):
    save_model("(float[1] x) => (float[1] y) { y = Mystery(x) }")
    result = cli("bench", "m.onnx")
    assert result.status == 1
    assert "not supported: Mystery" in result.err
    assert not multiprocessing.active_children()


def test_an_unknown_or_absent_peer_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "no engine 'tvm'" in cli("bench", "m.onnx", "--against", "tvm").err
    assert "pip install openvino" in cli("bench", "m.onnx", "--against", "openvino").err


def test_a_report_leaves_the_output_as_it_was(cli, save_model, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "measure_ceilings", lambda *_: Ceilings(100, 10))
    save_model(MODEL)
    assert "profile" not in json.loads(cli("bench", "m.onnx", "--json", "--report", "r.html").out)
    assert "<small>squash</small>" in (tmp_path / "r.html").read_text("utf-8")
