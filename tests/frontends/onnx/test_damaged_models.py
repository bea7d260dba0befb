"""A short run of the reader's fuzzer, and small files that ask for vast amounts of work or memory."""

import itertools

import numpy as np
import onnx
import pytest
from reference import parse

import tilewright as tw

pytest.importorskip("resource")
pytest.importorskip("onnxruntime")

import fuzz_reader

pytestmark = pytest.mark.long

VAST = 1 << 33


def test_damaged_files_work_or_are_refused():
    trials = fuzz_reader.trials(itertools.islice(fuzz_reader.mutants(0, fuzz_reader.graphs(30)), 120))
    assert [(mutant.name, found) for mutant, found in trials if found] == []


def test_an_operators_body_may_refuse_its_attributes():
    if not onnx.defs.has("Pack"):
        pytest.skip("this version of onnx has no Pack")
    text = "(uint8[8] x) => (uint8[] y) { y = Pack<bits=4, output_type=33>(x) }"
    with pytest.raises(tw.ModelError, match="Pack node 'y'"):
        tw.compile(parse(text, onnx.defs.onnx_opset_version()))


def vast_sparse_tensor():
    model = parse("() => (float[] y) { y = ReduceMax(w) }")
    values, at = onnx.numpy_helper.from_array(np.float32([1]), "w"), onnx.numpy_helper.from_array(np.int64([5]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, at, [VAST]))
    return model


def doubling(count):
    nodes = " ".join(f"x{n + 1} = Concat<axis=0>(x{n}, x{n})" for n in range(count))
    return parse(f"() => (float[] x{count}) <float[3] x0 = {{1, 2, 3}}> {{ {nodes} }}")


def chain(count):
    return " ".join(f"x{n + 1} = Neg(x{n})" for n in range(count))


def ranged(count, nodes):
    return parse(
        f"""(float[4] x) => (float[] y) <int64 zero = {{0}}, int64 one = {{1}}, int64 n = {{{count}}},
        int64[1] k = {{1}}> {{ r = Range(zero, n, one) {nodes} }}"""
    )


COSTLY = {
    "sparse": vast_sparse_tensor,
    "doubling": lambda: doubling(30),
    "long chain": lambda: ranged(1 << 18, "x0 = Neg(r) " + chain(2000) + " y = Neg(x2000)"),
    "longest list": lambda: ranged(1 << 16, "y = Unsqueeze(x, r)"),
    "fed shape": lambda: parse(f"(float[4] x, int64[{VAST}] s) => (float[] y) {{ y = Reshape(x, s) }}"),
    "computed shape": lambda: ranged(1 << 27, "y = Reshape(x, r)"),
    "computed axes": lambda: ranged(1 << 27, "y = Unsqueeze(x, r)"),
    "mask": lambda: ranged(1 << 28, "y = NonZero(r)"),
    "sorted size": lambda: ranged(1 << 22, "s, at = TopK(r, k) y = ConstantOfShape(s)"),
    "summed size": lambda: ranged(1 << 24, "c = CumSum(r, zero) s = ReduceMin(c) y = ConstantOfShape(s)"),
    "scattered size": lambda: ranged(1 << 24, "c = ScatterElements(r, r, r) s = ReduceMin(c) y = ConstantOfShape(s)"),
    "parts": lambda: parse(f"(float[4] x) => (float[] y) {{ y, z = Split<num_outputs={VAST}>(x) }}"),
    "items": lambda: parse(f"(float[{VAST}] x) => (int64[] y) {{ s = SplitToSequence(x) y = SequenceLength(s) }}"),
}


def test_compiling_a_small_file_takes_little_time_and_memory():
    trials = fuzz_reader.trials(
        fuzz_reader.Mutant(name, make().SerializeToString(), None) for name, make in COSTLY.items()
    )
    assert [(mutant.name, found) for mutant, found in trials if found] == []
