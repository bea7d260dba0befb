"""Winograd's method must give what the direct method does, on any values."""

import functools

import numpy as np
import onnx
import pytest
from reference import parse

import tilewright as tw
from tilewright.passes.winograd import rewrite

CHANNELS = 16
WEIGHTS = np.random.default_rng(0).standard_normal((CHANNELS, CHANNELS, 3, 3), np.float32) / 12
VARIANTS = {
    "tile 4": {"tile": 4},
    "tile 2": {"tile": 2},
    "dynamic sizes": {"tile": 4, "sizes": "h, w"},
    "fed weights": {"tile": 4, "is_fed": True},
    "no padding, checked": {"tile": 4, "pad": 0, "debug": True},
}


def compile_with_tile(weights, tile, sizes="13, 18", pad=1, is_fed=False, debug=False):
    fed = f", float[{CHANNELS},{CHANNELS},3,3] k" if is_fed else ""
    model = parse(f"(float[2,{CHANNELS},{sizes}] x{fed}) => (float[] y) {{ y = Conv<pads={[pad] * 4}>(x, k) }}")
    if not is_fed:
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "k"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewrite, "_cycles", lambda shape, channels, its_tile, *_: 1 if its_tile == tile else 9)
        compiled = tw.compile(model, debug=debug)
        uses_winograd = "choose(" in compiled.source("graph")
    return (compiled if is_fed else lambda x, _: compiled(x)), uses_winograd


@functools.cache
def variant(name):
    run, uses_winograd = compile_with_tile(WEIGHTS, **VARIANTS[name])
    assert uses_winograd
    return run


def convolve(x, weights, pad=1):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        return (windows[:, None] * weights[None, :, :, None, None]).sum((2, 5, 6))


def assert_as_good_as_direct(got, x, weights, pad=1):
    """Each error is small beside the terms of that output's own sum, and so is nothing where they are all zero."""
    want, magnitude = convolve(x, weights, pad), convolve(abs(x), abs(weights), pad)
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    assert (abs(got[is_finite] - want[is_finite]) <= 1e-4 * magnitude[is_finite]).all()


def image(seed=1):
    return np.random.default_rng(seed).standard_normal((2, CHANNELS, 13, 18), np.float32)


@pytest.mark.parametrize("name", VARIANTS)
def test_an_extreme_pixel_reaches_only_its_own_windows(name):
    rng = np.random.default_rng(2)
    for value in [1, 1e2, 1e3, 1e4, 1e6, 1e9, -3.4e38, np.inf, -np.inf, np.nan]:
        x = image()
        x[1, 3, 12, 17] = x[(0, 5, *rng.integers(13, size=2))] = value
        assert_as_good_as_direct(variant(name)(x, WEIGHTS), x, WEIGHTS, VARIANTS[name].get("pad", 1))


@pytest.mark.parametrize("name", VARIANTS)
def test_an_empty_window_gives_exactly_zero(name):
    x = image() * (np.random.default_rng(3).random((13, 18)) < 0.1)
    assert_as_good_as_direct(variant(name)(x, WEIGHTS), x, WEIGHTS, VARIANTS[name].get("pad", 1))


def test_a_large_channel_with_small_weights_hides_no_outlier():
    x, weights = image(), WEIGHTS.copy()
    x[:, 0] *= 1e8
    weights[:, 0] /= 1e8
    x[0, 1, 6, 6] = 1e7
    run, uses_winograd = compile_with_tile(weights, tile=4)
    assert uses_winograd
    assert_as_good_as_direct(run(x, weights), x, weights)


@pytest.mark.parametrize("scale", [1, 1 / 16])
def test_stored_filters_of_small_integers_count_exactly(scale):
    weights, mask = np.rint(WEIGHTS * 24) * np.float32(scale), (image() > 0).astype(np.float32)
    run, _ = compile_with_tile(weights, tile=4)
    np.testing.assert_array_equal(run(mask, weights), convolve(mask, weights))


def test_fed_filters_may_be_integers_or_infinite():
    weights, mask = np.rint(WEIGHTS * 24), (image() > 0).astype(np.float32)
    np.testing.assert_array_equal(variant("fed weights")(mask, weights), convolve(mask, weights))
    weights = WEIGHTS.copy()
    weights[2, 3, 1, 1] = np.inf
    assert_as_good_as_direct(variant("fed weights")(image(), weights), image(), weights)
