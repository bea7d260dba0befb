"""Python numbers and lists as arrays. They have no type of their own, so they take an input's if they fit it.

A number fits an integer type that holds it exactly. It fits a float type if rounding is all that changes it.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.ir.dtypes import DType

_EXACT_IN_DOUBLE = 2**53  # no integer below this is rounded by float64


def typed_array(given: Any, dtype: DType) -> np.ndarray:
    """The numbers as an array of `dtype`, or OverflowError. What is not numbers keeps the type that NumPy finds."""
    array = np.asarray(given)
    is_huge = array.dtype.kind == "O" and all(isinstance(item, numbers.Real) for item in array.flat)
    if array.dtype.kind not in "biuf" and not is_huge:
        return array
    with np.errstate(all="ignore"):
        if dtype.is_float:
            return _rounded(array.astype(np.float64) if is_huge else array, dtype)
        if array.dtype.kind == "f" and (abs(array.astype(np.float64)) >= _EXACT_IN_DOUBLE).any():
            array = np.asarray(given, object)  # beside a float, or one of another sign, NumPy rounds a long integer
        return _exact(array, dtype)


def _exact(array: np.ndarray, dtype: DType) -> np.ndarray:
    lowest, highest = (int(dtype.lowest), int(dtype.highest)) if dtype.is_integer else (0, 1)
    if array.dtype.kind in "bf":
        array = array.astype(np.promote_types(array.dtype, np.float64))
    _require_all((array >= lowest) & (array <= highest) & (array % 1 == 0), array)
    return array.astype(dtype.working.numpy).astype(dtype.numpy, copy=False)


def _rounded(array: np.ndarray, dtype: DType) -> np.ndarray:
    """A float type without infinities or NaN turns them, and what is too large, into other values."""
    converted = array.astype(dtype.numpy)
    result = converted.astype(np.float64)
    is_kept = (result == array) | (np.isnan(result) & np.isnan(array))
    is_near = np.isfinite(result) & (abs(array.astype(np.float64)) < _overflow_threshold(dtype))
    _require_all(is_kept | is_near, array)
    return converted


def _overflow_threshold(dtype: DType) -> float:
    """Halfway from the largest value to the one that would follow it."""
    limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    largest = float(limits.max)
    step = math.ldexp(float(limits.eps), math.frexp(largest)[1] - 1)
    return largest + step / 2


def _require_all(fits: Any, array: np.ndarray) -> None:
    fits = np.asarray(fits, bool)
    if not fits.all():
        raise OverflowError(f"{array[~fits][0]} does not fit it")
