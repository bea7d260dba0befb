"""Squeeze without axes, where the sizes fed decide the rank."""

import numpy as np
import pytest
from onnx_cases import assert_same
from reference import parse
from small_models import noise

import tilewright as tw
from tilewright.driver.compiler import Compiler


@pytest.fixture
def compiles(monkeypatch):
    requests, executable = [], Compiler.executable
    monkeypatch.setattr(Compiler, "executable", lambda self, r: requests.append(r) or executable(self, r))
    return requests


def test_only_a_size_of_one_takes_another_compile(compiles):
    model = tw.compile(parse("(float[n,1,m] x) => (float[] y) { y = Squeeze(x) }"))
    for n, m, count in [(2, 3, 1), (4, 0, 1), (1, 3, 2), (1, 5, 2), (1, 1, 3), (6, 7, 3)]:
        assert_same(model(noise(n, 1, m)), noise(n, 1, m).squeeze())
        assert len(compiles) == count


def test_a_size_that_comes_to_one():
    text = "(float[n,2] x) => (float[] y) <int64[2] s = {-1, 6}> { r = Reshape(x, s) y = Squeeze(r) }"
    model = tw.compile(parse(text))
    for n in (6, 3, 9):
        assert_same(model(noise(n, 2)), noise(n, 2).reshape(-1, 6).squeeze())


def test_a_model_that_is_valid_only_if_the_axis_goes():
    model = tw.compile(parse("(float[n,2,3] x) => (float[] y) { s = Squeeze(x) y = Transpose<perm=[1,0]>(s) }"))
    assert_same(model(noise(1, 2, 3)), noise(1, 2, 3)[0].T)
    with pytest.raises(tw.Error, match="Transpose"):
        model(noise(2, 2, 3))


def test_data_cannot_change_the_rank():
    model = tw.compile(parse("(float[n] x) => (int64[] y) { at = NonZero(x) y = Squeeze(at) }"))
    assert_same(model(np.float32([1, 0, 1])), np.int64([0, 2]))
    with pytest.raises(tw.InputError, match=r"Squeeze.*changes the rank"):
        model(np.float32([1, 0, 0]))
