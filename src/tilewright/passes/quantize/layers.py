"""The products of data and weights in a graph, and the graph with their operands rounded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, emit
from tilewright.ir.contraction import contraction_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT16, FLOAT32, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.intrinsics import select_intrinsic
from tilewright.operators.elementwise import cast
from tilewright.passes.quantize.operands import quantized_form
from tilewright.passes.simplify import is_fixed_in
from tilewright.target import Target

MIN_DEPTH = 16  # a shallower product, such as that of an image's three colours, gains little and loses much


@dataclass(frozen=True)
class Layer:
    node: Node
    data: int  # operand positions
    weights: int
    channels: int  # the data's axis that is summed over
    weights_channels: int
    summed: tuple[int, ...]  # all the weights' axes that are
    column: tuple[Expr, ...]  # an index of the weights for each of the result, with zeros along those
    has_taps: bool  # whether the sum has other axes than the channels


class Rounded(NamedTuple):
    data: Tensor
    weights: Tensor
    correction: Tensor | None = None  # to add to each column of the result


Rounding = Callable[[Layer, Tensor, Tensor], Rounded | None]  # None leaves a layer alone


def layers_in(graph: Graph) -> Iterator[Layer]:
    fixed = is_fixed_in(graph)
    for node in graph.nodes:
        definition = node.definition
        if not isinstance(definition, Compute) or (found := contraction_of(definition)) is None:
            continue
        tensors = dict(zip(definition.operands, node.inputs, strict=True))
        data, weights = sorted((found.left, found.right), key=lambda load: tensors[load.value] in fixed)
        x, w, over = tensors[data.value], tensors[weights.value], definition.reduce_axes
        is_float32 = x.dtype is w.dtype is definition.dtype is FLOAT32
        if x in fixed or w not in fixed or not is_float32:
            continue
        if (narrow := quantized_form(w[axes_of(w.shape)])) and narrow.code.dtype is not FLOAT16:
            continue
        depths = [axis for axis in over if axis in data.args and axis in weights.args and not axis.is_const]
        if len(depths) != 1 or not isinstance(extent := depths[0].extent, int) or extent < MIN_DEPTH:
            continue
        channels, weights_channels = data.args.index(depths[0]), weights.args.index(depths[0])
        if x.shape[channels] == w.shape[weights_channels]:  # calibration pairs them one to one
            summed = tuple(n for n, i in enumerate(weights.args) if not i.variables.isdisjoint(over))
            yield Layer(
                node,
                definition.operands.index(data.value),
                definition.operands.index(weights.value),
                channels,
                weights_channels,
                summed,
                tuple(i * (n not in summed) for n, i in enumerate(weights.args)),
                sum(not axis.is_const for axis in over) > 1,
            )


def with_rounding(
    graph: Graph, rounding: Rounding, only: Tensor | None = None, groups: Sequence[Sequence[Layer]] = ()
) -> Graph:
    """With `only`, an input, each run rounds just the group of that number."""
    groups = groups or [list(layers_in(graph))]
    layers = {layer.node: (number, layer) for number, group in enumerate(groups) for layer in group}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in layers:
            return None
        number, layer = layers[node]
        with builder.originating(*node.origins), builder.rounding_as_written():
            if (found := rounding(layer, inputs[layer.data], inputs[layer.weights])) is None:
                return None
            y = _product(layer, inputs, found)
            if only is None:
                return [y]
            exact = emit(node.definition, inputs).output
            return [compute(y.shape, lambda *i: scalar.where(scalar.eq(only[()], number), y[i], exact[i]))]

    with builder.scope():
        return transform(graph, visit)


def to_16_bits(dtype: DType, target: Target, layer: Layer, x: Tensor, w: Tensor) -> Rounded | None:
    """A convolution with taps reads each weight many times, and has Winograd's method, so only tensor cores gain."""
    has_instruction = select_intrinsic(target.intrinsics, [dtype], [dtype]) is not None
    if layer.has_taps and not (target.gpu and has_instruction):
        return None
    return Rounded(_through(dtype, x) if has_instruction else x, _through(dtype, w))


def _through(dtype: DType, x: Tensor) -> Tensor:
    """Rounds before any padding, so that what made the values can store them narrow."""
    source = x.node.definition
    if isinstance(source, Compute) and source.is_padding and scalar.const(0, FLOAT32) in source.body.args:
        return emit(source, [_through(dtype, x.node.inputs[0])]).output
    return cast(cast(x, dtype), FLOAT32)


def _product(layer: Layer, inputs: Sequence[Tensor], rounded: Rounded) -> Tensor:
    new, correction = {layer.data: rounded.data, layer.weights: rounded.weights}, rounded.correction
    y = emit(layer.node.definition, [new.get(n, tensor) for n, tensor in enumerate(inputs)]).output
    return y if correction is None else compute(y.shape, lambda *i: y[i] + correction[layer.column])
