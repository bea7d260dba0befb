"""Folds a scale for each column, such as a batch norm's, into the weights of the contraction before it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import Operands, constant
from tilewright.ir.contraction import is_weight
from tilewright.ir.definitions import Compute
from tilewright.ir.evaluate import evaluate_compute
from tilewright.ir.expr import Expr, walk
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter, renaming


@dataclass(frozen=True)
class _Affine:
    """Part of a reader's body that is `scale * sum + shift`, and the only way in which it uses the sum."""

    whole: Expr
    read: Expr
    scale: Expr
    shift: Expr
    weights: Expr  # the load of the weights in the sum
    axis: int | None  # of the sum, along which the scale and shift vary


def fold_scales(graph: Graph) -> Graph:
    readers, outputs, find = graph.readers(), set(graph.outputs), functools.cache(_find)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(reader := node.definition, Compute) or reader.reducer:
            return None
        for position, (old, new) in enumerate(zip(node.inputs, inputs, strict=True)):
            summed = new.node.definition
            if isinstance(summed, Compute) and summed.reducer is SUM and len(readers[old]) == 1:
                affine = None if old in outputs else find(reader, position, summed)
                if affine and (folded := _fold(node, reader, inputs, new.node, summed, affine)):
                    return folded
        return None

    return transform(graph, visit)


def _find(reader: Compute, position: int, summed: Compute) -> _Affine | None:
    reads = [load for load in reader.loads if load.value == reader.operands[position]]
    weights = [e for e in summed.body.args if e.op == "load" and is_weight(e)] if summed.body.op == "mul" else []
    is_permutation = len(reads) == 1 and Counter(reads[0].args) == Counter(reader.axes)
    if not is_permutation or reads[0].value.size != scalar.product(reader.shape):
        return None
    if len(weights) != 1 or not summed.dtype.is_float:
        return None
    read, nodes = reads[0], list(walk(reader.body))
    whole, scale, shift = read, scalar.const(1, read.dtype), scalar.const(0, read.dtype)
    while len(users := [e for e in nodes if whole in e.args]) == 1 and users[0].op in ("add", "sub", "mul", "div"):
        (user,) = users
        other = user.args[user.args[0] is whole]
        if not (other.is_const or (other.op == "load" and is_weight(other) and len(other.sources) == 1)):
            break
        if user.op in ("sub", "div") and user.args[0] is not whole:
            break
        operation = scalar.BINARY[user.op]
        whole, shift = user, operation(shift, other)
        scale = operation(scale, other) if user.op in ("mul", "div") else scale
    inward = renaming(read.args, summed.axes)
    scale, shift = inward(scale), inward(shift)
    varying = scale.variables | shift.variables
    spanned = [
        i
        for i, size in zip(weights[0].args, weights[0].value.shape, strict=True)
        if i in summed.axes and not i.is_const and i.extent == size and weights[0].args.count(i) == 1
    ]
    if not scale.sources or len(varying) > 1 or not varying <= set(spanned):
        return None
    axis = next((n for n, axis in enumerate(summed.axes) if axis in varying), None)
    return _Affine(whole, read, scale, shift, weights[0], axis)


def _fold(
    node: Node, reader: Compute, inputs: list[Tensor], source: Node, summed: Compute, affine: _Affine
) -> Sequence[Tensor] | None:
    def values(e: Expr) -> np.ndarray:
        shape = tuple(size if n == affine.axis else 1 for n, size in enumerate(summed.shape))
        arrays = [np.zeros(0) if t.array is None else t.array for t in inputs]
        return evaluate_compute(Compute(reader.operands, shape, e), arrays, {}).ravel()

    position = summed.operands.index(affine.weights.value)
    weights = source.inputs[position].array
    assert weights is not None
    at = [] if affine.axis is None else [summed.axes[affine.axis]]
    scale = values(affine.scale).reshape([-1 if i in at else 1 for i in affine.weights.args])
    with np.errstate(all="ignore"):
        scaled = weights * scale
    if not np.isfinite(scaled).all():
        return None
    shift = constant(values(affine.shift))
    operands = [constant(scaled) if n == position else tensor for n, tensor in enumerate(source.inputs)]
    tensors = dict(zip(reader.operands, inputs, strict=True))
    tensors[affine.read.value] = Node(summed, operands, source.origins).output
    replacement = (
        scalar.load(tensors[affine.read.value], affine.read.args)
        + shift[0 if affine.axis is None else affine.read.args[affine.axis]]
    )
    opened = Rewriter({affine.whole: replacement}, lambda buffer, indices: scalar.load(tensors[buffer], indices))
    closing = Operands()
    body = closing.close(opened(reader.body))
    return Node(Compute(closing.buffers, reader.shape, body), closing.tensors, node.origins).outputs
