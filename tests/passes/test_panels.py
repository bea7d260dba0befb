"""Weights in panels: four-bit ones, tables that a product and a lookup share, and floats that fit in bfloat16."""

import ml_dtypes
import numpy as np
import pytest
from microsoft_checks import floats, node_model
from onnx import numpy_helper
from reference import Interpreted, parse

import tilewright as tw
from tilewright.api.model import prepare
from tilewright.ir.interpret import Interpreter

COLUMNS, DEPTH = 83, 256  # so that the last panel is short


def with_weights(text, **arrays):
    model = parse(text, 21)
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def weight_bytes(model):
    return model._variants.usual.executable.weights.size


def four_bit_node(block=32, has_zero_points=False, dtype=np.float32, **attributes):
    """Returns a model with dynamic rows, and its weights as float64."""
    rng, blocks = np.random.default_rng(block), DEPTH // block
    codes = rng.integers(0, 16, (COLUMNS, blocks, block), np.uint8)
    zeros = rng.integers(0, 16, (COLUMNS, blocks), np.uint8) if has_zero_points else np.uint8([[8]])
    scales = floats(COLUMNS, blocks).astype(dtype)
    packed_zeros = zeros[:, ::2] | zeros[:, 1::2] << 4 if has_zero_points else None
    inputs = [np.zeros((1, 1, DEPTH), dtype), codes[..., ::2] | codes[..., 1::2] << 4, scales.ravel(), packed_zeros]
    model, _ = node_model("MatMulNBits", inputs, K=DEPTH, N=COLUMNS, bits=4, block_size=block, **attributes)
    weights = (codes - zeros[..., None].astype(np.float64)) * scales[..., None]
    return model, weights.reshape(COLUMNS, DEPTH).T


def rounded_by_blocks(x):
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    scales = np.maximum(abs(blocks).max(axis=-1, keepdims=True), 1e-30) / 127
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def assert_near(got, wanted, share):
    assert got.shape == wanted.shape and abs(got - wanted).max() <= share * abs(wanted).max()


DYNAMIC = {"x0": ("b", "n", DEPTH)}


@pytest.mark.parametrize(
    ("block", "has_zero_points", "dtype"), [(16, True, np.float32), (32, False, np.float16), (128, False, np.float32)]
)
def test_four_bit_weights_are_unpacked_exactly(block, has_zero_points, dtype):
    source, weights = four_bit_node(block, has_zero_points, dtype)
    model = tw.compile(source, DYNAMIC)
    assert weight_bytes(model) < weights.size and "prefetch(" in model.source("loops")
    for x in (floats(1, 1, DEPTH).astype(dtype), floats(2, 13, DEPTH).astype(dtype)):
        assert_near(model(x), x @ weights, 1e-6 if dtype is np.float32 else 1e-3)


@pytest.mark.parametrize(("block", "has_zero_points"), [(32, False), (64, True)])
def test_data_is_rounded_by_blocks_where_the_file_allows_it(block, has_zero_points):
    source, weights = four_bit_node(block, has_zero_points, accuracy_level=4)
    model = tw.compile(source, DYNAMIC, debug=has_zero_points)
    if "dot(" not in model.source("graph"):
        pytest.skip("this processor has no instruction for a dot product of bytes")
    extreme = np.sign(weights.T[None, :3]).astype(np.float32)  # whose sums are the largest that 16 bits must hold
    for x in (floats(1, 1, DEPTH), floats(3, 7, DEPTH) * 1e20, extreme, np.ones((1, 2, DEPTH), np.float32)):
        assert_near(model(x), rounded_by_blocks(x) @ weights, 1e-3)
        assert_near(model(x), x @ weights, 2e-2)
    x = np.zeros((1, 3, DEPTH), np.float32)
    x[0, 1, 5], x[0, 2, 200] = np.nan, np.inf
    (y,) = model(x)
    assert not y[0].any() and np.isnan(y[1]).all() and not np.isfinite(y[2]).any()


@pytest.mark.parametrize("target", ["haswell", "cascadelake", "neoverse-n1"])
def test_each_dot_instruction_gets_its_operands_the_right_way_round(target):
    source, weights = four_bit_node(accuracy_level=4)
    compiler, request = prepare(source, {"x0": (1, 3, DEPTH)}, target, 1, None, False)
    build, x = compiler.build(request), floats(1, 3, DEPTH)
    assert {"haswell": "vpmaddubsw", "cascadelake": "vpdpbusd", "neoverse-n1": "sdot"}[target] in build.text("asm")
    assert_near(Interpreter().run(build.graph, [x])[0], rounded_by_blocks(x) @ weights, 1e-3)


def test_signed_codes_from_dequantize_linear_stay_packed():
    codes = np.random.default_rng(0).integers(-8, 8, (DEPTH, 96)).astype(ml_dtypes.int4)
    text = (
        f"(float[n,{DEPTH}] x) => (float[] y) {{ w = DequantizeLinear<axis=0, block_size=64>(q, s)  y = MatMul(x, w) }}"
    )
    source, x = with_weights(text, q=codes, s=floats(4, 96)), floats(5, DEPTH)
    model = tw.compile(source)
    assert weight_bytes(model) < 0.7 * codes.size
    assert_near(model(x), Interpreted(source).run({"x": x})[0], 1e-6)


def tied_four_bits():
    text = """(int64[n] ids) => (float[] e, float[] y) <int64[2] rows = {128, 32}> { table = Reshape(w, rows)
        e = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(table, ids, s)
        y = com.microsoft.MatMulNBits<K=64, N=128, bits=4, block_size=32>(e, w, s) }"""
    return with_weights(text, w=np.random.default_rng(0).integers(0, 256, (128, 2, 16), np.uint8), s=floats(128, 2))


def assert_tied_table_works(source, target, most_bytes=None):
    model, feeds = tw.compile(source, target=target), {"ids": np.int64([3, 127, -1, 0, 64])}
    for got, wanted in zip(model.run(feeds), Interpreted(source).run(feeds), strict=True):
        assert_near(got, wanted, 2e-6)
    assert most_bytes is None or weight_bytes(model) < most_bytes


def test_a_tied_table_of_four_bits_is_stored_once():
    assert_tied_table_works(tied_four_bits(), "cpu", most_bytes=128 * 64 * 0.7)


def test_a_gpu_looks_up_packed_rows(target):
    assert_tied_table_works(tied_four_bits(), target)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_tied_table_of_floats_is_stored_once(is_transposed):
    table = floats(515, 128)
    rows, columns = ("t", "w") if is_transposed else ("w", "t")
    nodes = f"t = Transpose(w)  e = Gather({rows}, ids)  y = MatMul(e, {columns})"
    stored = table.T.copy() if is_transposed else table
    source = with_weights(f"(int64[n] ids) => (float[] e, float[] y) {{ {nodes} }}", w=stored)
    assert_tied_table_works(source, "cpu", most_bytes=1.1 * table.nbytes)
    with pytest.raises(tw.InputError, match="out of range"):
        tw.compile(source)(np.int64([515]))


def test_floats_are_narrowed_only_if_that_loses_nothing():
    exact, x = floats(256, 256).astype(ml_dtypes.bfloat16).astype(np.float32), np.eye(256, dtype=np.float32)
    almost = exact.copy()
    almost[200, 7] = np.nextafter(almost[200, 7], np.float32(9))
    for weights, share in ((exact, 0.5), (almost, 1)):
        model = tw.compile(with_weights("(float[n,256] x) => (float[] y) { y = MatMul(x, w) }", w=weights))
        np.testing.assert_array_equal(model(x), weights)
        assert share <= weight_bytes(model) / weights.nbytes < 1.1 * share


def test_precision_int4_rounds_products_and_tables_once():
    table, ids = floats(2048, 512), np.int64([3, 2047])
    text = "(int64[n] ids) => (float[] e, float[] y) { e = Gather(w, ids)  t = Transpose(w)  y = MatMul(e, t) }"
    model = tw.compile(with_weights(text, w=table), precision="int4")
    assert weight_bytes(model) < 0.15 * table.nbytes
    rows, _ = model(ids)
    # Scaling each block by its largest weight alone would leave an error of 0.086.
    assert 0.05 < np.linalg.norm(rows - table[ids]) / np.linalg.norm(table[ids]) < 0.085
    accuracy = model.accuracy({"ids": ids})
    assert 0.05 < accuracy.outputs["y"] < 0.2 and [layer.operator for layer in accuracy.layers] == ["MatMul"]


def test_precision_int4_keeps_zeros_and_leaves_what_it_cannot_round():
    sparse, infinite, x = floats(64, 64), floats(64, 64), np.eye(64, dtype=np.float32)
    sparse[:32], infinite[3, 3] = 0, np.inf
    text = "(float[64,64] x) => (float[] y, float[] z) { y = MatMul(x, a)  z = MatMul(x, b) }"
    y, z = tw.compile(with_weights(text, a=sparse, b=infinite), precision="int4")(x)
    assert not y[:32].any() and abs(y - sparse).max() < 0.5
    np.testing.assert_array_equal(z[:, :3], infinite[:, :3])
