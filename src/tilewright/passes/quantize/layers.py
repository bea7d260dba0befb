"""Finds the layers of a graph, its float32 contractions of data and weights, and rounds their operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, emit
from tilewright.ir.contraction import contraction_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT16, FLOAT32, DType
from tilewright.ir.expr import ZERO, Expr
from tilewright.ir.graph import Definition, Graph, Node, Tensor, transform
from tilewright.ir.intrinsics import select_intrinsic
from tilewright.ir.quantized import quantized_form
from tilewright.operators.elementwise import cast
from tilewright.passes.simplify import constant_tensors
from tilewright.target import Target

MIN_CHANNELS = 16  # a layer with fewer input channels, such as an image's three, gains little speed and loses accuracy
MAX_MOVES = 6  # that a rounding is taken back through; later passes look through only so many nodes


@dataclass(frozen=True)
class Layer:
    """A contraction of data and weights over input channels, and in a convolution over taps too."""

    node: Node
    data_position: int  # among the node's inputs
    weights_position: int
    data_channel_axis: int
    weights_channel_axis: int
    weights_reduce_axes: tuple[int, ...]  # the channels and the taps
    output_channel: tuple[Expr, ...]  # the weights' indices over the result's axes, with zeros on the reduced axes
    has_taps: bool


class RoundedOperands(NamedTuple):
    """The float32 tensors that replace a layer's operands, and what to add to each of its output channels."""

    data: Tensor
    weights: Tensor
    bias_correction: Tensor | None = None
    may_round_data: bool = False


# Given a layer, its data and its weights, a rounding returns new operands, or None to leave the layer in float32.
Rounding = Callable[[Layer, Tensor, Tensor], RoundedOperands | None]


def layers_in(graph: Graph) -> Iterator[Layer]:
    constants = constant_tensors(graph)
    for node in graph.nodes:
        if (layer := _as_layer(node, constants)) is not None:
            yield layer


def _as_layer(node: Node, constants: set[Tensor]) -> Layer | None:
    definition = node.definition
    if not isinstance(definition, Compute) or (contraction := contraction_of(definition)) is None:
        return None
    tensors = dict(zip(definition.operands, node.inputs, strict=True))
    data, weights = contraction.left, contraction.right
    if tensors[data.value] in constants:
        data, weights = weights, data
    x, w = tensors[data.value], tensors[weights.value]
    is_float32 = x.dtype is w.dtype is definition.dtype is FLOAT32
    if x in constants or w not in constants or not is_float32:
        return None
    stored = quantized_form(w[axes_of(w.shape)])
    if stored is not None and stored.value.dtype is not FLOAT16:
        return None  # The model has quantised this layer itself.

    reduce_axes = [axis for axis in definition.reduce_axes if not axis.is_const]
    channels = [axis for axis in reduce_axes if axis in data.args and axis in weights.args]
    if len(channels) != 1:
        return None
    (channel,) = channels
    if not isinstance(channel.extent, int) or channel.extent < MIN_CHANNELS:
        return None
    data_channel_axis, weights_channel_axis = data.args.index(channel), weights.args.index(channel)
    if x.shape[data_channel_axis] != w.shape[weights_channel_axis]:
        return None  # Calibration pairs the channels of the two one to one.
    reduced = tuple(axis for axis, i in enumerate(weights.args) if not i.variables.isdisjoint(reduce_axes))
    return Layer(
        node,
        data_position=definition.operands.index(data.value),
        weights_position=definition.operands.index(weights.value),
        data_channel_axis=data_channel_axis,
        weights_channel_axis=weights_channel_axis,
        weights_reduce_axes=reduced,
        output_channel=tuple(ZERO if axis in reduced else i for axis, i in enumerate(weights.args)),
        has_taps=len(reduce_axes) > 1,
    )


def with_rounding(
    graph: Graph, rounding: Rounding, selector: Tensor | None = None, groups: Sequence[Sequence[Layer]] = ()
) -> Graph:
    """Returns the graph with the operands of its layers rounded.

    Given a `selector`, a scalar input of the graph, each run rounds only the one of the `groups` that it numbers.
    """
    groups = groups or [list(layers_in(graph))]
    layers = {layer.node: (number, layer) for number, group in enumerate(groups) for layer in group}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in layers:
            return None
        number, layer = layers[node]
        with builder.originating(*node.origins), builder.rounding_as_written():
            operands = rounding(layer, inputs[layer.data_position], inputs[layer.weights_position])
            if operands is None:
                return None
            y = _on_rounded_operands(layer, inputs, operands)
            if selector is None:
                return [y]
            exact = emit(node.definition, inputs).output
            return [compute(y.shape, lambda *i: scalar.where(scalar.eq(selector[()], number), y[i], exact[i]))]

    with builder.scope():
        return transform(graph, visit)


def to_16_bits(dtype: DType, target: Target, layer: Layer, x: Tensor, w: Tensor) -> RoundedOperands | None:
    """Rounds the weights to `dtype`, and the data too if the target has an instruction that multiplies in it.

    A convolution with taps reads each weight many times and can use Winograd's method, so only a matrix unit gains.
    """
    intrinsic = select_intrinsic(target.fast_intrinsics, [dtype], [dtype])
    if layer.has_taps and not (intrinsic and intrinsic.scope in ("tile", "warp")):
        return None
    data = rounded_to(dtype, x) if intrinsic else x
    return RoundedOperands(data, rounded_to(dtype, w))


def rounded_to(dtype: DType, x: Tensor) -> Tensor:
    """Rounds before any views and zero padding, so that the kernel that produces the values can store 16 bits."""
    moves: list[Definition] = []
    while len(moves) < MAX_MOVES and _keeps_every_element(x.node):
        moves.append(x.node.definition)
        (x,) = x.node.inputs
    x = cast(cast(x, dtype), FLOAT32)
    for move in reversed(moves):
        x = emit(move, [x]).output
    return x


def _keeps_every_element(node: Node) -> bool:
    """Whether a node only rearranges its input, or pads it with zeros."""
    move = node.definition
    if not isinstance(move, Compute) or move.reducer or len(node.inputs) != 1:
        return False
    if move.is_padding:
        return scalar.const(0, FLOAT32) in move.body.args
    is_view = move.body.op == "load" and not any(i.sources for i in move.body.args)
    return is_view and node.inputs[0].size == node.output.size


def _on_rounded_operands(layer: Layer, inputs: Sequence[Tensor], rounded: RoundedOperands) -> Tensor:
    operands = list(inputs)
    operands[layer.data_position] = rounded.data
    operands[layer.weights_position] = rounded.weights
    with builder.rounding_data(rounded.may_round_data):
        y = emit(layer.node.definition, operands).output
    correction = rounded.bias_correction
    if correction is None:
        return y
    return compute(y.shape, lambda *i: y[i] + correction[layer.output_channel])
