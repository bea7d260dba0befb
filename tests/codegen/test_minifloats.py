"""The generated conversions of narrow types agree with NumPy and ml_dtypes."""

import numpy as np
import pytest

from tilewright.codegen.loops.minifloats import decode, encode, storage
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.expr import variable
from tilewright.ir.loops import Buffer

pytestmark = [
    pytest.mark.parametrize("dtype", [dtype for dtype in BY_NAME.values() if dtype.working is not dtype], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def converted(convert, array, dtype):
    buffer, i = Buffer("x", array.shape, BY_NAME[array.dtype.name]), variable("i", array.size)
    return Evaluator({i: np.arange(array.size)}, {buffer: array})(convert(buffer.at(i), dtype))


def every_pattern(dtype):
    return np.arange(256**dtype.bytes).astype(storage(dtype).numpy)


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    nan, unsigned = np.isnan(want.astype(np.float32)), f"u{want.itemsize}"
    np.testing.assert_array_equal(np.isnan(got.astype(np.float32)), nan)
    np.testing.assert_array_equal(got.view(unsigned)[~nan], want.view(unsigned)[~nan])


def hard_floats(dtype):
    """Every value of the type, every tie, every power of two, the neighbours of all these, and random patterns."""
    values = every_pattern(dtype).view(dtype.numpy).astype(np.float64)
    finite = np.unique(np.abs(values[np.isfinite(values)]))
    finite = np.append(finite, 2 * finite[-1] - finite[-2])
    edges = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, 2.0 ** np.arange(-150, 129), [np.nan]])
    near = edges.astype(np.float32).view(np.uint32)[:, None] + np.array([-1, 0, 1]).astype(np.uint32)
    random = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32)
    return np.concatenate([near.ravel(), near.ravel() ^ 0x80000000, random]).view(np.float32)


def test_decode_every_pattern(dtype):
    bits = every_pattern(dtype)
    assert_same_bits(converted(decode, bits, dtype), bits.view(dtype.numpy).astype(dtype.working.numpy))


def test_encode(dtype):
    values = hard_floats(dtype) if dtype.is_float else every_pattern(dtype).view(dtype.working.numpy)
    bits = converted(encode, values, dtype)
    assert bits.dtype == storage(dtype).numpy
    assert_same_bits(bits.view(dtype.numpy), values.astype(dtype.numpy))
