"""Small valid models of the kinds that have broken other compilers, each with its right answer."""

import numpy as np
import pytest
from operator_checks import check
from pitfalls import CASES, typed
from reference import Interpreted, parse
from small_models import noise
from small_network import with_weights

import tilewright as tw


@pytest.mark.parametrize("name", CASES)
def test_pitfall(name):
    model, given, want = CASES[name]
    feeds = {info.name: typed(values, info) for info, values in zip(model.graph.input, given, strict=False)}
    outputs = [typed(values, info) for info, values in zip(model.graph.output, want, strict=True)]
    tolerance = 0 if outputs[0].dtype == np.float64 else 1e-5
    check(model, feeds, outputs, rtol=tolerance, atol=tolerance, dynamic_sizes=False)


def test_attention_whose_batch_has_passed_through_int32():
    """The compiler cannot tell that the two batch sizes are equal, as tf2onnx writes them."""
    model = parse("""(float[n,5,4] x) => (float[n,5,2,3] y) <int64[4] heads = {0,5,2,3}, int64[3] rest = {5,2,5}> {
        a = MatMul(x, w)  aa = Add(a, bias)  b = MatMul(x, v)  bb = Add(b, bias)
        q = Reshape(aa, heads)  k = Reshape(bb, heads)
        scores = Einsum<equation="bihd,bjhd->bihj">(q, k)
        n64 = Shape<end=1>(x)  n32 = Cast<to=6>(n64)  again = Cast<to=7>(n32)  shape = Concat<axis=0>(again, rest)
        wide = Expand(scores, shape)  p = Softmax(wide)  y = Einsum<equation="bihj,bjhd->bihd">(p, q) }""")
    with_weights(model, w=noise(4, 6), v=noise(4, 6)[::-1].copy(), bias=noise(6))
    feeds = {"x": noise(3, 5, 4)}
    np.testing.assert_allclose(tw.compile(model, threads=2).run(feeds), Interpreted(model).run(feeds), atol=1e-4)
