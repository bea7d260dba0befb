import json

import pytest

from tilewright.api.cli import ceilings, tune

pytestmark = pytest.mark.long

MODEL = "(float[n,48] a, float[48,64] b) => (float[n,64] y) { [product] y = MatMul(a, b) }"
COMMAND = ("tune", "m.onnx", "--records", "r.jsonl", "--shape", "a=24,48", "--threads", "1", "--report", "r.html")


def test_it_logs_progress_and_writes_records_and_a_report(cli, save_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "LOG_SECONDS", 0)
    monkeypatch.setattr(ceilings, "STREAM_SHAPE", (64, 64))
    save_model(MODEL)
    result = cli(*COMMAND, "--trials", "3")
    assert result.status == 0, result.err
    assert "3 trials; estimated latency" in result.err
    heads, figures = map(str.split, result.out.splitlines())
    assert (heads[-2:], figures[-2:]) == (["trials", "failed"], ["3", "0"])
    page = (tmp_path / "r.html").read_text("utf-8")
    assert all(part in page for part in ("<h2>Tuning", "<h2>Roofline", "<small>product"))


def test_ctrl_c_keeps_the_trials_and_their_curves(cli, save_model, tmp_path, monkeypatch):
    def interrupt(trial):
        raise KeyboardInterrupt

    monkeypatch.setattr(tune, "_status", lambda *_: interrupt)
    save_model(MODEL)
    result = cli(*COMMAND, "--seconds", "60")
    assert result.status == 130
    assert "interrupted after 1 trial" in result.err
    assert [json.loads(line) for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    assert "<h2>Tuning" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("command", ["run", "show"])
def test_other_commands_read_the_records(cli, save_model, command):
    save_model("() => (float[1] y) { y = Constant<value_floats=[1.0]>() }")
    result = cli(command, "m.onnx", "--records", "absent.jsonl")
    assert result.status == 1
    assert "absent.jsonl" in result.err


def test_records_that_match_nothing_get_a_plain_warning(cli, save_model, tmp_path):
    save_model(MODEL)
    (tmp_path / "r.jsonl").touch()
    (tmp_path / "x.json").write_text(json.dumps({"a": [[1] * 48], "b": [[1] * 64] * 48}))
    result = cli("run", "m.onnx", "--inputs", "x.json", "--records", "r.jsonl")
    assert (result.status, result.err) == (0, "warning: the records in r.jsonl match none of the model's kernels\n")
