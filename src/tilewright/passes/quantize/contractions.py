"""Has each product of widened operands read the narrow ones, in the types that the target's instructions take."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.ir import builder
from tilewright.ir.builder import compute
from tilewright.ir.contraction import best_way_round, contraction_of, factors_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT16, FLOAT32, INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.passes.quantize.factors import Factor
from tilewright.passes.quantize.floats import half_precision_matmul, weight_only_matmul
from tilewright.passes.quantize.integers import integer_matmul
from tilewright.passes.quantize.operands import is_low_precision, quantized_form
from tilewright.passes.reindex import contraction_in
from tilewright.passes.simplify import is_fixed_in
from tilewright.target import Target


def use_low_precision_operands(graph: Graph, target: Target) -> Graph:
    if not any(is_low_precision(tensor.dtype) for node in graph.nodes for tensor in (*node.inputs, *node.outputs)):
        return graph
    fixed, is_product = is_fixed_in(graph), functools.cache(contraction_in)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        definition = node.definition
        if (
            not isinstance(definition, Compute)
            or definition.dtype not in (FLOAT32, INT32)
            or not is_product(definition)
        ):
            return None
        weights = {new for old, new in zip(node.inputs, inputs, strict=True) if old in fixed}
        factors = _factors(definition, inputs, weights)
        with builder.originating(*node.origins):
            value = factors and _product(definition, *factors, factors[1].value in weights, target)
            return None if value is None else [compute(definition.shape, lambda *_: value)]

    with builder.scope():
        return transform(graph, visit)


def _factors(definition: Compute, inputs: Sequence[Tensor], weights: set[Tensor]) -> tuple[Expr, Expr] | None:
    """The two loads, with the weights last."""
    found = contraction_of(definition)  # None in groups, where the data's index depends on the filter
    way = None if found is None else best_way_round(found)
    if (loads := factors_of(definition.body) if way is None else (way.left, way.right)) is None:
        return None
    left, right = (inputs[definition.operands.index(e.value)][e.args] for e in loads)
    if left.op != "load" or right.op != "load":
        return None
    if definition.dtype is INT32 and (left.dtype.is_float or right.dtype.is_float):  # that cast truncates
        return None
    return (right, left) if left.value in weights and right.value not in weights else (left, right)


def _product(definition: Compute, left: Expr, right: Expr, has_weights: bool, target: Target) -> Expr | None:
    x, w = map(_factor, (left, right))
    if w is None or (w.quantized.code.dtype is FLOAT16 and not target.gpu):  # a CPU is slow to widen those
        return None
    if x is not None and x.quantized.code.dtype.is_integer and w.quantized.code.dtype.is_integer:
        found = integer_matmul(definition, x, w, has_weights, target)
    elif x is not None and x.quantized.code.dtype is w.quantized.code.dtype and (has_weights or target.gpu):
        found = half_precision_matmul(definition, x, w, target)
    else:
        found = None
    return weight_only_matmul(definition, left, w) if found is None and has_weights else found


def _factor(load: Expr) -> Factor | None:
    found = quantized_form(load.value[axes_of(load.value.shape)])
    return None if found is None else Factor(load, found)
