"""exp, log, erf and tanh, as compiled, keep to the errors that `codegen/loops/math_functions.py` states."""

import functools
import math

import numpy as np
import pytest
from compiled_graphs import RUNNABLE
from reference import parse

import tilewright as tw

EXACT = {"Exp": np.exp, "Log": np.log, "Erf": np.vectorize(math.erf), "Tanh": np.tanh}
MAX_ULPS = {"Exp": (1, 1.25), "Log": (1, 1), "Erf": (5.8, 6.6), "Tanh": (3.3, 3.3)}  # with FMA, and without
SMALLEST_EXP = 1.7e-38
LARGEST = float(np.finfo(np.float32).max)

pytestmark = pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)


@functools.cache
def function(name, isa):
    return tw.compile(parse(f"(float[n] x) => (float[n] y) {{ y = {name}(x) }}"), target=isa.baseline)


def floats(low, high, count):
    """Evenly spaced among the floats, and so equally many in each power of two."""
    return np.linspace(*np.float32([low, high]).view(np.int32), count).astype(np.int32).view(np.float32)


@functools.cache
def sweep(name):
    x = np.concatenate([floats(1e-45, LARGEST, 100_000), floats(2**-6, 90, 400_000)])
    x = x if name == "Log" else np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        return x, EXACT[name](x.astype(np.float64))


@pytest.mark.parametrize("name", EXACT)
def test_the_error_is_as_stated(name, isa):
    x, want = sweep(name)
    got = function(name, isa)(x)
    overflows, vanishes = want > LARGEST, (want < SMALLEST_EXP) & (name == "Exp")
    assert np.isposinf(got[overflows]).all()
    assert ((got[vanishes] == 0) | np.isclose(got[vanishes], want[vanishes], 1e-6, 0)).all()
    got, want = (values[~overflows & ~vanishes] for values in (got, want))
    ulp = np.ldexp(1.0, np.maximum(np.frexp(want)[1] - 24, -149))
    assert (abs(got - want) / ulp).max() <= MAX_ULPS[name][not isa.has_fma]


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("Exp", [np.nan, np.inf, 0, 1, 1, np.inf, 0]),
        ("Log", [np.nan, np.inf, np.nan, -np.inf, -np.inf, math.log(LARGEST), np.nan]),
        ("Erf", [np.nan, 1, -1, 0.0, -0.0, 1, -1]),
        ("Tanh", [np.nan, 1, -1, 0.0, -0.0, 1, -1]),
    ],
)
def test_special_values(name, want, isa):
    got = function(name, isa)(np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, LARGEST, -LARGEST]))
    assert list(map(repr, got)) == list(map(repr, np.float32(want)))  # which tells the zeros apart


def test_the_log_of_one_is_zero(isa):
    assert function("Log", isa)(np.float32([1])) == 0


@pytest.mark.parametrize(("name", "start"), [("Erf", 4.1), ("Tanh", 9.02)])
def test_saturation_is_exact(name, start, isa):
    f = function(name, isa)
    beyond = np.concatenate([floats(start, 12, 2_000_000), floats(12, LARGEST, 10_000)])
    assert (f(beyond) == 1).all() and (f(-beyond) == -1).all()
    assert f(floats(3, start, 2_000_000)).max() == 1


@pytest.mark.parametrize("exponent", [0.25, 0.5, 0.75, -0.5, -0.75])
def test_a_power_by_square_roots(exponent, isa):
    text = f"(float[n] x) => (float[n] y) <float e = {{{exponent}}}> {{ y = Pow(x, e) }}"
    model = tw.compile(parse(text), target=isa.baseline)
    assert "powf" not in model.source("llvm")
    x = np.concatenate([floats(1e-45, LARGEST, 10_000), np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, -1])])
    with np.errstate(all="ignore"):
        want = np.float32([math.nan if -math.inf < v < 0 else abs(np.float64(v)) ** exponent for v in x])
    np.testing.assert_allclose(model(x), want, rtol=3 * 2.0**-23)
    assert not np.signbit(model(np.float32([-0.0, -np.inf]))).any()
