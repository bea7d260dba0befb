"""Evaluates expressions with NumPy, a whole grid of indices at a time. It never runs a compiled model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.ir import polynomial, semantics
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import ONE, Expr, Shape, Size, index, walk
from tilewright.ir.indexing import is_in_range, offset_of
from tilewright.ir.loops import Buffer
from tilewright.ir.semantics import Array


class Evaluator:
    """Evaluates with `values` for the variables and symbols: numbers, or arrays that broadcast against each other."""

    def __init__(self, values: Mapping[Expr, Array], arrays: Mapping[Buffer, np.ndarray] | None = None) -> None:
        self._values = values
        self._arrays = arrays or {}
        self._done: dict[Expr, Array] = {}

    def __call__(self, e: Expr) -> Array:
        """The value of `e`. Raises InputError if it fails, and IndexError if it reads out of range."""
        with np.errstate(all="ignore"):
            if e.sources:
                self._check(e)
            return self._value(e)

    def size(self, size: Size) -> int:
        return size if isinstance(size, int) else int(self(size))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.size(size) for size in shape)

    def _check(self, root: Expr) -> None:
        parts = [e for e in walk(root) if e.sources]
        live = self._liveness(parts)
        for e in parts:
            if e.op == "fail" and np.any(live[e]):
                raise InputError(e.value)
        for e in parts:
            if e.op == "load" and not is_in_range(e):
                for i, size in zip(e.args, self._arrays[e.value].shape, strict=True):
                    if np.any(live[e] & ((self._value(i) < 0) | (self._value(i) >= size))):
                        raise IndexError(f"{e} reads out of range")

    def _liveness(self, parts: Sequence[Expr]) -> dict[Expr, Array]:
        """Returns where each part is evaluated. Each comes after its operands, and the last is the whole.

        A part is visited once, after all that use it. Following each path to it would double the work at every select.
        """
        live: dict[Expr, Array] = {parts[-1]: np.True_}
        for e in reversed(parts):
            masks = [live[e]] * len(e.args)
            if e.op == "select" and _is_risky(e):
                condition = self._value(e.args[0])
                masks[1:] = live[e] & condition, live[e] & ~condition
            for arg, mask in zip(e.args, masks, strict=True):
                live[arg] = mask if live.get(arg, mask) is mask else live[arg] | mask
        return live

    def _value(self, e: Expr) -> Array:
        if e not in self._done:
            self._done[e] = np.asarray(self._compute(e))
        return self._done[e]

    def _compute(self, e: Expr) -> Array:
        match e.op:
            case "const":
                return e.dtype.numpy.type(e.value)
            case "var" | "symbol":
                return np.asarray(self._values[e], np.int64)
            case "parameter":
                return self._values[e]
            case "fail" | "undefined":
                return np.zeros((), e.dtype.numpy)
            case "unlikely" | "optional":
                return self._value(e.args[0])
            case "load":
                return self._load(e)
        args = [self._value(arg) for arg in e.args]
        match e.op:
            case "sum":
                return sum((arg * c for arg, c in zip(args, e.value[1], strict=True)), np.int64(e.value[0]))
            case "product":
                return functools.reduce(np.multiply, args)
            case "floordiv":
                return args[0] // np.maximum(args[1], 1)
            case "mod":
                return args[0] % np.maximum(args[1], 1)
            case "min" | "max":
                return functools.reduce(semantics.OPERATIONS[e.op], args)
            case "select":
                return np.where(*args)
            case "dot":
                return args[0] + _dot(args[1], e.value.left, args[2], e.value.right)
            case "field":
                return args[0][f"f{e.value}"]
            case "tuple":
                values = np.zeros(np.broadcast_shapes(*(arg.shape for arg in args)), e.dtype.numpy)
                for position, arg in enumerate(args):
                    values[f"f{position}"] = arg
                return values
            case "choose":
                return functools.reduce(
                    lambda rest, n: np.where(args[0] >= n, args[n + 1], rest), range(1, len(args) - 1), args[1]
                )
        return semantics.apply(e.op, e.dtype, e.args[0].dtype, args)

    def _load(self, e: Expr) -> Array:
        array = self._arrays[e.value]
        if not array.size:
            return np.zeros((), array.dtype)
        if array.size > 1024 and is_in_range(e) and (view := self._strided(e, array)) is not None:
            return view
        return array[tuple(np.clip(self._value(i), 0, size - 1) for i, size in zip(e.args, array.shape, strict=True))]

    def _strided(self, e: Expr, array: np.ndarray) -> np.ndarray | None:
        """A load as a view, if its address is linear in the axes of the grid: transposing weights copies nothing."""
        if array.flags.c_contiguous:
            address = offset_of(e) * array.itemsize
        else:
            address = sum((i * stride for i, stride in zip(e.args, array.strides, strict=True)), index(0))
        terms = polynomial.terms(address)
        start = terms.pop(ONE, 0)
        if not terms or any(term.op != "var" for term in terms):
            return None
        rank = max(np.ndim(self._values[axis]) for axis in terms)
        shape, strides = [1] * rank, [0] * rank
        for axis, stride in terms.items():
            grid = np.asarray(self._values[axis])
            if grid.size:
                start += int(grid.flat[0]) * stride
            if grid.size > 1:
                position = grid.shape.index(grid.size)
                shape[position], strides[position] = grid.size, stride
        raw = array.view(f"u{array.itemsize}")  # as_strided knows only NumPy's own types
        first = np.lib.stride_tricks.as_strided(raw, (2, 1), (start, 0))[1]
        return np.lib.stride_tricks.as_strided(first, shape, strides, writeable=False).view(array.dtype)


def _dot(left: Array, left_type: DType, right: Array, right_type: DType) -> Array:
    """Of two words of small integers."""
    a, b = (x[..., None].view(dtype.working.numpy) for x, dtype in ((left, left_type), (right, right_type)))
    return (a.astype(np.int32) * b).sum(axis=-1, dtype=np.int32)


def _is_risky(select: Expr) -> bool:
    return bool(select.args[1].sources or select.args[2].sources)


def grids(axes: tuple[Expr, ...], sizes: tuple[int, ...]) -> dict[Expr, Any]:
    """For each axis, its values along its own dimension."""
    ranges = np.ix_(*(np.arange(size, dtype=np.int64) for size in sizes))
    return {axis: values for axis, values in zip(axes, ranges, strict=True) if not axis.is_const}
