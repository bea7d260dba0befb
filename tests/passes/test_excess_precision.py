"""ONNX nodes of 16-bit floats hand float32 to one another, unless the model casts."""

import ml_dtypes
import numpy as np
import pytest
from reference import parse

import tilewright as tw

X = np.float16([[300, -400, 1000.5], [0.1, 0.2, 2049]])


def run(nodes, output="float16", x=X, **options):
    return tw.compile(parse(f"({x.dtype}[n,3] x) => ({output}[] y) {{ {nodes} }}", 13), **options)(x)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_squares_pass_the_largest_float16_on_their_way_through_views_and_a_mean(target):
    nodes = "p = Mul(x, x)  t = Transpose(p)  c = Concat<axis=0>(t, t)  m = ReduceMean<axes=[0]>(c)  y = Sqrt(m)"
    want = np.sqrt(np.square(X.astype(np.float32)).mean(1))[None].astype(np.float16)
    np.testing.assert_array_equal(run(nodes, target=target), want)


def test_a_matrix_product_takes_and_gives_unrounded_values():
    nodes = "p = Mul(x, x)  t = Transpose(x)  m = MatMul(p, t)  a = Abs(m)  y = Log(a)"
    wide = X.astype(np.float32)
    np.testing.assert_allclose(run(nodes), np.log(abs(wide * wide @ wide.T)), rtol=1e-3)


def test_bfloat16_keeps_the_digits_that_a_difference_needs():
    x = np.array([[1, 2, 3]], ml_dtypes.bfloat16)
    nodes = "e = Exp(x)  s = Add(e, x)  y = Sub(s, e)"
    np.testing.assert_array_equal(run(nodes, "bfloat16", x), x)


def test_a_cast_in_the_model_still_rounds():
    nodes = "w = Cast<to=1>(x)  p = Mul(w, w)  h = Cast<to=10>(p)  s = Sqrt(h)  y = Cast<to=1>(s)"
    with np.errstate(over="ignore"):
        want = np.sqrt((X * X).astype(np.float32))
    np.testing.assert_array_equal(run(nodes, "float"), want)


def test_tensor_cores_still_get_16_bit_operands():
    model = parse("(float16[64,64] x) => (float16[] y) { a = Tanh(x)  m = MatMul(a, x)  y = Relu(m) }")
    assert ".dot(" in tw.compile(model, target="cuda:sm_90").source("schedule")
