"""Winograd's method along one axis must give what the direct method does, on any values."""

import functools

import numpy as np
import pytest
import torch
from reference import parse
from small_network import with_weights

import tilewright as tw
from tilewright.passes.winograd import choose_axis
from tilewright.passes.winograd.transforms import toom_cook

CHANNELS, FILTERS = 16, 20
# The declared sizes, those that are fed, the window, and the other arguments of PyTorch's convolution.
CASES = {
    "2 taps": ("37", (37,), (2,), {}),
    "3 taps, dilated": ("t", (50,), (3,), {"dilation": [5], "padding": [5]}),
    "5 taps": ("t", (42,), (5,), {"padding": [2]}),
    "7 taps in pieces": ("t", (39,), (7,), {"padding": [3]}),
    "11 taps, dilated": ("70", (70,), (11,), {"dilation": [3], "padding": [4]}),
    "5 x 5": ("h, w", (9, 14), (5, 5), {"padding": [2, 2]}),
    "strided across": ("13, 15", (13, 15), (4, 3), {"stride": [1, 2], "padding": [1, 1]}),
    "3-D": ("4, 6, 9", (4, 6, 9), (3, 3, 3), {"padding": [1, 1, 1]}),
}


def weights_of(name):
    return np.random.default_rng(0).standard_normal((FILTERS, CHANNELS, *CASES[name][2]), np.float32) / 8


@functools.cache
def compiled(name):
    declared, _, _, options = CASES[name]
    onnx_names = {"dilation": "dilations", "stride": "strides", "padding": "pads"}
    attributes = [f"{onnx_names[key]}={value * (2 if key == 'padding' else 1)}" for key, value in options.items()]
    node = f"Conv<{', '.join(['group=1', *attributes])}>(x, k)"
    model = parse(f"(float[2,{CHANNELS},{declared}] x) => (float[] y) {{ y = {node} }}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose_axis, "_direct_cycles", lambda *_: 1e30)
        result = tw.compile(with_weights(model, k=weights_of(name)), debug=name.startswith("3 taps"))
        assert "choose(" in result.source("graph")
    return result


def assert_as_good_as_direct(name, x):
    """Each error is small beside the terms of that output's own sum, and so is nothing where they are all zero."""
    convolve = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    data, weights = torch.from_numpy(x).double(), torch.from_numpy(weights_of(name)).double()
    want = convolve(data, weights, **CASES[name][3]).numpy()
    magnitude = convolve(data.abs(), weights.abs(), **CASES[name][3]).numpy()
    got, is_finite = compiled(name)(x), np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    assert (abs(got[is_finite] - want[is_finite]) <= 1e-4 * magnitude[is_finite]).all()


def signal(sizes):
    return np.random.default_rng(1).standard_normal((2, CHANNELS, *sizes), np.float32)


@pytest.mark.parametrize("name", CASES)
def test_an_extreme_value_reaches_only_its_own_windows(name):
    rng, sizes = np.random.default_rng(2), CASES[name][1]
    for value in [1, 1e2, 3e2, 1e3, 1e4, 1e6, 1e9, -3.4e38, np.inf, -np.inf, np.nan]:
        x = signal(sizes)
        x[(1, 3, *[-1] * len(sizes))] = x[(0, 5, *rng.integers(sizes))] = value
        assert_as_good_as_direct(name, x)


@pytest.mark.parametrize("name", CASES)
def test_an_empty_window_gives_exactly_zero(name):
    sizes = CASES[name][1]
    assert_as_good_as_direct(name, signal(sizes) * (np.random.default_rng(3).random(sizes) < 0.05))


@pytest.mark.parametrize("name", ["3 taps, dilated", "5 taps", "7 taps in pieces"])
def test_every_short_length(name):
    for length in range(1, 26):
        assert_as_good_as_direct(name, signal((length,)))


def test_a_masked_window_is_computed_directly(monkeypatch):
    monkeypatch.setattr(choose_axis, "_direct_cycles", lambda *_: 1e30)
    weights = weights_of("5 taps") * np.float32([1, 1, 1, 0, 0])
    model = with_weights(parse(f"(float[2,{CHANNELS},40] x) => (float[] y) {{ y = Conv(x, k) }}"), k=weights)
    assert "choose(" not in tw.compile(model).source("graph")


@pytest.mark.parametrize("taps", [2, 3, 4, 5])
def test_the_transforms_make_a_correlation(taps):
    method, rng = toom_cook(4, taps), np.random.default_rng(taps)
    data, weights = rng.standard_normal(method.points), rng.standard_normal(taps)
    found = method.output_matrix @ ((method.filter_matrix @ weights) * (method.input_matrix @ data))
    np.testing.assert_allclose(found, np.correlate(data, weights), atol=1e-12)
