"""Folds constants and shares common subexpressions. Dead code goes whenever a graph is built."""

from __future__ import annotations

import enum
import functools

import numpy as np

from tilewright.errors import InputError
from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.definitions import Compute, Deferred, Routine, Scan, Scatter, Sort
from tilewright.ir.evaluate_computes import evaluate_compute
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
MAX_COMPARED_ELEMENTS = 64  # equal constants up to this size are shared


class _Contents(enum.Enum):
    """What is known at compile time of a tensor whose elements are not all one constant."""

    UNKNOWN = enum.auto()
    STORED = enum.auto()


def simplify(graph: Graph) -> Graph:
    seen: dict[tuple[Definition, tuple[Tensor, ...]], Node] = {}
    small_constants: dict[tuple[object, Shape, bytes], tuple[Tensor, ...]] = {}
    specialized = functools.cache(_specialized)
    contents_of = functools.cache(_contents_of)
    stored_elements = sum(node.definition.array.size for node in graph.nodes if isinstance(node.definition, Constant))
    budget = FREE_TOTAL + MAX_TOTAL_GROWTH * stored_elements

    def visit(node: Node, inputs: list[Tensor]) -> tuple[Tensor, ...] | None:
        nonlocal budget
        definition = node.definition
        if isinstance(definition, Constant) and definition.array.size <= MAX_COMPARED_ELEMENTS:
            array = definition.array
            return small_constants.setdefault((definition.dtype, array.shape, array.tobytes()), copy(node, ()).outputs)
        if not isinstance(definition, Compute | Scan | Scatter | Sort | Routine):
            return None
        if isinstance(definition, Compute):
            definition, kept = specialized(definition, tuple(map(contents_of, inputs)))
            inputs = [inputs[position] for position in kept]
        key = (definition, tuple(inputs))
        if key not in seen:
            new = Node(definition, inputs, node.origins)
            folded = _folded(new, min(budget, max(FREE_GROWTH, MAX_GROWTH * stored_elements)))
            if folded is None:
                seen[key] = new
            else:
                seen[key] = constant(folded, new.output.dtype).node
                budget -= folded.size
        return seen[key].outputs

    return transform(graph, visit)


def shared(graph: Graph) -> Graph:
    """Shares common subexpressions, and folds nothing."""
    seen: dict[tuple[Definition, tuple[Tensor, ...]], Node] = {}

    def visit(node: Node, inputs: list[Tensor]) -> tuple[Tensor, ...] | None:
        if not isinstance(node.definition, Compute):
            return None
        return seen.setdefault((node.definition, tuple(inputs)), copy(node, inputs)).outputs

    return transform(graph, visit)


def constant_tensors(graph: Graph) -> set[Tensor]:
    """Returns the tensors that follow from the weights alone."""
    constants: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.definition, Constant | Compute) and constants.issuperset(node.inputs) and not node.symbols:
            constants.add(node.output)
    return constants


def _contents_of(tensor: Tensor) -> Expr | _Contents:
    """Returns the value of every element, if that is one constant, and otherwise whether the tensor is stored."""
    array = tensor.array
    if array is None:
        return _Contents.STORED if isinstance(tensor.node.definition, Deferred) else _Contents.UNKNOWN
    bits = array.view(f"u{array.itemsize}")  # Bits tell -0.0 from 0.0, and make a NaN equal to itself.
    # Comparing the two ends first saves a scan of most weights.
    if bits.size == 0 or bits.flat[0] != bits.flat[-1] or bits.min() != bits.max():
        return _Contents.STORED
    return scalar.const(array.flat[0], tensor.dtype)


def _specialized(compute: Compute, contents: tuple[Expr | _Contents, ...]) -> tuple[Compute, list[int]]:
    """Makes uniform operands immediates, and marks stored ones. Also returns the positions of those that remain."""
    known = dict(zip(compute.operands, contents, strict=True))
    kept: dict[Buffer, Buffer] = {}

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        value = known[source]
        if isinstance(value, Expr) and not any(i.sources for i in indices):
            return value
        new = source._replace(name=f"a{len(kept)}", scope="global" if value is _Contents.UNKNOWN else "constant")
        return scalar.load(kept.setdefault(source, new), indices)

    body = Rewriter(read=read)(compute.body)
    new = Compute(tuple(kept.values()), compute.shape, body, compute.reduce_shape, compute.reducer)
    return new, [compute.operands.index(source) for source in kept]


def _folded(node: Node, limit: int) -> np.ndarray | None:
    """Evaluates a compute of stored tensors, if that is quick and its result has at most `limit` elements."""
    compute = node.definition
    arrays = [tensor.array for tensor in node.inputs if tensor.array is not None]
    if not isinstance(compute, Compute) or len(arrays) < len(node.inputs) or node.symbols:
        return None
    if compute.dtype.fields:  # weights are never tuples
        return None
    allowed = max(FREE_GROWTH, MAX_GROWTH * sum(array.size for array in arrays))
    if typical(node.output.size) > min(allowed, limit) or (compute.reducer and is_costly(node)):
        return None
    try:
        return evaluate_compute(compute, arrays, {})
    except InputError:
        return None  # the run will report it
