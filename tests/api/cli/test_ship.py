import json
from pathlib import Path

import numpy as np
import pytest

from tilewright.runtime import saved

NEGATE = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"


def test_a_saved_model_is_run_and_timed(cli, save_model):
    save_model(NEGATE)
    assert (
        cli("compile", "m.onnx", "-o", "m.twm", "--target", "generic", "--target", "cpu", "--threads", "1").status == 0
    )
    assert len(saved.read(Path("m.twm"), mapped=False)) == 2
    Path("m.onnx").unlink()
    Path("x.json").write_text("[[1, 2, 3]]")
    assert cli("run", "m.twm", "--input", "x.json", "--output", "y.npz").status == 0
    assert np.load("y.npz")["y"].tolist() == [[-1, -2, -3]]
    assert json.loads(cli("bench", "m.twm", "--json").out)["threads"] == 1


def test_export_writes_a_folder_for_the_shapes_given(cli, save_model):
    save_model(NEGATE)
    assert cli("export", "m.onnx", "-o", "out/c", "--name", "negate", "--shape", "x=7,3").status == 0
    assert '"x", float32 [7, 3]' in Path("out/c/include/negate.h").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compile m.onnx -o m.onnx", "would overwrite"),
        ("compile m.onnx -o n.bin", ".twm"),
        ("compile m.onnx -o n.twm --target cpu --target pentium9", "pentium9"),
        ("export m.onnx -o out --name my-model", "C identifier"),
        ("export m.onnx -o m.onnx", "cannot export to m.onnx"),
        ("run m.twm --shape x=1,3", "compiled already"),
        ("bench m.twm --against onnxruntime", "no other engine can run m.twm"),
        ("show m.twm", "saved model"),
        ("export m.twm -o out", "saved model"),
    ],
)
def test_a_mistake_is_named(cli, save_model, words, message):
    save_model(NEGATE)
    cli("compile", "m.onnx", "-o", "m.twm")
    result = cli(*words.split())
    assert result.status == 1 and message in result.err
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "m.twm"]
