"""Folds constants and shares common subexpressions. Dead code goes whenever a graph is built."""

from __future__ import annotations

import functools

import numpy as np

from tilewright.errors import InputError
from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.definitions import Compute, Routine, Scatter
from tilewright.ir.evaluate import evaluate_compute
from tilewright.ir.expr import Expr, Shape
from tilewright.ir.graph import Constant, Definition, Graph, Node, Tensor, copy, transform
from tilewright.ir.indexing import typical
from tilewright.ir.interpret import is_costly
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import Rewriter

FREE_GROWTH = 1 << 18  # elements that a folded result may always have
MAX_GROWTH = 8  # beyond that, how many times the size of its inputs
FREE_TOTAL = 1 << 24  # the same two limits for all the results together, as a chain of folds could grow without end
MAX_TOTAL_GROWTH = 48


def simplify(graph: Graph) -> Graph:
    seen: dict[tuple[Definition, tuple[Tensor, ...]], Node] = {}
    small: dict[tuple[object, Shape, bytes], tuple[Tensor, ...]] = {}
    knowing, knowledge = functools.cache(_knowing), functools.cache(_knowledge)
    stored = sum(node.definition.array.size for node in graph.nodes if isinstance(node.definition, Constant))
    budget = FREE_TOTAL + MAX_TOTAL_GROWTH * stored

    def visit(node: Node, inputs: list[Tensor]) -> tuple[Tensor, ...] | None:
        nonlocal budget
        definition = node.definition
        if isinstance(definition, Constant) and definition.array.size <= 64:
            array = definition.array
            return small.setdefault((definition.dtype, array.shape, array.tobytes()), copy(node, ()).outputs)
        if not isinstance(definition, Compute | Scatter | Routine):
            return None
        if isinstance(definition, Compute):
            definition, kept = knowing(definition, tuple(map(knowledge, inputs)))
            inputs = [inputs[position] for position in kept]
        key = (definition, tuple(inputs))
        if key not in seen:
            new = Node(definition, inputs, node.origins)
            folded = _folded(new, min(budget, max(FREE_GROWTH, MAX_GROWTH * stored)))
            seen[key] = new if folded is None else constant(folded, new.output.dtype).node
            budget -= 0 if folded is None else folded.size
        return seen[key].outputs

    return transform(graph, visit)


def constant_tensors(graph: Graph) -> set[Tensor]:
    """The tensors that follow from the weights alone."""
    fixed: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.definition, Constant | Compute) and fixed.issuperset(node.inputs) and not node.symbols:
            fixed.add(node.output)
    return fixed


def _knowledge(tensor: Tensor) -> Expr | bool:
    """The value of every element, if that is one constant; otherwise whether the tensor is stored."""
    array = tensor.array
    if array is None:
        return False
    bits = array.view(f"u{array.itemsize}")
    if not bits.size or bits.flat[0] != bits.flat[-1] or bits.min() != bits.max():
        return True
    return scalar.const(array.flat[0], tensor.dtype)


def _knowing(compute: Compute, knowledge: tuple[Expr | bool, ...]) -> tuple[Compute, list[int]]:
    """The compute with uniform operands as immediates and stored ones marked, and the operands that remain."""
    known = dict(zip(compute.operands, knowledge, strict=True))
    kept: dict[Buffer, Buffer] = {}

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        value = known[source]
        if isinstance(value, Expr) and not any(i.sources for i in indices):
            return value
        new = source._replace(name=f"a{len(kept)}", scope="global" if value is False else "constant")
        return scalar.load(kept.setdefault(source, new), indices)

    body = Rewriter(read=read)(compute.body)
    new = Compute(tuple(kept.values()), compute.shape, body, compute.reduce_shape, compute.reducer)
    return new, [compute.operands.index(source) for source in kept]


def _folded(node: Node, limit: int) -> np.ndarray | None:
    compute, arrays = node.definition, [t.array for t in node.inputs if t.array is not None]
    if not isinstance(compute, Compute) or len(arrays) < len(node.inputs) or node.symbols:
        return None
    size, allowed = typical(node.output.size), max(FREE_GROWTH, MAX_GROWTH * sum(array.size for array in arrays))
    if size > min(allowed, limit) or (compute.reducer and is_costly(node)):
        return None
    try:
        return evaluate_compute(compute, arrays, {})
    except InputError:
        return None  # the run will report it
