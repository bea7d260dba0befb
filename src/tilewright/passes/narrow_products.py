"""Has a product of widened operands read the narrow ones, in the types that the target's dot products take.

Quantised operands are multiplied as integers, exactly, and scaled afterwards. Where the instruction takes 16 bits,
the zero points are subtracted first. Where it takes bytes, they come out of the sum instead:

    sum of (x - a) * (w - b)  =  sum of x * w  -  a * sum of (w - b)  -  b * sum of x
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.contraction import Contraction, as_contraction, best_way_round, is_windowed
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, SMALL_INT8, DType
from tilewright.ir.expr import Expr, as_size, index
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.interpret import constant_value
from tilewright.ir.rewrite import renaming
from tilewright.passes.codes import Coded, coded, is_narrow
from tilewright.passes.reindex import Reindexed, refined
from tilewright.passes.simplify import is_fixed_in
from tilewright.target import Dot, Target

MAX_EXACT_DEPTH = 2**31 // 255**2  # a longer sum could overflow, which one of floats would not


@dataclass(frozen=True)
class _Factor:
    load: Expr  # of a tensor
    coded: Coded  # over that tensor's own axes

    def at(self, e: Expr) -> Expr:
        """An expression of the tensor's axes, where the product reads it."""
        return renaming(axes_of(self.load.value.shape), self.load.args)(e)

    @property
    def zero(self) -> Expr:
        return scalar.const(0, INT32) if self.coded.zero is None else self.coded.zero

    @property
    def difference(self) -> Expr:
        return scalar.cast(self.coded.code, INT32) - self.zero

    def stored(self, value: Expr, padding: Expr, dtype: DType, depth: _Depth) -> Expr:
        """The load, from a new tensor of these values that is padded along the depth."""
        old, inside = self.load.value.shape, self.coded.inside
        shape = [depth.axis.extent if i is depth.old else size for i, size in zip(self.load.args, old, strict=True)]

        def element(*at: Expr) -> Expr:
            is_real = scalar.all_of(i < size for i, size in zip(at, old, strict=True))
            moved = renaming(axes_of(old), at)
            return scalar.where(is_real & moved(inside), *(scalar.cast(moved(e), dtype) for e in (value, padding)))

        return compute(shape, element)[[depth.axis if i is depth.old else i for i in self.load.args]]


@dataclass(frozen=True)
class _Depth:
    """The axis of a sum along which a dot product takes its few steps at once."""

    old: Expr
    axis: Expr  # longer, if the old one was no multiple of that many
    summed: tuple[Expr, ...]  # all the sum's axes, with this one last


def narrow_products(graph: Graph, target: Target) -> Graph:
    if not any(is_narrow(tensor.dtype) for node in graph.nodes for tensor in (*node.inputs, *node.outputs)):
        return graph
    fixed = is_fixed_in(graph)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        definition = node.definition
        if not isinstance(definition, Compute) or definition.dtype not in (FLOAT32, INT32) or not definition.combiner:
            return None
        if as_contraction(refined(Reindexed(definition, definition.axes), lambda c: c.loads).compute) is None:
            return None
        weights = {new for old, new in zip(node.inputs, inputs, strict=True) if old in fixed}
        factors = _factors(Node(definition, inputs), weights)
        with builder.originating(*node.origins):
            value = factors and _product(definition, *factors, factors[1].value in weights, target)
            return None if value is None else [compute(definition.shape, lambda *_: value)]

    with builder.scope():
        return transform(graph, visit)


def _factors(node: Node, weights: set[Tensor]) -> tuple[Expr, Expr] | None:
    """The two loads, with the weights last."""
    definition = node.definition
    assert isinstance(definition, Compute)
    found = as_contraction(definition)
    if found is None:  # in groups, where the data's index depends on the filter
        loads = [e.args[0] if e.op == "cast" else e for e in definition.body.args]
        found = Contraction(loads[0], loads[1], (), (), ())
    found = best_way_round(found)
    left, right = (node.inputs[definition.operands.index(e.value)][e.args] for e in (found.left, found.right))
    if left.op != "load" or right.op != "load":
        return None
    return (right, left) if left.value in weights and right.value not in weights else (left, right)


def _product(definition: Compute, left: Expr, right: Expr, has_weights: bool, target: Target) -> Expr | None:
    x, w = (coded(load.value[axes_of(load.value.shape)]) for load in (left, right))
    if w is not None and w.code.dtype is BFLOAT16:
        is_paired = x is not None and x.code.dtype is BFLOAT16
        data = _Factor(left, x) if x is not None and is_paired else left
        return _of_bfloats(definition, data, _Factor(right, w), target) if has_weights else None
    if x is None or w is None or x.code.dtype is BFLOAT16:
        return None
    factors, size = (_Factor(left, x), _Factor(right, w)), index(scalar.product(definition.reduce_shape))
    if definition.dtype is FLOAT32 and not (has_weights and size.hi <= MAX_EXACT_DEPTH):
        return None
    scales = [factor.at(factor.coded.scale) for factor in factors if factor.coded.scale is not None]
    if any(not e.variables.isdisjoint(definition.reduce_axes) for e in (*scales, *(f.at(f.zero) for f in factors))):
        return None
    data, weights = factors[0], _centred(factors[1]) if has_weights else factors[1]
    bytes_dots = (dot for dot in target.dots if dot.left.bytes == 1)
    dot = next((dot for dot in bytes_dots if dot.right is INT8 or weights.coded.code.dtype is dot.right), None)
    if (depth := _depth(definition, left, right, dot.steps if dot else 2)) is None:
        return None
    sums = _of_bytes(data, weights, dot, depth) if dot else _of_differences(data, weights, depth)
    scale = functools.reduce(operator.mul, scales, scalar.const(1, definition.dtype))
    return scalar.cast(compute(definition.shape, lambda *_: sums)[definition.axes], definition.dtype) * scale


def _centred(weights: _Factor) -> _Factor:
    """With the zero point taken out, and in the smallest type that then holds them, if that is still a byte."""
    shape, found = weights.load.value.shape, weights.coded
    values = constant_value(compute(shape, lambda *_: scalar.where(found.inside, weights.difference, 0)))
    low, high = (values.min(initial=0), values.max(initial=0)) if values is not None else (-math.inf, math.inf)
    dtype = next((dtype for dtype in (SMALL_INT8, INT8) if dtype.lowest <= low and high <= dtype.highest), None)
    return weights if dtype is None else _Factor(weights.load, Coded(constant(values, dtype)[axes_of(shape)]))


def _depth(definition: Compute, left: Expr, right: Expr, count: int) -> _Depth | None:
    """The longest axis that indexes each operand plainly, or else one that needs no padding."""

    def is_plain(axis: Expr, load: Expr) -> bool:
        uses = [(i, size) for i, size in zip(load.args, load.value.shape, strict=True) if axis in i.variables]
        return uses == [(axis, axis.extent)]

    axes = [axis for axis in definition.reduce_axes if not axis.is_const]
    for axis in (axis for axis in reversed(axes) if is_plain(axis, right)):
        others, length = [other for other in axes if other is not axis], scalar.ceildiv(axis.extent, count) * count
        if is_plain(axis, left):
            return _Depth(axis, longer := reduce_axis(as_size(length)), (*others, longer))
        if length is index(axis.extent) and not is_windowed(left, axis):
            return _Depth(axis, axis, (*others, axis))
    return None


def _of_differences(x: _Factor, w: _Factor, depth: _Depth) -> Expr:
    nothing = scalar.const(0, INT32)
    is_byte = w.zero is nothing and w.coded.code.dtype.is_signed
    data = x.stored(x.difference, nothing, INT16, depth)
    weights = w.stored(w.difference, nothing, INT8 if is_byte else INT16, depth)
    return total(scalar.cast(data, INT32) * scalar.cast(weights, INT32), depth.summed)


def _of_bytes(x: _Factor, w: _Factor, dot: Dot, depth: _Depth) -> Expr:
    def recoded(factor: _Factor, dtype: DType) -> tuple[Expr, Expr]:
        """The load and the zero point, both shifted into the range of another type."""
        shift = 128 * (factor.coded.code.dtype.is_signed - dtype.is_signed)
        zero = factor.zero + shift
        load = factor.stored(scalar.cast(factor.coded.code, INT32) + shift, zero, dtype, depth)
        return scalar.cast(load, INT32), factor.at(zero)

    (data, a), (weights, b) = recoded(x, dot.left), recoded(w, dot.right)
    sums, nothing = total(data * weights, depth.summed), scalar.const(0, INT32)
    for zero, term in ((a, weights - b), (b, data)):
        sums = sums if zero is nothing else sums - zero * total(term, depth.summed)
    return sums


def _of_bfloats(definition: Compute, x: _Factor | Expr, w: _Factor, target: Target) -> Expr | None:
    """Without an instruction for them, narrow weights only save traffic, which matters little in a convolution."""
    left, dot = x.load if isinstance(x, _Factor) else x, target.dot(BFLOAT16, BFLOAT16)
    depth = _depth(definition, left, w.load, dot.steps) if dot and isinstance(x, _Factor) else None

    def narrow(factor: _Factor, depth: _Depth) -> Expr:
        return scalar.cast(factor.stored(factor.coded.code, scalar.const(0, BFLOAT16), BFLOAT16, depth), FLOAT32)

    if depth is not None and isinstance(x, _Factor):
        return total(narrow(x, depth) * narrow(w, depth), depth.summed)
    axes = tuple(axis for axis in definition.reduce_axes if not axis.is_const)
    if is_windowed(left, *axes) or not axes:
        return None
    return total(scalar.cast(left, FLOAT32) * narrow(w, _Depth(axes[-1], axes[-1], axes)), axes)
