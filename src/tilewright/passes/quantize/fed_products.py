"""Products of two bfloat16 activations, as in attention, on a processor with tile registers.

Their right operand must be packed on every run, which only many rows repay.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, emit
from tilewright.ir.contraction import best_way_round, contraction_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import BFLOAT16, FLOAT32
from tilewright.ir.expr import ZERO, Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.quantized import QuantizedOperand
from tilewright.passes.attention.match import attention_in
from tilewright.passes.quantize.factors import Factor
from tilewright.passes.quantize.floats import half_precision_matmul
from tilewright.passes.quantize.layers import rounded_to
from tilewright.schedule.tensorization import bfloat16_tiles, repays_packing
from tilewright.target import Target


def round_attention(graph: Graph, target: Target) -> Graph:
    """Rounds the operands of attention's two products to bfloat16, where the target gains by that."""
    if bfloat16_tiles(target) is None:
        return graph
    readers, outputs = graph.readers(), set(graph.outputs)
    products: set[Node] = set()
    for node in graph.nodes:
        attention = attention_in(node, readers, outputs)
        if attention is not None and attention.dtype is FLOAT32 and repays_packing(attention.rows, [attention.key]):
            products |= {node, attention.products}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in products or any(tensor.dtype is not FLOAT32 for tensor in inputs):
            return None
        with builder.originating(*node.origins), builder.rounding_as_written():
            return emit(node.definition, [rounded_to(BFLOAT16, tensor) for tensor in inputs]).outputs

    with builder.scope():
        return transform(graph, visit)


def pad_fed_products(graph: Graph, target: Target) -> Graph:
    """Pads their sums to whole instructions. That would hide attention from the pass that takes it by blocks."""
    intrinsic = bfloat16_tiles(target)
    if intrinsic is None:
        return graph

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        definition = node.definition
        if not isinstance(definition, Compute) or (found := contraction_of(definition)) is None or found.has_weights:
            return None
        product, k = best_way_round(found), definition.reduce_axes[-1]
        if not product.left.dtype is product.right.dtype is BFLOAT16 or definition.dtype is not FLOAT32:
            return None
        is_whole = scalar.mod(k.extent, intrinsic.k_multiple(k.extent)) is ZERO
        if is_whole or not repays_packing(product.rows, [k, *product.columns]):
            return None

        def factor(load: Expr) -> Factor:
            tensor = inputs[definition.operands.index(load.value)]
            return Factor(tensor[load.args], QuantizedOperand(tensor[axes_of(tensor.shape)]))

        with builder.originating(*node.origins):
            element = half_precision_matmul(definition, factor(product.left), factor(product.right), intrinsic)
            return None if element is None else [compute(definition.shape, lambda *_: element)]

    with builder.scope():
        return transform(graph, visit)
