"""Substitutes computes into their readers, so that their results are never stored.

    t[i, j] = x[j, i]                ->        y[i, j] = max(x[j, i] + b[j], 0)
    u[i, j] = t[i, j] + b[j]
    y[i, j] = max(u[i, j], 0)

The graph is walked backwards. By the time a producer is reached, the paths from it have been inlined as far as they
go, so a diamond shows as one reader, and a transpose knows the contraction that it will become a stride of.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.ir import scalar
from tilewright.ir.contraction import contraction_of
from tilewright.ir.cost import arithmetic
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import FAILURE, Expr, walk
from tilewright.ir.graph import Graph, Node, Origin, Tensor
from tilewright.ir.indexing import typical
from tilewright.ir.interpret import work_of
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.merging import MergedNode, with_merged_computes
from tilewright.passes.reindex import contraction_in, is_affine, undivided

# Limits on a merged compute, which keep recursion shallow and compilation fast.
MAX_EXPRESSION_DEPTH = 64
MAX_OPERANDS = 24
MAX_EXPRESSION_NODES = 600
MAX_ORIGINS = 64

MAX_READS_PER_ELEMENT = 1.05  # above this, inlining counts as repeating the producer's work
MAX_GENERATOR_COST = 4  # instructions; a compute that reads nothing and is this cheap is always inlined
# A small view that would be gathered is stored as a table, if each of its elements is read this often.
MAX_TABLE_SIZE = 1 << 14
MIN_TABLE_READS = 8


@dataclass(eq=False)
class _Reader:
    """A compute that stays in the graph, with what has been inlined into it so far."""

    compute: Compute
    inputs: list[Tensor]
    origins: tuple[Origin, ...]


def inline(graph: Graph) -> Graph:
    return _Inliner(graph).run()


class _Inliner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._merged = functools.cache(_merged)
        self._is_worthwhile = functools.cache(_is_worthwhile)
        self._epilogues = _epilogues(graph)
        self._kept_transposes = set(_transposes_of_batched_matmuls(graph))
        self._stored = {*graph.outputs, *self._kept_transposes}
        self._readers: dict[Tensor, dict[_Reader, None]] = {}  # Each value is an ordered set.

    def run(self) -> Graph:
        kept: dict[Node, _Reader] = {}
        for node in reversed(self._graph.nodes):
            if not isinstance(node.definition, Compute):
                self._stored.update(node.inputs)
                continue
            self._inline_into_readers(node, node.definition)
            if node.output in self._stored:
                kept[node] = _as_reader(node, node.definition)
                self._add_reader(kept[node], node.inputs)
        merged = {node: MergedNode(reader.compute, reader.inputs, reader.origins) for node, reader in kept.items()}
        return with_merged_computes(self._graph, merged)

    def _inline_into_readers(self, node: Node, producer: Compute) -> None:
        """Inlines a compute into each reader where that pays. If any is left out, its result is stored."""
        tensor = node.output
        readers = [reader for reader in self._readers.pop(tensor, ()) if tensor in reader.inputs]
        is_shared = len(readers) > 1 or tensor in self._stored
        results = [self._inlined(reader, node, producer, is_shared=is_shared) for reader in readers]
        if None in results:
            self._stored.add(tensor)
        if tensor in self._stored and _does_arithmetic(producer):
            return  # reading the stored result costs less, and does not keep the producer's operands alive
        for reader, inlined in zip(readers, results, strict=True):
            if inlined is None:
                continue
            reader.compute, reader.inputs = inlined
            reader.origins = _joined_origins(node.origins, reader.origins)
            self._add_reader(reader, node.inputs)

    def _inlined(
        self, reader: _Reader, node: Node, producer: Compute, *, is_shared: bool
    ) -> tuple[Compute, list[Tensor]] | None:
        """Returns a reader's compute and inputs with a producer inlined, or None if it had better not be."""
        tensor = node.output
        if not is_shared and producer.reducer and _is_transpose(reader.compute):
            inputs = list(dict.fromkeys(node.inputs))
            reduction = _with_operands_merged(producer, [inputs.index(source) for source in node.inputs])
            return _transposed(reduction, reader.compute), inputs
        if tensor in self._kept_transposes:
            return None
        position = reader.inputs.index(tensor)
        is_epilogue = tensor in self._epilogues
        if not self._is_worthwhile(reader.compute, position, producer, is_shared=is_shared, is_epilogue=is_epilogue):
            return None
        inputs = list(dict.fromkeys([*reader.inputs, *node.inputs]))
        merged = self._merged(reader.compute, position, producer, tuple(map(inputs.index, node.inputs)))
        if merged is None:
            return None
        compute, numbers = merged
        return compute, [inputs[number] for number in numbers]

    def _add_reader(self, reader: _Reader, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._readers.setdefault(tensor, {})[reader] = None


def _as_reader(node: Node, compute: Compute) -> _Reader:
    """Returns a node as a reader, in which a tensor that it takes twice is one operand."""
    inputs = list(dict.fromkeys(node.inputs))
    if len(inputs) < len(node.inputs):
        compute = _with_operands_merged(compute, [inputs.index(tensor) for tensor in node.inputs])
    return _Reader(compute, inputs, node.origins)


def _joined_origins(first: tuple[Origin, ...], second: tuple[Origin, ...]) -> tuple[Origin, ...]:
    """Keeps the last origins of a long chain, and any earlier one that an error message may need."""
    origins = list(dict.fromkeys(first + second))
    return (*(origin for origin in origins[:-MAX_ORIGINS] if origin.may_fail), *origins[-MAX_ORIGINS:])


def _epilogues(graph: Graph) -> set[Tensor]:
    """Returns the contractions and what follows element by element from them, which is best done as they store."""
    found: set[Tensor] = set()
    is_contraction = functools.cache(contraction_in)
    for node in graph.nodes:
        if isinstance(compute := node.definition, Compute):
            follows = not compute.reducer and any(t in found and t.size == node.output.size for t in node.inputs)
            if follows or is_contraction(compute):
                found.add(node.output)
    return found


def _transposes_of_batched_matmuls(graph: Graph) -> Iterator[Tensor]:
    """Yields the transposes that move the last axis of a batched matmul without weights.

    Such a transpose absorbs the matmul instead of being inlined into its own readers. The matmul has no weights to
    decide which axis its columns are, so it may as well put them where those readers want them.
    """
    readers = graph.readers()
    for node in graph.nodes:
        view = node.definition
        if not isinstance(view, Compute) or len(node.inputs) != 1 or len(readers[node.inputs[0]]) != 1:
            continue
        source = node.inputs[0].node.definition
        if not isinstance(source, Compute) or not _is_transpose(view):
            continue
        matmul = contraction_of(source)
        if matmul and matmul.batch and not matmul.has_weights and view.body.args[-1] is not view.axes[-1]:
            yield node.output


def _is_worthwhile(reader: Compute, position: int, producer: Compute, *, is_shared: bool, is_epilogue: bool) -> bool:
    """Whether to inline a producer as the reader's operand at `position`. A shared one has other uses too."""
    if producer.reducer:
        return False
    if contraction_in(reader):
        return _is_view(producer) and _stays_affine(reader, position, producer)
    size = typical(scalar.product(producer.shape))
    if _is_view(producer):
        is_table = _repeats_along_rows(producer) and size <= MAX_TABLE_SIZE
        return not is_table or work_of(reader) < MIN_TABLE_READS * size
    reads = [load for load in reader.loads if load.value == reader.operands[position]]
    cost = arithmetic(producer.body)
    repeats_work = len(reads) * work_of(reader) > MAX_READS_PER_ELEMENT * size
    if FAILURE in producer.body.sources:  # Every element must be checked, even one that is not read.
        return not is_shared and not repeats_work and work_of(reader) == size and not _is_conditional(reader, reads)
    if producer.is_padding or (not producer.loads and cost <= MAX_GENERATOR_COST):
        return True
    if repeats_work:
        return False
    if is_epilogue and (is_shared or reader.reducer or work_of(reader) != size):
        return False
    if not is_shared:
        return True
    large_inputs = sum(typical(buffer.size) >= size for buffer in producer.operands)
    # Copies of a multiplication could round differently, as one reader may fuse it with an addition.
    return cost <= 1 and large_inputs <= 1 and producer.body.op != "mul"


def _is_view(compute: Compute) -> bool:
    body = compute.body
    return body.is_const or (body.op == "load" and not any(i.sources for i in body.args))


def _repeats_along_rows(view: Compute) -> bool:
    """Whether a view repeats each element several times along its last axis, so that a vector of it is a gather."""
    if not view.body.args or not view.shape:
        return False
    last = view.body.args[-1]
    return last.op == "floordiv" and last.args[0] is view.axes[-1]


def _does_arithmetic(compute: Compute) -> bool:
    return bool(compute.loads) and not _is_view(compute) and not compute.is_padding


def _is_transpose(compute: Compute) -> bool:
    body = compute.body
    is_whole = body.op == "load" and body.value.shape == tuple(i.extent if i.op == "var" else 1 for i in body.args)
    return is_whole and not compute.reducer and Counter(body.args) == Counter(compute.axes)


def _transposed(reduction: Compute, transpose: Compute) -> Compute:
    """Returns the reduction with its results in the order that they are wanted."""
    return replace(reduction, shape=transpose.shape, body=renaming(reduction.axes, transpose.body.args)(reduction.body))


def _is_conditional(reader: Compute, reads: list[Expr]) -> bool:
    """Whether a reader evaluates some of these loads only under a condition."""
    sources = {load.value for load in reads}
    return any(
        e.op in ("select", "choose") and not sources.isdisjoint(arg.sources)
        for e in walk(reader.body)
        for arg in e.args[1:]
    )


def _stays_affine(reader: Compute, position: int, view: Compute) -> bool:
    count = len(reader.operands)
    merged = _merged(reader, position, view, tuple(range(count, count + len(view.operands))))
    if merged is None:
        return False
    compute, _ = merged
    return all(map(is_affine, undivided(compute).loads))


class _Renumbering:
    """Names operands in order of first use, so that equal computes stay equal."""

    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}

    def buffer(self, number: int, source: Buffer) -> Buffer:
        return self.buffers.setdefault(number, source._replace(name=f"a{len(self.buffers)}"))

    def load(self, number: int, source: Buffer, indices: list[Expr]) -> Expr:
        return scalar.load(self.buffer(number, source), indices)

    def finish(self, like: Compute, body: Expr) -> Compute:
        return Compute(tuple(self.buffers.values()), like.shape, body, like.reduce_shape, like.reducer)


def _with_operands_merged(compute: Compute, numbers: list[int]) -> Compute:
    """Makes one operand of those that have the same number."""
    names = _Renumbering()
    for number, source in zip(numbers, compute.operands, strict=True):
        names.buffer(number, source)
    read = Rewriter(read=lambda source, at: names.load(numbers[compute.operands.index(source)], source, at))
    return names.finish(compute, read(compute.body))


def _merged(
    reader: Compute, position: int, producer: Compute, numbers: tuple[int, ...]
) -> tuple[Compute, list[int]] | None:
    """Returns the reader with the producer in place of an operand, and the number of each of its new operands.

    The reader's operands are numbered by position, and the producer's by `numbers`. It is None if it grows too large.
    """
    names = _Renumbering()
    rename = Rewriter(read=lambda source, at: names.load(numbers[producer.operands.index(source)], source, at))

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        number = reader.operands.index(source)
        if number != position:
            return names.load(number, source, indices)
        return renaming(producer.axes, indices)(rename(producer.body))

    body = Rewriter(read=read)(reader.body)
    if body.depth > MAX_EXPRESSION_DEPTH:
        return None
    if not _is_view(producer) and (len(names.buffers) > MAX_OPERANDS or len(list(walk(body))) > MAX_EXPRESSION_NODES):
        return None
    return names.finish(reader, body), list(names.buffers)
