"""The Fourier transform, and the parts of the complex numbers that it gives."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import elementwise
from tilewright.operators.fourier import dft
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import unsqueeze

_PARTS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "COMPLEX_ABS": lambda real, imaginary: scalar.sqrt(real * real + imaginary * imaginary),
    "IMAG": lambda _, imaginary: imaginary,
    "REAL": lambda real, _: real,
}
_MOVES = ("CONCATENATION", "EXPAND_DIMS", "GATHER", "PACK", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")
TAKE_COMPLEX = frozenset({*_PARTS, *_MOVES, "CAST", "SHAPE"})


@handles("RFFT2D")
def real_transform(call: TfliteCall) -> Tensor:
    x, (height, width) = call[0], call.sizes(1)
    require_rank(x, "the signal", 2)
    parts = dft(unsqueeze(x, [-1]), x.rank - 1, width, onesided=True)
    if (height, x.shape[-2]) != (1, 1):  # a transform along one axis is written with one row
        parts = dft(parts, x.rank - 2, height)
    return compute(parts.shape[:-1], lambda *i: scalar.packed([parts[[*i, 0]], parts[[*i, 1]]]))


@handles(*_PARTS)
def part(call: TfliteCall) -> Tensor:
    return elementwise(lambda v: _PARTS[call.kind](*scalar.fields(v)), call[0])
