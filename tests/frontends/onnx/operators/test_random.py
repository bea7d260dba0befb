import functools

import numpy as np
import pytest
from numpy import float32
from operator_checks import check_refused
from pytest import approx
from reference import Interpreted, parse

import tilewright as tw
from tilewright.errors import InputError

DROPOUT = "(float[n] x, float r, bool t) => (float[n] y, bool[n] m) { y, m = Dropout(x, r, t) }"


@pytest.fixture(params=[Interpreted, functools.partial(tw.compile, seed=0)], ids=["interpreted", "compiled"])
def draw(request):
    return lambda text, **feeds: request.param(parse(text)).run(feeds)


def test_uniform(draw):
    (y,) = draw("() => (double[20000] y) { y = RandomUniform<shape=[20000], low=2.0, high=4.0, dtype=11>() }")
    assert np.histogram(y, 4, (2, 4))[0] / y.size == approx([0.25] * 4, abs=0.015)
    assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < 0.03


def test_a_minifloat_uniform_stays_below_one(draw):
    (y,) = draw("() => (float16[20000] y) { y = RandomUniform<shape=[20000], dtype=10>() }")
    assert (y.min(), y.max()) == (0, 1 - 2**-11)


def test_normal(draw):
    text = "(float[n] x) => (float[n] y) { y = RandomNormalLike<mean=5.0, scale=2.0>(x) }"
    (y,) = draw(text, x=np.zeros(20000, float32))
    assert (y.mean(), y.std(), np.mean(abs(y - 5) < 2)) == approx((5, 2, 0.683), rel=0.02)


def test_only_equal_seeds_give_equal_values(draw):
    a, b, c, d = draw("""() => (float[8] a, float[8] b, float[8] c, float[8] d) {
        a = RandomUniform<shape=[8], seed=1.0>()  b = RandomUniform<shape=[8], seed=1.0>()
        c = RandomUniform<shape=[8]>()  d = RandomUniform<shape=[8]>() }""")
    assert (a == b).all() and (a != c).all() and (c != d).all()


def test_bernoulli(draw):
    (y,) = draw("(float[n,3] p) => (bool[n,3] y) { y = Bernoulli<dtype=9>(p) }", p=float32([[0, 0.3, 1]] * 10000))
    assert y.mean(0).tolist() == [0, approx(0.3, abs=0.02), 1]


def test_multinomial(draw):
    text = "(float[1,3] x) => (int32[1,10000] y) { y = Multinomial<sample_size=10000>(x) }"
    (y,) = draw(text, x=float32([[100, -np.inf, 100 + np.log(3)]]))
    assert (np.bincount(y[0]) / y.size).tolist() == [approx(0.25, abs=0.02), 0, approx(0.75, abs=0.02)]


@pytest.mark.parametrize(("training", "share"), [(True, 0.25), (False, 1)])
def test_dropout(draw, training, share):
    y, mask = draw(DROPOUT, x=np.ones(10000, float32), r=float32(0.75), t=np.bool_(training))
    assert mask.mean() == approx(share, abs=0.02)
    assert (y == mask / share).all()


def test_dropout_must_keep_something():
    check_refused(DROPOUT, {"x": float32([1]), "r": float32(1), "t": np.True_}, InputError, "ratio must be")
