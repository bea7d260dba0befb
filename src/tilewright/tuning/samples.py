"""Seeded data for a kernel that is seen without its model, and whether two results for it agree."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright.ir.dtypes import BOOL, dtype_of
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.ordered import update_of
from tilewright.runtime.memory import aligned_array

MAX_INTEGER = 100
ROUNDED_APART = 1e-3  # the share of whole numbers that may differ by one, if they come from sums of floats


class Ranges(NamedTuple):
    least_float: float
    least_integer: int
    greatest_integer: int


# From the most telling data to the most harmless: a float may go under a root, and an integer may divide or index.
RANGES = (
    Ranges(least_float=-1, least_integer=0, greatest_integer=MAX_INTEGER),
    Ranges(least_float=1 / 16, least_integer=1, greatest_integer=MAX_INTEGER),
    Ranges(least_float=1 / 16, least_integer=0, greatest_integer=1),
    Ranges(least_float=1 / 16, least_integer=1, greatest_integer=1),
    Ranges(least_float=1 / 16, least_integer=0, greatest_integer=0),
)


def sample(kernel: Kernel, operand: Buffer, sizes: Mapping[Expr, int], ranges: Ranges) -> np.ndarray:
    dtype, shape = operand.dtype, Evaluator(sizes).shape(operand.shape)
    random, array = np.random.default_rng(kernel.operands.index(operand)), aligned_array(shape, dtype.numpy)
    if dtype.fields:
        for n, field in enumerate(dtype.fields):
            part = operand._replace(dtype=field)
            array[f"f{n}"] = _values(kernel, part, random, sizes, ranges).astype(field.numpy)
    else:
        array[...] = _values(kernel, operand, random, sizes, ranges)
    return array


def _values(
    kernel: Kernel, operand: Buffer, random: np.random.Generator, sizes: Mapping[Expr, int], ranges: Ranges
) -> np.ndarray:
    dtype, shape = operand.dtype, Evaluator(sizes).shape(operand.shape)
    if dtype.is_float:
        values = random.random(shape, np.float32) * (1 - ranges.least_float) + ranges.least_float
        return np.asarray(values * _scale(kernel, operand))
    limit = 1 if dtype is BOOL else int(dtype.highest)
    greatest = max(min(ranges.greatest_integer, limit, _fewest_rows(kernel, sizes) - 1), 0)
    return random.integers(min(ranges.least_integer, greatest), greatest, shape, np.int8, endpoint=True)


def _scale(kernel: Kernel, operand: Buffer) -> float:
    """Weights keep their sums near one, as a trained model's do, or an exp after them would overflow or vanish."""
    readers = [compute for _, compute in kernel.stages if operand in compute.operands and operand.scope == "constant"]
    return 1 / math.sqrt(max([1, *(math.prod(map(typical, compute.reduce_shape)) for compute in readers)]))


def _fewest_rows(kernel: Kernel, sizes: Mapping[Expr, int]) -> int:
    """Returns the size of the shortest axis that is indexed by data."""
    accesses = [(load.args, load.value.shape) for _, compute in kernel.stages for load in compute.loads]
    accesses += [(update.indices, compute.shape) for _, compute in kernel.stages if (update := update_of(compute))]
    picked = [
        Evaluator(sizes).size(size)
        for indices, shape in accesses
        for position, size in zip(indices, shape, strict=True)
        if position.sources
    ]
    return min(picked, default=MAX_INTEGER + 1)


class Expected:
    """A result, and how far another order of the same arithmetic may stray from it."""

    def __init__(self, kernel: Kernel, values: np.ndarray) -> None:
        self._values = values = values.copy()
        types = [dtype for buffer, _ in kernel.stages for dtype in buffer.dtype.fields or [buffer.dtype]]
        floats = [dtype for dtype in types if dtype.is_float]
        self._is_float = dtype_of(values).is_float
        self._may_round_apart = any(c.reducer and c.dtype.is_float for _, c in kernel.stages)
        if self._is_float:
            magnitudes = np.nan_to_num(np.abs(_wide(values)), posinf=0)
            epsilon = max(float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in floats)  # type: ignore[no-untyped-call]
            tolerance = math.sqrt(epsilon)
            self._allowed = tolerance * (magnitudes + float(magnitudes.mean(dtype=float) if values.size else 0))

    @property
    def has_nans(self) -> bool:
        return self._is_float and bool(np.isnan(_wide(self._values)).any())

    def poison(self, array: np.ndarray) -> None:
        """Makes every element wrong, so that one left unwritten shows."""
        with np.errstate(all="ignore"):
            array[...] = np.nan if self._is_float else ~self._values

    def fault(self, found: np.ndarray) -> str | None:
        if np.array_equal(found, self._values):
            return None
        got, wanted = _wide(found), _wide(self._values)
        with np.errstate(all="ignore"):
            distance = np.abs(got - wanted)
        if self._is_float:
            wrong = ~(distance <= self._allowed) & (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        else:
            wrong = found != self._values
            if self._may_round_apart and wrong.mean() <= ROUNDED_APART:
                wrong = distance > 1
        if not wrong.any():
            return None
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        return f"{wrong.sum()} of {wrong.size} values differ, as at {list(at)}: {found[at]} for {self._values[at]}"


def fields_of(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Returns some arrays, with each one of tuples replaced by a view of each of its fields."""
    return [part for array in arrays for part in [array[name] for name in array.dtype.names or ()] or [array]]


def _wide(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.float32 else values.astype(np.float64)
