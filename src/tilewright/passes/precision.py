"""Rounds the operands of a graph's products to fewer bits, and widens them again. `narrow_products` does the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, constant, emit
from tilewright.ir.contraction import as_contraction, is_windowed
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, SMALL_INT8, UINT8
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.interpret import constant_value
from tilewright.ops.elementwise import cast
from tilewright.ops.reduction import reduce
from tilewright.passes.codes import coded
from tilewright.passes.simplify import is_fixed_in
from tilewright.target import Target

MIN_DEPTH = 16  # a shallower product, such as that of an image's three colours, gains little and loses much
QUIETEST = 1e-3  # of the loudest channel: one that calibration finds quieter may just have been missed


@dataclass(frozen=True)
class Layer:
    """A product of data and weights."""

    node: Node
    data: int  # operand positions
    weights: int
    depth: int  # the data's axis that is summed over, which for a convolution is its channels
    weights_depth: int
    summed: tuple[int, ...]  # all the weights' axes that are
    is_windowed: bool

    @property
    def is_convolution(self) -> bool:
        return self.is_windowed or self.depth != self.node.inputs[self.data].rank - 1


Range = tuple[np.ndarray, np.ndarray]  # the least and greatest value of each channel
Rounding = Callable[[Layer, Tensor, Tensor], tuple[Tensor, Tensor] | None]  # None leaves a layer alone


def layers_in(graph: Graph) -> Iterator[Layer]:
    fixed = is_fixed_in(graph)
    for node in graph.nodes:
        definition = node.definition
        if not isinstance(definition, Compute) or (found := as_contraction(definition)) is None:
            continue
        tensors = dict(zip(definition.operands, node.inputs, strict=True))
        data, weights = sorted((found.left, found.right), key=lambda load: tensors[load.value] in fixed)
        x, w, over = tensors[data.value], tensors[weights.value], definition.reduce_axes
        depths = [axis for axis in over if axis in data.args and axis in weights.args and not axis.is_const]
        if x in fixed or w not in fixed or not (x.dtype is w.dtype is FLOAT32) or coded(w[axes_of(w.shape)]):
            continue
        if len(depths) == 1 and isinstance(extent := depths[0].extent, int) and extent >= MIN_DEPTH:
            positions = map(definition.operands.index, (data.value, weights.value))
            summed = tuple(n for n, i in enumerate(weights.args) if not i.variables.isdisjoint(over))
            at = data.args.index(depths[0]), weights.args.index(depths[0])
            yield Layer(node, next(positions), next(positions), *at, summed, is_windowed(data, *over))


def with_rounding(graph: Graph, rounding: Rounding, only: Tensor | None = None) -> Graph:
    """With `only`, an input, each run rounds just the layer of that number."""
    layers = {layer.node: (number, layer) for number, layer in enumerate(layers_in(graph))}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in layers:
            return None
        (number, layer), rounded = layers[node], list(inputs)
        with builder.originating(*node.origins):
            if (found := rounding(layer, inputs[layer.data], inputs[layer.weights])) is None:
                return None
            rounded[layer.data], rounded[layer.weights] = found
            y = emit(node.definition, rounded).output
            if only is None:
                return [y]
            exact = emit(node.definition, inputs).output
            return [compute(y.shape, lambda *i: scalar.where(scalar.eq(only[()], number), y[i], exact[i]))]

    with builder.scope():
        return transform(graph, visit)


def with_ranges(graph: Graph, layers: Sequence[Layer]) -> Graph:
    """The graph that gives each layer's `Range` instead of its own outputs."""
    outputs = []
    with builder.scope():
        for layer in layers:
            x = layer.node.inputs[layer.data]
            outputs += [reduce(end, x, [n for n in range(x.rank) if n != layer.depth]) for end in ("min", "max")]
    return Graph(graph.inputs, tuple(outputs), graph.effects)


def to_bfloat16(target: Target, layer: Layer, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor] | None:
    """A convolution with taps reads each weight many times, and has Winograd's method, so it would gain nothing."""
    if layer.is_windowed:
        return None
    x = cast(cast(x, BFLOAT16), FLOAT32) if target.dot(BFLOAT16, BFLOAT16) else x
    return x, cast(cast(w, BFLOAT16), FLOAT32)


def to_int8(
    target: Target, ranges: Mapping[Node, Range], layer: Layer, x: Tensor, w: Tensor
) -> tuple[Tensor, Tensor] | None:
    weights = constant_value(w)
    if weights is None or not np.isfinite(weights).all():
        return None
    if not layer.is_convolution:
        dot = next((dot for dot in target.dots if dot.left.bytes == 1), None)
        largest = SMALL_INT8.highest if dot and dot.right is SMALL_INT8 else INT8.highest
        return _by_rows(x), _by_columns(weights, layer.summed, largest)
    if layer.node not in ranges:
        return None
    # A loud channel gives some of its range to its weights, so that one step suits every channel of the data.
    low, high = np.minimum(ranges[layer.node][0], 0), np.maximum(ranges[layer.node][1], 0)
    others = tuple(n for n in range(weights.ndim) if n != layer.weights_depth)
    columns = np.abs(weights) / _above_zero(np.abs(weights).max(layer.summed, keepdims=True), 0)
    balance = np.sqrt(_above_zero(high - low, QUIETEST) / _above_zero(columns.max(others), QUIETEST))
    data = _inside_padding(x, layer.depth, lambda inner: _by_range(inner, layer.depth, balance, (low, high)))
    return data, _by_columns(weights * np.expand_dims(balance, others), layer.summed, INT8.highest)


def _above_zero(values: np.ndarray, share: float) -> np.ndarray:
    found: np.ndarray = np.maximum(values, share * values.max(initial=0))
    return np.where(found > 0, found, 1).astype(np.float32)


def _by_columns(weights: np.ndarray, summed: tuple[int, ...], largest: float) -> Tensor:
    steps = _above_zero(np.abs(weights).max(summed, keepdims=True) / np.float32(largest), 0)
    codes, scales = constant(np.rint(weights / steps).astype(np.int8)), constant(steps)
    return compute(
        codes.shape, lambda *i: _widened(codes[i]) * scales[[0 if n in summed else j for n, j in enumerate(i)]]
    )


def _by_rows(x: Tensor) -> Tensor:
    """Each row has its own step, found as the model runs."""
    peaks = reduce("max", x, [x.rank - 1], of=scalar.absolute)
    steps = compute(peaks.shape, lambda *i: peaks[i] / INT8.highest)
    factors = compute(peaks.shape, lambda *i: INT8.highest / peaks[i])  # for a row of zeros the codes are NaN, and so 0
    codes = compute(x.shape, lambda *i: scalar.cast(scalar.round_even(x[i] * factors[i[:-1]]), INT8))
    return compute(x.shape, lambda *i: _widened(codes[i]) * steps[i[:-1]])


def _by_range(x: Tensor, axis: int, balance: np.ndarray, limits: Range) -> Tensor:
    """`x / balance` in 256 steps between its limits."""
    low, high = float((limits[0] / balance).min()), float((limits[1] / balance).max())
    step = (high - low) / UINT8.highest or 1.0
    zero, factors = round(-low / step), constant(1 / (balance * step), FLOAT32)
    codes = compute(x.shape, lambda *i: scalar.cast(scalar.round_even(x[i] * factors[i[axis]]) + zero, UINT8))
    return compute(x.shape, lambda *i: _widened(scalar.cast(codes[i], INT32) - zero) * step)


def _inside_padding(x: Tensor, axis: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Changes the data before it is padded with zeros, so that the kernel that makes it can."""
    made = x.node.definition
    if isinstance(made, Compute) and made.is_padding and made.body.args[2] is scalar.const(0, x.dtype):
        (load,) = made.loads
        if len(load.args) == x.rank and load.args[axis] is made.axes[axis] and load.value.shape[axis] == x.shape[axis]:
            return emit(made, [change(x.node.inputs[0])]).output
    return change(x)


def _widened(code: Expr) -> Expr:
    return scalar.cast(scalar.cast(code, INT32), FLOAT32)
