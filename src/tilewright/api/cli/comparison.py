"""How far one engine's values are from another's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.api.cli.files import in_numpy_type

# Of `relative_error`, by the bytes in an element: well above what reordering a model's sums costs.
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-6}


def relative_error(got: Any, want: Any) -> float:
    """The largest difference over the largest magnitude. It is infinite if shapes, NaNs or infinities differ."""
    if got is None or want is None:
        return 0.0 if got is want else math.inf
    if isinstance(got, list) and isinstance(want, list):
        return max(map(relative_error, got, want), default=0.0) if len(got) == len(want) else math.inf
    if isinstance(got, dict) and isinstance(want, dict):
        return relative_error(_in_key_order(got), _in_key_order(want)) if got.keys() == want.keys() else math.inf
    got, want = in_numpy_type(np.asarray(got)), in_numpy_type(np.asarray(want))
    if got.shape != want.shape or want.dtype.kind == "U":
        return 0.0 if np.array_equal(got, want) else math.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    with np.errstate(all="ignore"):
        largest = np.abs(got[finite] - want[finite]).max(initial=0)
        return float(largest and largest / np.abs(want[finite]).max())


def difference(got: Any, want: Any) -> str | None:
    """Says how a value differs from its reference by more than rounding, if it does."""
    if _form(got) != _form(want):
        return f"it is {_form(got)}, not {_form(want)}"
    if isinstance(want, dict):
        return difference(_in_key_order(got), _in_key_order(want))
    if not isinstance(want, np.ndarray):
        return next(filter(None, map(difference, got or (), want or ())), None)
    if want.dtype.kind == "f":
        if relative_error(got, want) <= _TOLERANCES.get(want.itemsize, 0):
            return None
        with np.errstate(all="ignore"):
            same = (got == want) | (np.isnan(got) & np.isnan(want))
            gaps = np.where(same, 0, np.abs(got - want))
    elif not (gaps := np.asarray(got != want)).any():
        return None
    at = np.unravel_index(gaps.argmax(), gaps.shape)
    return f"at {[int(i) for i in at]} it is {got[at]!s}, not {want[at]!s}"


def _in_key_order(scores: dict[Any, float]) -> np.ndarray:
    return np.array([scores[key] for key in sorted(scores)], np.float32)


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return f"a map of {sorted(value)}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "absent" if value is None else f"{value.dtype}{list(value.shape)}"
