import os
import signal
import subprocess
import sys

import pytest

from tilewright import __version__
from tilewright.api.cli.main import SourceStage
from tilewright.driver.build import STAGES

PROGRAM = [sys.executable, "-m", "tilewright"]
MODEL = "(float[n] x) => (float[n] y) { y = Mul(x, x) }"


def test_help_loads_none_of_the_extras():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], "--help"], capture_output=True, text=True
    )
    assert "bench" in result.stdout
    assert not {"xgboost", "onnxruntime", "openvino", "huggingface_hub"} & set(result.stderr.split())


def test_version(cli):
    assert cli("--version").out == f"tilewright {__version__}\n"


def test_show_offers_every_stage():
    assert tuple(SourceStage) == STAGES


@pytest.mark.parametrize(("target", "instruction"), [("haswell", "vmulps"), ("neoverse-n1", "fmul")])
def test_show_compiles_for_any_target(cli, save_model, target, instruction):
    save_model(MODEL)
    assert instruction in cli("show", "m.onnx", "--stage", "asm", "--target", target, "--shape", "x=64").out


def test_a_closed_pipe_ends_quietly(save_model, tmp_path):
    save_model(MODEL)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        result = subprocess.run([*PROGRAM, "show", tmp_path / "m.onnx"], stdout=closed, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"")


def test_ctrl_c_ends_quietly(save_model, tmp_path):
    save_model(MODEL)
    os.mkfifo(feed := tmp_path / "feed")
    with (
        subprocess.Popen(
            [*PROGRAM, "run", tmp_path / "m.onnx", "--input", feed],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
        ) as process,
        feed.open("wb"),  # returns once the command is reading
    ):
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1].strip(), process.returncode) == (b"", 130)


def test_show_prints_what_one_pass_gives(cli, save_model):
    save_model("(float[4,9] x) => (float[4,9] y) { e = Neg(x)  y = Relu(e) }")
    assert cli("show", "m.onnx", "--after", "import_model").out.count("compute(") == 2
    assert cli("show", "m.onnx", "--after", "group_kernels").out.count("kernel(") == 1
    loops = cli("show", "m.onnx", "--after", "unroll").out
    assert loops.startswith("# after unroll, in kernel0") and "for lane in vector" in loops


def test_show_times_every_pass(cli, save_model):
    save_model(MODEL)
    runs = dict(line.split()[:2] for line in cli("show", "m.onnx", "--times").out.splitlines())
    assert {"inline": "2", "schedule": "1", "specialize": "1", "object_to_load": "2"}.items() <= runs.items()
