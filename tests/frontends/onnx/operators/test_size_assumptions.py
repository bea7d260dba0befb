"""Dynamic sizes that are nearly always alike or nonzero: the usual feeds keep simple code, and the others are right."""

import numpy as np
import pytest
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer
from reference import parse

import tilewright as tw


def arrays(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def agrees(compiled, model, feeds):
    assert_same(compiled.run(feeds), onnxruntime_answer(model, feeds), 1e-4, 1e-5)


def reloaded(model, folder):
    tw.compile(model).save(folder / "model.twm")
    return tw.load(folder / "model.twm")


def test_a_name_on_unrelated_axes_is_several_sizes(tmp_path):
    model = parse("""(float[n,3] x, float[3,2] w, float[n] other) => (float[?,2] y, float[?] z)
        { y = MatMul(x, w)  z = Neg(other) }""")
    agrees(reloaded(model, tmp_path), model, arrays(x=(4, 3), w=(3, 2), other=7))


def test_a_state_of_half_the_height_may_share_its_name(tmp_path):
    model = parse("""(float[1,2,height] x, float[2,2,2] w, float[1,2,height] state) => (float[1,2,?] y)
        { half = Conv<strides = [2]>(x, w)  s = Shape(half)  old = Expand(state, s)  y = Add(half, old) }""")
    loaded = reloaded(model, tmp_path)
    for height in (1, 4):
        agrees(loaded, model, arrays(x=(1, 2, 8), w=(2, 2, 2), state=(1, 2, height)))
    agrees(tw.compile(model, {"x": (1, 2, 8)}), model, arrays(x=(1, 2, 8), w=(2, 2, 2), state=(1, 2, 4)))


def test_axes_of_one_name_may_broadcast(tmp_path):
    model = parse("(float[h,w] a, float[h,w] b) => (float[?,?] y) { y = Add(a, b) }")
    loaded = reloaded(model, tmp_path)
    for shape in [(3, 4), (1, 1)]:
        agrees(loaded, model, arrays(a=(3, 4), b=shape))
    with pytest.raises(tw.InputError, match="3 and 2"):
        loaded.run(arrays(a=(3, 4), b=(2, 4)))


def test_axes_that_meet_in_a_model_with_products_share_a_symbol():
    graph = tw.from_onnx(
        parse("""(float[n,3] x, float[3,2] w, float[n,2] mask) => (float[?,2] y)
        { t = MatMul(x, w)  y = Add(t, mask) }""")
    )
    assert [value.shape for value in (*graph.inputs, *graph.outputs)] == [("n", 3), (3, 2), ("n", 2), ("n", 2)]


def test_feeds_that_differ_on_a_shared_symbol_get_code_of_their_own():
    model = parse("""(float[n,3] x, float[3,2] w, float[n,2] mask) => (float[?,2] y)
        { t = MatMul(x, w)  y = Add(t, mask) }""")
    compiled = tw.compile(model)
    for rows, mask_rows in [(4, 1), (1, 5), (4, 4)]:
        agrees(compiled, model, arrays(x=(rows, 3), w=(3, 2), mask=(mask_rows, 2)))
    with pytest.raises(tw.InputError, match="'mask' has a size of 2 on axis 0, where 4 is expected"):
        compiled.run(arrays(x=(4, 3), w=(3, 2), mask=(2, 2)))


SQUARE = "p = Shape<end = 1>(x)  q = Shape<start = 2>(x)  s = Concat<axis = 0>(p, p, q)  r = Reshape(x, s)"


def test_a_computed_zero_copies_the_axis(tmp_path):
    model = parse(f"(float[a,b,c] x) => (float[?,?,?] r) {{ {SQUARE} }}")
    loaded = reloaded(model, tmp_path)
    for shape in [(0, 5, 3), (2, 2, 3)]:
        agrees(loaded, model, arrays(x=shape))


def test_a_computed_zero_leaves_the_sizes_of_a_product_simple():
    model = parse(f"(float[a,b,3] x, float[3,2] w) => (float[?,?,?] y) {{ {SQUARE}  y = MatMul(r, w) }}")
    compiled = tw.compile(model)
    assert compiled.outputs[0].shape == ("a", "a", 2)
    for shape in [(0, 5, 3), (2, 2, 3)]:
        agrees(compiled, model, arrays(x=shape, w=(3, 2)))


def test_a_zero_that_depends_on_data_copies_the_axis():
    model = parse("""(float[2,3] x, float[3,2] w, float[4] flags) => (float[?,?] y) <int64[1] rest = {-1}>
        { t = MatMul(x, w)  found = NonZero(flags)  count = Shape<start = 1>(found)
          s = Concat<axis = 0>(count, rest)  y = Reshape(t, s) }""")
    compiled = tw.compile(model)
    for flags in ([0, 0, 0, 0], [1, 1, 1, 1]):
        agrees(compiled, model, arrays(x=(2, 3), w=(3, 2)) | {"flags": np.float32(flags)})


@pytest.mark.parametrize(
    ("pool", "opset"),
    [
        ("MaxPool<", 12),
        ("LpPool<", 18),
        ("AveragePool<count_include_pad = 1, ", 11),
        ("AveragePool<count_include_pad = 1, ", 19),
    ],
)
def test_a_pool_may_overhang_its_data_by_less_than_a_stride(pool, opset):
    model = parse(f"(float[1,2,n] x) => (float[1,2,?] y) {{ y = {pool}kernel_shape = [7], strides = [3]>(x) }}", opset)
    compiled = tw.compile(model)
    for length in (4, 5, 6, 7, 11):
        agrees(compiled, model, arrays(x=(1, 2, length)))


def test_a_pool_after_a_convolution_keeps_simple_sizes():
    model = parse("""(float[1,2,n] x, float[2,2,1] w) => (float[1,2,?] y)
        { t = Conv(x, w)  y = MaxPool<kernel_shape = [2], strides = [2]>(t) }""")
    compiled = tw.compile(model)
    assert compiled.outputs[0].shape == (1, 2, "n // 2")
    for length in (1, 5):
        agrees(compiled, model, arrays(x=(1, 2, length), w=(2, 2, 1)))
