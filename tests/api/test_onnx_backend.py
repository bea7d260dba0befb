import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest

import tilewright as tw
from tilewright import onnx_backend

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    g (float[2] a, float[2] b) => (float[2] sum, float[2] gap) { sum = Add(a, b) gap = Sub(a, b) }""")
A, B = np.float32([5, 7]), np.float32([1, 2])


def test_onnxs_runner_passes_its_cases():
    names = ["add_bcast", "gemm_all_attributes", "if", "sequence_insert_at_back", "string_concat", "top_k"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.BackendTest(onnx_backend, __name__).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestSuite(cases(f"test_{name}_cpu") for name in names).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (len(names), [], [], [])


def test_inputs_and_outputs_go_by_position_or_name():
    prepared = onnx_backend.prepare(MODEL, threads=1)
    assert prepared.run([A, B])["gap"].tolist() == [4, 5]
    assert prepared.run({"b": A, "a": B})[1].tolist() == [-4, -5]
    with pytest.raises(tw.InputError, match="3 are given"):
        prepared.run([A, B, B])


def test_one_node_runs_at_the_opset_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x])[0], 0.5)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x], opset_version=11)[0], 0.25)


def test_another_device_is_refused():
    assert not onnx_backend.supports_device("CUDA:0")
    with pytest.raises(tw.ResourceError, match="CUDA"):
        onnx_backend.prepare(MODEL, "CUDA")
