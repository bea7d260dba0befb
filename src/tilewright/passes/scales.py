"""Folds a scale for each column, such as a batch norm's, into the weights of the contraction before it.

With a mean m and a gain g for each column:

    s[i, j] = sum of x[i, k] * w[k, j]                  s[i, j] = sum of x[i, k] * w2[k, j]     (w2 = w * g)
    y[i, j] = max((s[i, j] - m[j]) * g[j], 0)    ->     y[i, j] = max(s[i, j] + b[j], 0)        (b = -m * g)
"""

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
from tilewright.ir.evaluate_computes import evaluate_compute
from tilewright.ir.expr import Expr, walk
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter, renaming


@dataclass(frozen=True)
class _AffineUse:
    """The part of a reader's body that is `scale * sum + shift`, and the only way in which it uses the sum."""

    expression: Expr
    read: Expr  # the reader's load of the sum
    scale: Expr  # over the contraction's axes, as is the shift
    shift: Expr
    weights: Expr  # the contraction's load of its weights
    axis: int | None  # of the contraction, along which the scale and shift vary


def fold_scales(graph: Graph) -> Graph:
    readers = graph.readers()
    outputs = set(graph.outputs)
    affine_use = functools.cache(_affine_use)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        reader = node.definition
        if not isinstance(reader, Compute) or reader.reducer:
            return None
        for position, (old, new) in enumerate(zip(node.inputs, inputs, strict=True)):
            contraction = new.node.definition
            if not isinstance(contraction, Compute) or contraction.reducer is not SUM:
                continue
            if len(readers[old]) != 1 or old in outputs:
                continue
            use = affine_use(reader, position, contraction)
            if use is not None and (folded := _fold(node, reader, inputs, new.node, contraction, use)) is not None:
                return folded
        return None

    return transform(graph, visit)


def _affine_use(reader: Compute, position: int, contraction: Compute) -> _AffineUse | None:
    """Returns how a reader scales its operand at `position`, if the weights of that contraction can take the scale."""
    reads = [load for load in reader.loads if load.value == reader.operands[position]]
    if len(reads) != 1:
        return None
    (read,) = reads
    if Counter(read.args) != Counter(reader.axes) or read.value.size != scalar.product(reader.shape):
        return None
    if contraction.body.op != "mul" or not contraction.dtype.is_float:
        return None
    weight_loads = [e for e in contraction.body.args if e.op == "load" and is_weight(e)]
    if len(weight_loads) != 1:
        return None
    (weights,) = weight_loads
    expression, scale, shift = _largest_affine_function(read, reader.body)
    over_contraction = renaming(read.args, contraction.axes)
    scale, shift = over_contraction(scale), over_contraction(shift)
    varying = scale.variables | shift.variables
    columns = {
        i
        for i, size in zip(weights.args, weights.value.shape, strict=True)
        if i in contraction.axes and not i.is_const and i.extent == size and weights.args.count(i) == 1
    }
    if not scale.sources or len(varying) > 1 or not varying <= columns:
        return None
    axis = next((i for i, axis in enumerate(contraction.axes) if axis in varying), None)
    return _AffineUse(expression, read, scale, shift, weights, axis)


def _largest_affine_function(read: Expr, body: Expr) -> tuple[Expr, Expr, Expr]:
    """Grows a read outwards through arithmetic with constants. Returns that expression, its scale and its shift."""
    parts = list(walk(body))
    expression = read
    scale, shift = scalar.const(1, read.dtype), scalar.const(0, read.dtype)
    while True:
        users = [e for e in parts if expression in e.args]
        if len(users) != 1 or users[0].op not in ("add", "sub", "mul", "div"):
            break
        (user,) = users
        left, right = user.args
        other = right if left is expression else left
        is_constant = other.is_const or (other.op == "load" and is_weight(other) and len(other.sources) == 1)
        if not is_constant or (user.op in ("sub", "div") and left is not expression):
            break
        operation = scalar.BINARY[user.op]
        expression = user
        shift = operation(shift, other)
        if user.op in ("mul", "div"):
            scale = operation(scale, other)
    return expression, scale, shift


def _fold(
    node: Node, reader: Compute, inputs: list[Tensor], source: Node, contraction: Compute, use: _AffineUse
) -> Sequence[Tensor] | None:
    """Rebuilds the reader `node` and its `source`, unless the scaled weights would not be finite."""

    def for_each_column(e: Expr) -> np.ndarray:
        shape = tuple(size if axis == use.axis else 1 for axis, size in enumerate(contraction.shape))
        arrays = [np.zeros(0) if tensor.array is None else tensor.array for tensor in inputs]  # `e` reads only weights.
        return evaluate_compute(Compute(reader.operands, shape, e), arrays, {}).ravel()

    weights_position = contraction.operands.index(use.weights.value)
    weights = source.inputs[weights_position].array
    assert weights is not None
    column = None if use.axis is None else contraction.axes[use.axis]
    scale = for_each_column(use.scale).reshape([-1 if i is column else 1 for i in use.weights.args])
    with np.errstate(all="ignore"):
        scaled = weights * scale
    if not np.isfinite(scaled).all():
        return None
    shift = constant(for_each_column(use.shift))
    operands = list(source.inputs)
    operands[weights_position] = constant(scaled)
    sums = Node(contraction, operands, source.origins).output

    tensors = dict(zip(reader.operands, inputs, strict=True))
    tensors[use.read.value] = sums
    shifted = scalar.load(sums, use.read.args) + shift[0 if use.axis is None else use.read.args[use.axis]]
    opened = Rewriter({use.expression: shifted}, lambda buffer, indices: scalar.load(tensors[buffer], indices))
    closing = Operands()
    body = closing.close(opened(reader.body))
    return Node(Compute(closing.buffers, reader.shape, body), closing.tensors, node.origins).outputs
