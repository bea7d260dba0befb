"""Rounds the weights of matrix products and embedding tables to four bits, with a scale for each block of 32.

A block's weight of the largest magnitude would set its scale. A few scales around that one are tried, each is refined
by least squares, and the one with the least error is kept. Each error counts by the square of its weight: large weights
tend to meet large activations, and plain least squares gives language models a higher perplexity than no search does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, HALVES, INT4
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.quantized import QuantizedOperand, real_value
from tilewright.passes.panels.storage import BLOCK
from tilewright.passes.panels.tables import source_of
from tilewright.passes.quantize.layers import Layer, RoundedOperands
from tilewright.passes.simplify import constant_tensors

PEAK_CODES = (-8.0, -7.3, -8.7)  # what the largest weight is mapped to, before it is clipped
MIN_TABLE_ELEMENTS = 1 << 20  # a smaller table, as of positions or angles, is not worth its error
CHUNK_BLOCKS = 2048  # rounded at a time, so that they stay in cache


class Int4Rounding:
    """A table that is also the weights of a product is rounded once, for both."""

    def __init__(self) -> None:
        self._rounded: dict[tuple[int, int], tuple[np.ndarray, np.ndarray] | None] = {}  # by array and blocked axis

    def __call__(self, layer: Layer, x: Tensor, w: Tensor) -> RoundedOperands | None:
        rounded = None if layer.has_taps else self._in_four_bits(w, layer.weights_channel_axis)
        return None if rounded is None else RoundedOperands(x, rounded, may_round_data=True)

    def with_tables_rounded(self, graph: Graph) -> Graph:
        constants = constant_tensors(graph)

        def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
            if not isinstance(node.definition, Compute):
                return None
            for load in filter(_is_row_lookup, node.definition.loads):
                position = node.definition.operands.index(load.value)
                if node.inputs[position] in constants:
                    inputs[position] = self._in_four_bits(inputs[position], blocked_axis=1) or inputs[position]
            return Node(node.definition, inputs, node.origins).outputs

        with builder.scope():
            return transform(graph, visit)

    def _in_four_bits(self, w: Tensor, blocked_axis: int) -> Tensor | None:
        axes = axes_of(w.shape)
        source = source_of(w[axes])
        array = source.value.array if source.op == "load" else None
        if array is None or array.ndim != 2 or source.dtype not in (FLOAT32, *HALVES):
            return None
        k = axes[blocked_axis]
        if k not in source.args or k.is_const or array.shape[axis := source.args.index(k)] % BLOCK:
            return None
        if (id(array), axis) not in self._rounded:
            self._rounded[id(array), axis] = _rounded(array if axis else array.T)
        if (rounded := self._rounded[id(array), axis]) is None:
            return None
        (codes, scales), row = map(builder.constant, rounded), source.args[1 - axis]
        operand = QuantizedOperand(codes[row, k], scale=scalar.cast(scales[row, k // BLOCK], FLOAT32))
        return builder.compute(w.shape, lambda *_: scalar.cast(real_value(operand, FLOAT32), w.dtype))


def _is_row_lookup(load: Expr) -> bool:
    is_large = isinstance(load.value.size, int) and load.value.size >= MIN_TABLE_ELEMENTS
    return is_large and len(load.args) == 2 and bool(load.args[0].sources) and not load.args[1].sources


def _rounded(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the codes and scales of a matrix [rows, K], unless it holds an infinity or a NaN."""
    codes = np.empty(matrix.shape, INT4.numpy)
    scales = np.empty((len(matrix), matrix.shape[1] // BLOCK), BFLOAT16.numpy)
    chunk_rows = max(CHUNK_BLOCKS // scales.shape[1], 1)
    for start in range(0, len(matrix), chunk_rows):
        rows = slice(start, start + chunk_rows)
        blocks = np.ascontiguousarray(matrix[rows].reshape(-1, BLOCK).T, np.float32)  # with a block in each column
        if not np.isfinite(blocks).all():
            return None
        best = _best_scales(blocks).astype(BFLOAT16.numpy)
        scales[rows] = best.reshape(scales[rows].shape)
        codes[rows] = _codes(blocks, best.astype(np.float32)).astype(np.int8).T.reshape(codes[rows].shape)
    return codes, scales


def _best_scales(blocks: np.ndarray) -> np.ndarray:
    low, high = blocks.min(axis=0), blocks.max(axis=0)
    peaks = np.where(-low > high, low, high)
    relative = blocks / np.where(peaks == 0, 1, peaks)  # whose squares cannot overflow
    importance = relative * relative
    scales, gains = [], []
    for peak_code in PEAK_CODES:
        codes = np.clip(np.rint(relative * peak_code), INT4.lowest, INT4.highest)
        weighted = importance * codes
        agreement, norm = np.einsum("kb,kb->b", weighted, relative), np.einsum("kb,kb->b", weighted, codes)
        scales.append(agreement / np.maximum(norm, 1))
        gains.append(agreement * scales[-1])  # by which the squared error falls
    best: np.ndarray = np.choose(np.argmax(gains, axis=0), scales) * peaks
    return best


def _codes(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    codes: np.ndarray = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)), INT4.lowest, INT4.highest)
    return codes
