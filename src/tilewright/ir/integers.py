"""Arithmetic on plain integers and NumPy arrays of them. `scalar.py` has the same for expressions."""

from __future__ import annotations

from typing import Any, overload

import numpy as np


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: np.ndarray, b: int | np.ndarray) -> np.ndarray: ...
@overload
def ceil_div(a: int, b: np.ndarray) -> np.ndarray: ...
def ceil_div(a: Any, b: Any) -> Any:
    """Divides and rounds up, exactly."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    """Returns the least multiple that is at least `a`."""
    return ceil_div(a, multiple) * multiple
