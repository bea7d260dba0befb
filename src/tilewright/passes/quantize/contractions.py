"""Makes each contraction of widened operands read the low-precision values, in the types of the target's instructions.

    sum of (float32(a[i, k]) * s) * (float32(b[k, j]) * t)    ->    float32(sum of a[i, k] * b[k, j]) * (s * t)

This module finds the two operands and picks one of the rewrites in `integers.py` and `floats.py`.
"""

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
from tilewright.ir.intrinsics import select_intrinsic
from tilewright.ir.quantized import is_low_precision, quantized_form
from tilewright.passes.quantize.factors import Factor
from tilewright.passes.quantize.floats import half_precision_matmul, weight_only_matmul
from tilewright.passes.quantize.integers import integer_matmul
from tilewright.passes.reindex import contraction_in
from tilewright.passes.simplify import constant_tensors
from tilewright.schedule.tensorization import repays_packing
from tilewright.target import Target


def use_low_precision_operands(graph: Graph, target: Target) -> Graph:
    if not any(is_low_precision(tensor.dtype) for node in graph.nodes for tensor in (*node.inputs, *node.outputs)):
        return graph
    constants = constant_tensors(graph)
    is_contraction = functools.cache(contraction_in)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        definition = node.definition
        if not isinstance(definition, Compute) or definition.dtype not in (FLOAT32, INT32):
            return None
        if not is_contraction(definition):
            return None
        weights = {new for old, new in zip(node.inputs, inputs, strict=True) if old in constants}
        loads = _operand_loads(definition, inputs, weights)
        if loads is None:
            return None
        left, right = loads
        with builder.originating(*node.origins):
            element = _rewritten(definition, left, right, target, has_weights=right.value in weights)
            return None if element is None else [compute(definition.shape, lambda *_: element)]

    with builder.scope():
        return transform(graph, visit)


def _operand_loads(definition: Compute, inputs: Sequence[Tensor], weights: set[Tensor]) -> tuple[Expr, Expr] | None:
    """Returns the two factors as loads of the node's inputs, with the weights last."""
    if (contraction := contraction_of(definition)) is not None:
        contraction = best_way_round(contraction)
        factors = contraction.left, contraction.right
    elif (grouped := factors_of(definition.body)) is not None:
        factors = grouped  # In a grouped convolution, the data's index depends on the filter.
    else:
        return None
    left, right = (inputs[definition.operands.index(load.value)][load.args] for load in factors)
    if left.op != "load" or right.op != "load":
        return None
    if definition.dtype is INT32 and (left.dtype.is_float or right.dtype.is_float):
        return None  # The cast to an integer truncates, so it is no widening.
    if left.value in weights and right.value not in weights:
        return right, left
    return left, right


def _rewritten(definition: Compute, left: Expr, right: Expr, target: Target, *, has_weights: bool) -> Expr | None:
    """Returns an element of the contraction, computed from low-precision operands, if any rewrite applies."""
    x, w = _as_factor(left), _as_factor(right)
    if w is None:
        return None
    if w.dtype is FLOAT16 and not target.gpu:
        return None  # A CPU is slow to widen float16.
    element = None
    if x is not None and x.dtype.is_integer and w.dtype.is_integer:
        element = integer_matmul(definition, x, w, target, has_weights=has_weights)
    elif x is not None and x.dtype is w.dtype:
        intrinsic = select_intrinsic(target.fast_intrinsics, [x.dtype], [w.dtype])
        if intrinsic and (has_weights or target.gpu):
            element = half_precision_matmul(definition, x, w, intrinsic)
        elif intrinsic and intrinsic.scope == "tile" and _has_many_rows(definition):
            element = half_precision_matmul(definition, x, w, intrinsic=None)  # which `pad_fed_products` finishes
    if element is None and has_weights:
        element = weight_only_matmul(definition, left, w)
    return element


def _has_many_rows(definition: Compute) -> bool:
    product = contraction_of(definition)
    return product is not None and repays_packing(product.rows, [*definition.reduce_axes, *product.columns])


def _as_factor(load: Expr) -> Factor | None:
    tensor = load.value
    operand = quantized_form(tensor[axes_of(tensor.shape)])
    return None if operand is None else Factor(load, operand)
