"""Evaluates whole computes with NumPy, for constant folding and for the interpreter."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.ir import scalar, semantics
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, FLOAT64
from tilewright.ir.evaluate import Evaluator, grids
from tilewright.ir.expr import Expr
from tilewright.ir.loops import Buffer
from tilewright.ir.ordered import Recurrence, Update, recurrence_of, update_of
from tilewright.ir.reducer import SUM, CustomReducer, Reducer

MAX_GRID = 1 << 22  # a larger reduction is taken in slices


def looped_axes(shape: tuple[int, ...], reduce_shape: tuple[int, ...]) -> int:
    """How many of a reduction's axes are taken a step at a time, so that the rest fit in one grid."""
    count = len(reduce_shape)
    return next((n for n in range(count) if math.prod(shape + reduce_shape[n:]) <= MAX_GRID), count)


def evaluate_compute(definition: Compute, inputs: list[np.ndarray], symbols: Mapping[Expr, int]) -> np.ndarray:
    """The result, which may be a read-only view of an input."""
    evaluation = _Evaluation(definition, dict(zip(definition.operands, inputs, strict=True)), symbols)
    with np.errstate(all="ignore"):
        if update := update_of(definition):
            return evaluation.updated(update)
        if not math.prod(evaluation.shape):
            return np.zeros(evaluation.shape, definition.dtype.numpy)
        if recurrence := recurrence_of(definition):
            return evaluation.scanned(recurrence)
        return evaluation.reduced(definition.reducer) if definition.reducer else evaluation.elements()


def evaluate_rows(definition: Compute, inputs: Sequence[np.ndarray], rows: range) -> np.ndarray:
    """A part of the first axis of an elementwise compute of fixed sizes. It may need broadcasting."""
    grid = grids(definition.axes, (len(rows), *Evaluator({}).shape(definition.shape[1:])))
    if (first := definition.axes[0]) in grid:
        grid[first] += rows.start
    return np.asarray(Evaluator(grid, dict(zip(definition.operands, inputs, strict=True)))(definition.body))


class _Evaluation:
    def __init__(self, compute: Compute, arrays: Mapping[Buffer, np.ndarray], symbols: Mapping[Expr, int]) -> None:
        self._compute, self._arrays, self._symbols = compute, arrays, symbols
        self.shape = Evaluator(symbols).shape(compute.shape)
        self._reduce_shape = Evaluator(symbols).shape(compute.reduce_shape)

    def elements(self) -> np.ndarray:
        return np.broadcast_to(self._at(grids(self._compute.axes, self.shape))(self._compute.body), self.shape)

    def reduced(self, reducer: Reducer) -> np.ndarray:
        compute, shape, reduce_shape = self._compute, self.shape, self._reduce_shape
        wide = FLOAT64 if compute.dtype is FLOAT32 and reducer is SUM else compute.dtype  # or a long sum would drift
        result = np.full(shape, self._at({})(reducer.identity(compute.dtype)), wide.numpy)
        looped = looped_axes(shape, reduce_shape)
        grid_shape = shape + reduce_shape[looped:]
        grid = grids(compute.axes + compute.reduce_axes[looped:], grid_shape)
        for point in np.ndindex(*reduce_shape[:looped]) if math.prod(reduce_shape) else ():
            values = grid | dict(zip(compute.reduce_axes, point, strict=False))
            terms = np.broadcast_to(self._at(values)(compute.body), grid_shape)
            if isinstance(reducer, CustomReducer):
                result = _in_pairs(reducer, np.concatenate([result[..., None], terms.reshape(*shape, -1)], axis=-1))
            else:
                combine: Any = semantics.OPERATIONS[reducer.operation]
                part = combine.reduce(terms, tuple(range(len(shape), len(grid_shape))), wide.numpy)
                combine(result, part, out=result)
        return result.astype(compute.dtype.numpy, copy=False)

    def scanned(self, recurrence: Recurrence) -> np.ndarray:
        axis = self._compute.axes[recurrence.axis]
        result = np.empty(self.shape, self._compute.dtype.numpy)
        grid = grids(self._compute.axes, self.shape)
        state = self._at({})(recurrence.initial)
        for step in range(self.shape[recurrence.axis])[:: -1 if recurrence.is_reversed else 1]:
            state = self._at(grid | {axis: step, recurrence.state: state})(recurrence.step)
            row = (slice(None),) * recurrence.axis + (slice(step, step + 1),)
            result[row] = self._at({recurrence.state: state})(recurrence.output)
        return result

    def updated(self, update: Update) -> np.ndarray:
        result = np.array(self._arrays[update.base.value])
        shape = tuple(1 if n in update.scattered_axes else size for n, size in enumerate(self.shape))
        grid = grids(self._compute.axes, shape)
        for point in np.ndindex(*self._reduce_shape) if math.prod(shape) else ():
            now = self._at(grid | dict(zip(self._compute.reduce_axes, point, strict=True)))
            applies = np.broadcast_to(now(update.condition), shape)
            parts = [scalar.where(update.condition, e, 0) for e in (update.value, *update.indices)]
            values, *at = (np.broadcast_to(now(part), shape)[applies] for part in parts)
            if not shape:  # a scalar is its own only element
                at = [applies]
            if update.reducer is not None:
                values = semantics.OPERATIONS[update.reducer.operation](result[tuple(at)], values)
            result[tuple(at)] = values
        return result

    def _at(self, values: Mapping[Expr, Any]) -> Evaluator:
        return Evaluator({**self._symbols, **values}, self._arrays)


def _in_pairs(reducer: CustomReducer, terms: np.ndarray) -> np.ndarray:
    """Combines terms along their last axis, by halving it again and again."""
    left, right = (scalar.parameter(n, reducer.initial.dtype) for n in range(2))
    while (half := terms.shape[-1] // 2) > 0:
        halves = {left: terms[..., :half], right: terms[..., half : 2 * half]}
        combined = np.broadcast_to(Evaluator(halves)(reducer.formula), halves[left].shape)
        terms = np.concatenate([combined, terms[..., 2 * half :]], axis=-1)
    return terms[..., 0]
