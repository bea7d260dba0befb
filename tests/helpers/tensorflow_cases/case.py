"""A case is a function of tensors, and the arrays to feed it."""

import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

f32, i32, i64 = np.float32, np.int32, np.int64
SPECIAL = f32([-np.inf, -30, -2.5, -1, -0.5, -1e-9, -0.0, 0, 1e-9, 0.5, 1, 1.5, 2.5, 7, 30, np.inf, np.nan])


class Fixed(NamedTuple):
    """An input whose shape the graph declares, but for some axes. Every size of a plain array is left open."""

    array: np.ndarray
    open_axes: tuple[int, ...] = ()


class Case(NamedTuple):
    name: str
    function: Callable
    inputs: tuple[Fixed, ...]
    reference: Callable | None  # for TensorFlow to run instead, where it has no kernel for a CPU


def case(function, *inputs, reference=None):
    """Returns a case that is named after the line that makes it."""
    caller = inspect.currentframe().f_back
    given = [x if isinstance(x, Fixed) else Fixed(np.asarray(x), tuple(range(np.ndim(x)))) for x in inputs]
    return Case(f"{Path(caller.f_code.co_filename).stem}.{caller.f_lineno}", function, tuple(given), reference)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, zlib.crc32(repr(shape).encode())]).standard_normal(shape, f32)


def uniform(*shape):
    return np.random.default_rng(sum(shape)).random(shape, f32)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=f32).reshape(shape)
