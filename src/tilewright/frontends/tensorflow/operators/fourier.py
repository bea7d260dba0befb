"""Fourier transforms along the last one, two or three axes."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles, handles_complex
from tilewright.frontends.tensorflow.operators.complex_numbers import complex_input
from tilewright.frontends.tensorflow.values import COMPLEX_PARTS
from tilewright.ir.graph import Tensor
from tilewright.operators.complex_numbers import Complex, as_pairs, from_pairs
from tilewright.operators.elementwise import cast
from tilewright.operators.fourier import dft
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import squeeze, unsqueeze

_RANKS = {"": 1, "2D": 2, "3D": 3}  # by the end of an operator's name


def _names(*stems: str) -> list[str]:
    return [stem + ending for stem in stems for ending in _RANKS]


def _axes(call: TfCall, signal: Tensor) -> range:
    """Returns the axes to transform, of a signal whose last axis holds the parts of each number."""
    count = _RANKS[call.operator.partition("FFT")[2]]
    require_rank(signal, "the signal, with an axis for its parts,", count + 1)
    return range(signal.rank - 1 - count, signal.rank - 1)


@handles_complex(*_names("FFT", "IFFT"))
def transform(call: TfCall) -> Complex:
    signal = as_pairs(complex_input(call, 0))
    for axis in _axes(call, signal):
        signal = dft(signal, axis, inverse=call.operator.startswith("I"))
    return from_pairs(signal)


@handles(*_names("RFFT"))
def real_transform(call: TfCall) -> Complex:
    signal = unsqueeze(cast(call[0], COMPLEX_PARTS[call.choice("Tcomplex", COMPLEX_PARTS)]), [-1])
    axes = _axes(call, signal)
    for axis, length in reversed(list(zip(axes, call.sizes(1), strict=True))):
        signal = dft(signal, axis, length, onesided=axis == axes[-1])
    return from_pairs(signal)


@handles_complex(*_names("IRFFT"))
def inverse_real_transform(call: TfCall) -> Tensor:
    signal = as_pairs(complex_input(call, 0))
    axes = _axes(call, signal)
    for axis, length in zip(axes, call.sizes(1), strict=True):
        signal = dft(signal, axis, length, inverse=True, onesided=axis == axes[-1])
    return cast(squeeze(signal, [-1]), call.dtype("Treal"))
