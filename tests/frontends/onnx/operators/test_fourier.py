"""Fourier transforms, against NumPy's."""

import numpy as np
import pytest
from operator_checks import check, check_refused
from small_models import model, noise

from tilewright.errors import Error


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1]


def as_parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [1, 2048, 2 * 17 * 19, 521])
def test_lengths_of_every_kind(length):
    feeds = {"x": noise(1, length, 2)}
    want = as_parts(np.fft.fft(as_complex(feeds["x"])))
    check(model("y = DFT(x)", feeds), feeds, [want], atol=1e-3, dynamic_sizes=length < 1000)


@pytest.mark.parametrize("length", [3, 600])
def test_real_signal_is_cut_or_padded(length):
    feeds = {"x": noise(5, 2, 1), "n": np.array(length)}
    want = as_parts(np.fft.rfft(feeds["x"][..., 0], length, axis=0))
    check(model("y = DFT<axis=0, onesided=1>(x, n)", feeds), feeds, [want])


@pytest.mark.parametrize("length", [4, 11])
def test_inverse_of_half_a_spectrum(length):
    feeds = {"x": noise(2, 4, 2), "n": np.array(length)}
    want = np.fft.irfft(as_complex(feeds["x"]), length)[..., None].astype(np.float32)
    check(model("y = DFT<inverse=1, onesided=1>(x, n)", feeds), feeds, [want], opset=20)


def test_stft_of_a_complex_signal():
    feeds = {"x": noise(2, 11, 2), "step": np.array(3), "window": noise(4)}
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(feeds["x"]), 4, axis=1)[:, ::3]
    check(
        model("y = STFT<onesided=0>(x, step, window)", feeds), feeds, [as_parts(np.fft.fft(frames * feeds["window"]))]
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [("DFT(x, zero)", "must be positive"), ("DFT<axis=-1>(x)", "last axis"), ("STFT(x, zero)", "must be positive")],
)
def test_refusals(node, message):
    feeds = {"x": noise(1, 4, 1), "zero": np.array(0)}
    check_refused(model(f"y = {node}", feeds), feeds, Error, message)
