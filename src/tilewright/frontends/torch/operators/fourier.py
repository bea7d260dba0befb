"""The three transforms that all of `torch.fft` and `torch.stft` are built on."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.torch.call import TorchCall, handles_complex, number, size_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators.complex_numbers import Complex, as_pairs, from_pairs
from tilewright.operators.elementwise import elementwise
from tilewright.operators.fourier import dft
from tilewright.operators.sizes import normalize_axes
from tilewright.operators.views import squeeze, unsqueeze

# By PyTorch's code for a normalisation, the power of the number of points that the result is divided by.
_DIVISOR_POWERS = (0, 0.5, 1)


def _normalized(y: Tensor, lengths: Sequence[Size], code: int, *, inverse: bool) -> Tensor:
    """`dft` has divided an inverse transform by the number of points already."""
    power = int(inverse) - _DIVISOR_POWERS[code]
    if power == 0:
        return y
    factor = scalar.cast(scalar.power(number(scalar.product(lengths), FLOAT64), power), y.dtype)
    return elementwise(lambda v: v * factor, y)


@handles_complex("_fft_c2c")
def transform(call: TorchCall, z: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    signal, axes = as_pairs(z), normalize_axes(dims, z.real.rank)
    for axis in axes:
        signal = dft(signal, axis, inverse=not forward)
    return from_pairs(_normalized(signal, [signal.shape[axis] for axis in axes], normalization, inverse=not forward))


@handles_complex("_fft_r2c")
def real_transform(call: TorchCall, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    *others, last = axes = normalize_axes(dims, x.rank)
    signal = dft(unsqueeze(x, [-1]), last, onesided=onesided)
    for axis in others:
        signal = dft(signal, axis)
    return from_pairs(_normalized(signal, [x.shape[axis] for axis in axes], normalization, inverse=False))


@handles_complex("_fft_c2r")
def inverse_real_transform(
    call: TorchCall, z: Complex, dims: Sequence[int], normalization: int, length: Size
) -> Tensor:
    *others, last = axes = normalize_axes(dims, z.real.rank)
    signal = as_pairs(z)
    for axis in others:
        signal = dft(signal, axis, inverse=True)
    y = squeeze(dft(signal, last, size_of(length), inverse=True, onesided=True), [-1])
    return _normalized(y, [y.shape[axis] for axis in axes], normalization, inverse=True)
