"""Operators and forms of them that ONNX does not specify, and ONNX Runtime runs."""

import numpy as np
import pytest
from onnx_cases import assert_same
from operator_checks import check_refused, onnxruntime_answer
from reference import Interpreted, parse

import tilewright as tw

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def agrees(model, feeds, engine=Interpreted):
    model.opset_import.add(domain="com.microsoft", version=1)
    assert_same(engine(model).run(feeds), onnxruntime_answer(model, feeds), 1e-4, 1e-5)


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha = 2.0, beta = 0.5>(x)",
        "Scale<scale = 3.0>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
        "ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)",
        "Crop<border = [1, 2, 0, 1]>(x)",
        "Crop<border = [1, 2, 0, 1], scale = [2, 3]>(x)",
        "DynamicSlice(x, starts, ends, axes)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<normalize_variance = 0>(x)",
        "MeanVarianceNormalization<across_channels = 1>(x)",
    ],
)
def test_experimental_operators(node):
    stored = "<int64[1] starts = {1}, int64[1] ends = {-1}, int64[1] axes = {3}>"
    model = parse(f"(float[2,3,h,5] x) => (float[?,?,?,?] y) {stored} {{ y = {node} }}", 8)
    agrees(model, {"x": 3 * normal(2, 3, 4, 5) + 1})


def test_a_crop_must_lie_in_the_image():
    text = "(float[1,1,h,5] x) => (float[?,?,?,?] y) { y = Crop<border = [0, 2, 0, 0], scale = [3, 3]>(x) }"
    check_refused(text, {"x": normal(1, 1, 4, 5)}, tw.InputError, "ends at 5, on an axis of 4", opset=8)


@pytest.mark.parametrize("steps", [1, 3, 6])
@pytest.mark.parametrize("options", ["", ", do_rotary = 1", ", local_window_size = 2"])
def test_grouped_attention_over_the_cache_of_another_layer(steps, options):
    tables = ", cos, sin" if "rotary" in options else ""
    model = parse(f"""(float[1,s,32] q, float[1,new,16] k, float[1,new,16] v, float[1,1,p,16] pk, float[1,1,p,16] pv,
        int32[1] last, int32 total, float[8,8] cos, float[8,8] sin)
        => (float[1,s,32] y, float[1,1,?,16] nk, float[1,1,?,16] nv)
        {{ y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1{options}>
            (q, k, v, pk, pv, last, total{tables}) }}""")
    feeds = {"q": normal(1, steps, 32), "k": normal(1, 0, 16), "v": normal(1, 0, 16)}
    feeds |= {"pk": normal(1, 1, 6, 16), "pv": normal(1, 1, 6, 16), "cos": normal(8, 8), "sin": normal(8, 8)}
    feeds |= {"last": np.int32([5]), "total": np.array(6, np.int32)}
    agrees(model, feeds, tw.compile if steps == 3 and not options else Interpreted)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_partial_rotation_with_a_table_for_the_whole_head(interleaved):
    attributes = f"num_heads = 2, rotary_embedding_dim = 8, interleaved = {interleaved}"
    model = parse(f"""(float[1,3,32] x, int64[1,3] p, float[9,8] c, float[9,8] s) => (float[1,3,32] y)
        {{ y = com.microsoft.RotaryEmbedding<{attributes}>(x, p, c, s) }}""")
    agrees(model, {"x": normal(1, 3, 32), "p": np.int64([[8, 0, 3]]), "c": normal(9, 8), "s": normal(9, 8)})
