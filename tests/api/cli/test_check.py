import importlib.util

import numpy as np
import onnx
import pytest
from small_network import IMAGE, convolution_and_attention

from tilewright.api.cli.comparison import difference
from tilewright.frontends.onnx.importer import HANDLERS

needs_onnxruntime = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the extra peers")
CHAIN = """(float[n, 2] x) => (float[n, 2] y, float[n, 2] z) <float[2] w = {1, 2}> {
    [first] a = Add(x, w) [second] b = Sin(a) [third] y = Exp(b) [aside] z = Abs(a) }"""


@needs_onnxruntime
def test_a_right_model_with_external_data_passes(cli, save_model, tmp_path, monkeypatch):
    save_model(CHAIN, save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path.parent)
    result = cli("check", str(tmp_path / "m.onnx"))
    assert (result.status, result.out.count("agrees with ONNX Runtime")) == (0, 2), result.err


@needs_onnxruntime
def test_the_first_wrong_node_is_named(cli, save_model, monkeypatch):
    save_model(CHAIN)
    monkeypatch.setitem(HANDLERS, "Sin", lambda call: call[0])
    result = cli("check", "m.onnx")
    assert result.status == 1
    assert "'y' differs" in result.out and "'z' agrees" in result.out
    assert "the first node that differs is Sin node 'second'" in result.out


@needs_onnxruntime
def test_a_model_that_onnxruntime_refuses_is_explained(cli, save_model):
    save_model("(float[2] x) => (int64[2] y) { y = Neg(x) }")
    result = cli("check", "m.onnx")
    assert result.status == 1
    assert "onnxruntime cannot run the model" in result.err


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        (np.float32([1.0001, np.nan, np.inf]), np.float32([1, np.nan, np.inf]), None),
        (np.float32([1, np.nan]), np.float32([1, 2]), "at [1] it is nan, not 2.0"),
        (np.float32([np.inf, 3]), np.float32([np.inf, 2]), "at [1] it is 3.0, not 2.0"),
        (np.float32([1e-9]), np.float32([0]), "at [0] it is 1e-09, not 0.0"),
        (np.array(2**62 + 1), np.array(2**62), f"at [] it is {2**62 + 1}, not {2**62}"),
        (np.float32([1]), np.float32([[1]]), "it is float32[1], not float32[1, 1]"),
        (np.array(["a"], object), np.array(["b"], object), "at [0] it is a, not b"),
        ([np.int8([1]), np.int8([2])], [np.int8([1]), np.int8([3])], "at [0] it is 2, not 3"),
        (None, [], "it is absent, not a sequence of 0"),
        (np.float32([]), np.float32([]), None),
    ],
)
def test_difference(got, want, expected):
    assert difference(got, want) == expected


def test_a_lower_precision_is_compared_with_float32(cli, tmp_path):
    onnx.save(convolution_and_attention(), tmp_path / "m.onnx")
    np.savez(tmp_path / "typical.npz", x=IMAGE)
    result = cli("check", "m.onnx", "--precision", "int8", "--calibration", "typical.npz")
    assert result.status == 0 and "in the output 'y'" in result.out and "100% from MatMul node" in result.out
    result = cli("run", "m.onnx", "--inputs", "typical.npz", "--precision", "int9")
    assert result.status == 1 and "one of f32, bf16, f16, int8" in result.err
