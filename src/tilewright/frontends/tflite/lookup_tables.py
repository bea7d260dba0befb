"""The tables by which TFLite computes functions of quantised values. They are worked out at compile time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from tilewright.frontends.tflite.fixed_point import within_range
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant
from tilewright.ir.dtypes import FLOAT64, INDEX, INT16, INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.arithmetic import round_half_away
from tilewright.operators.elementwise import elementwise

BYTE_VALUES = 256
SHORT_VALUES = 2**16
INTERVALS = 512  # of a table over all the values of 16 bits
INTERVAL_BITS = 7
LOGISTIC_ENTRIES = 256
LOGISTIC_ENTRIES_PER_UNIT = 24
LOGISTIC_INTERVAL_BITS = 9


class Scaled(Protocol):
    @property
    def scale(self) -> float | np.float32: ...

    @property
    def zero_point(self) -> int: ...


class Scale(NamedTuple):
    scale: float
    zero_point: int


def looked_up(function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    """Applies a costly function to bytes, through a table of all its values."""
    lowest = int(x.dtype.lowest)
    table = compute([BYTE_VALUES], lambda n: function(scalar.cast(n + lowest, x.dtype)))
    return elementwise(lambda v: table[scalar.cast(v, INDEX) - lowest], x)


def tabulated(function: Callable[[Expr], Expr], operand: Scaled, result: Scaled) -> Tensor:
    """Returns a function of 16 bits at the ends of each interval, less half the error that leaves at the middle."""
    first = float(operand.scale) * (INT16.lowest - operand.zero_point)
    width = float(operand.scale) * (SHORT_VALUES - 1) / INTERVALS
    steps_per_unit = SHORT_VALUES / ((SHORT_VALUES - 1) * float(result.scale))

    def entry(n: Expr) -> Expr:
        start, middle, end = (
            function(first + (scalar.cast(n, FLOAT64) + part) * width) * steps_per_unit for part in (0, 0.5, 1)
        )
        sample = round_half_away(start)
        error = round_half_away((sample + end) / 2) - round_half_away(middle)
        corrected = scalar.where(n < INTERVALS, sample - round_half_away(error / 2), sample)
        return scalar.cast(scalar.cast(corrected, INT16), INT32)

    return compute([INTERVALS + 1], entry)


def interpolated(table: Tensor, x: Expr) -> Expr:
    """Reads what `tabulated` made, at an int32 that holds 16 bits."""
    interval = scalar.cast((within_range(x, INT16) >> INTERVAL_BITS) + INTERVALS // 2, INDEX)
    rise = (table[interval + 1] - table[interval]) * (x & ((1 << INTERVAL_BITS) - 1))
    return table[interval] + ((rise + (1 << (INTERVAL_BITS - 1))) >> INTERVAL_BITS)


def logistic(x: Tensor, scale: float) -> Tensor:
    """Takes 16 bits to 16 bits, as does `tanh`. The result has 15 bits of fraction."""
    bits = LOGISTIC_INTERVAL_BITS

    def element(value: Expr) -> Expr:
        position = _table_position(value, scale)
        upper = _upper_logistic(position, bits, beyond=int(INT16.highest) << (bits + 1))
        total = scalar.where(position >= 0, upper, (SHORT_VALUES << bits) - upper - 1)
        return scalar.cast((total + 2**bits) >> (bits + 1), INT16)

    return elementwise(element, x)


def tanh(x: Tensor, scale: float) -> Tensor:
    """tanh(x) is 2 * logistic(2 * x) - 1, so it reads the same table with intervals half as wide."""
    bits = LOGISTIC_INTERVAL_BITS - 1

    def element(value: Expr) -> Expr:
        position = _table_position(value, scale)
        upper = _upper_logistic(position, bits, beyond=(SHORT_VALUES - 1) << bits) - (SHORT_VALUES << (bits - 1))
        return scalar.cast((scalar.where(position >= 0, upper, -upper - 1) + 2 ** (bits - 1)) >> bits, INT16)

    return elementwise(element, x)


def _table_position(value: Expr, scale: float) -> Expr:
    """Rescales by a factor of 15 bits, so that 2 ** 9 steps lie between two entries of the logistic table."""
    factor, bits = scale * LOGISTIC_ENTRIES_PER_UNIT * 2**LOGISTIC_INTERVAL_BITS, 0
    while factor <= INT16.highest / 2 and bits < INT32.bits - 1:
        factor, bits = factor * 2, bits + 1
    return (scalar.cast(value, INT32) * int(factor) + (1 << bits >> 1)) >> bits


def _upper_logistic(position: Expr, bits: int, beyond: int) -> Expr:
    """Returns the logistic function of a position's magnitude, with 16 + `bits` bits of fraction."""
    table, distance = constant(_logistic_table(), INT32), scalar.absolute(position)
    entry = scalar.clamp(scalar.cast(distance >> bits, INDEX), 0, LOGISTIC_ENTRIES - 2)
    between = (table[entry] << bits) + (distance & (2**bits - 1)) * (table[entry + 1] - table[entry])
    return scalar.where(distance >> bits < LOGISTIC_ENTRIES - 1, between, beyond)


def _logistic_table() -> np.ndarray:
    """Each entry is raised by half of what a straight line to the next would miss. The last is as high as can be."""

    def exact(positions: np.ndarray) -> np.ndarray:
        return np.asarray(SHORT_VALUES / (1 + np.exp(-positions / LOGISTIC_ENTRIES_PER_UNIT)))

    n = np.arange(LOGISTIC_ENTRIES)
    shortfall = exact(n) - (exact(n - 0.5) + exact(n + 0.5)) / 2
    table: np.ndarray = np.round(exact(n) + shortfall / 2)
    table[-1] = SHORT_VALUES - 1
    return table
