"""Substitutes computes into their readers, so that their results are never stored.

The graph is walked backwards. By the time a producer is reached, the paths from it have been inlined as far as they
go, so a diamond shows as one reader, and a transpose knows the contraction that it will become a stride of.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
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
from tilewright.passes.merging import with_merged_computes
from tilewright.passes.reindex import contraction_in, is_affine, undivided

MAX_DEPTH = 64
MAX_OPERANDS = 24
MAX_NODES = 600
MAX_ORIGINS = 64


@dataclass(eq=False)
class _Consumer:
    """A compute that stays, with what has been inlined into it so far."""

    compute: Compute
    inputs: list[Tensor]
    origins: tuple[Origin, ...]


def inline(graph: Graph) -> Graph:
    merged, is_worthwhile = functools.cache(_merged), functools.cache(_is_worthwhile)
    epilogues = _epilogues(graph)
    turned = set(_turned_products(graph))
    stored = {*graph.outputs, *turned}
    readers: dict[Tensor, dict[_Consumer, None]] = {}
    kept: dict[Node, _Consumer] = {}
    for node in reversed(graph.nodes):
        producer = node.definition
        if not isinstance(producer, Compute):
            stored.update(node.inputs)
            continue
        tensor = node.output
        waiting = [reader for reader in readers.pop(tensor, ()) if tensor in reader.inputs]
        shared = len(waiting) > 1 or tensor in stored
        for reader in waiting:
            position, result = reader.inputs.index(tensor), None
            if not shared and producer.reducer and _is_transpose(reader.compute):
                inputs = list(dict.fromkeys(node.inputs))
                reduction = _with_operands_merged(producer, list(map(inputs.index, node.inputs)))
                result = _transposed(reduction, reader.compute), list(range(len(inputs)))
            elif tensor not in turned and is_worthwhile(
                reader.compute, position, producer, shared, tensor in epilogues
            ):
                inputs = list(dict.fromkeys([*reader.inputs, *node.inputs]))
                result = merged(reader.compute, position, producer, tuple(map(inputs.index, node.inputs)))
            if result is None:
                stored.add(tensor)
                continue
            reader.compute, reader.inputs = result[0], [inputs[n] for n in result[1]]
            reader.origins = _joined(node.origins, reader.origins)
            for source in node.inputs:
                readers.setdefault(source, {})[reader] = None
        if tensor in stored:
            kept[node] = reader = _Consumer(producer, list(dict.fromkeys(node.inputs)), node.origins)
            if len(reader.inputs) < len(node.inputs):
                reader.compute = _with_operands_merged(producer, [reader.inputs.index(t) for t in node.inputs])
            for source in node.inputs:
                readers.setdefault(source, {})[reader] = None
    return with_merged_computes(graph, {node: (one.compute, one.inputs, one.origins) for node, one in kept.items()})


def _joined(first: tuple[Origin, ...], second: tuple[Origin, ...]) -> tuple[Origin, ...]:
    """Of a long chain of views, only the last are remembered."""
    origins = list(dict.fromkeys(first + second))
    return (*(origin for origin in origins[:-MAX_ORIGINS] if origin.may_fail), *origins[-MAX_ORIGINS:])


def _epilogues(graph: Graph) -> set[Tensor]:
    """What follows element by element from a contraction: that work is best done as the contraction stores."""
    found: set[Tensor] = set()
    is_contraction = functools.cache(contraction_in)
    for node in graph.nodes:
        if isinstance(compute := node.definition, Compute):
            follows = not compute.reducer and any(t in found and t.size == node.output.size for t in node.inputs)
            if follows or is_contraction(compute):
                found.add(node.output)
    return found


def _turned_products(graph: Graph) -> Iterator[Tensor]:
    """The transposes of batched products. Each product is to take its transpose in, and so put its columns where its
    readers want them, as it has no weights to decide that."""
    readers = graph.readers()
    for node in graph.nodes:
        if isinstance(node.definition, Compute) and len(node.inputs) == 1 and len(readers[node.inputs[0]]) == 1:
            source, view = node.inputs[0].node.definition, node.definition
            found = contraction_of(source) if isinstance(source, Compute) and _is_transpose(view) else None
            if found and found.batch and not found.has_weights and view.body.args[-1] is not view.axes[-1]:
                yield node.output


def _is_worthwhile(reader: Compute, position: int, producer: Compute, shared: bool, is_epilogue: bool) -> bool:
    if producer.reducer:
        return False
    reads = [load for load in reader.loads if load.value == reader.operands[position]]
    if contraction_in(reader):
        return _is_view(producer) and _stays_affine(reader, position, producer)
    if _is_view(producer):
        return True
    cost, size = arithmetic(producer.body), typical(scalar.product(producer.shape))
    repeats = len(reads) * work_of(reader) > 1.05 * size
    if FAILURE in producer.body.sources:  # every element must be checked, even one that is not read
        return not shared and not repeats and work_of(reader) == size and not _is_conditional(reader, reads)
    if producer.is_padding or (not producer.loads and cost <= 4):
        return True
    if repeats or (is_epilogue and (shared or reader.reducer or work_of(reader) != size)):
        return False
    large_inputs = sum(typical(buffer.size) >= size for buffer in producer.operands)
    # Copies of a product could round differently, as one reader may fuse it with an addition.
    return not shared or (cost <= 1 and large_inputs <= 1 and producer.body.op != "mul")


def _is_view(compute: Compute) -> bool:
    body = compute.body
    return body.is_const or (body.op == "load" and not any(i.sources for i in body.args))


def _is_transpose(compute: Compute) -> bool:
    body = compute.body
    is_whole = body.op == "load" and body.value.shape == tuple(i.extent if i.op == "var" else 1 for i in body.args)
    return is_whole and not compute.reducer and Counter(body.args) == Counter(compute.axes)


def _transposed(reduction: Compute, transpose: Compute) -> Compute:
    """The reduction with its results in the order that they are wanted."""
    return replace(reduction, shape=transpose.shape, body=renaming(reduction.axes, transpose.body.args)(reduction.body))


def _is_conditional(reader: Compute, reads: list[Expr]) -> bool:
    sources = {load.value for load in reads}
    return any(
        e.op in ("select", "choose") and not sources.isdisjoint(arg.sources)
        for e in walk(reader.body)
        for arg in e.args[1:]
    )


def _stays_affine(reader: Compute, position: int, view: Compute) -> bool:
    count = len(reader.operands)
    result = _merged(reader, position, view, tuple(range(count, count + len(view.operands))))
    return result is not None and all(map(is_affine, undivided(result[0]).loads))


class _Renumbering:
    """Names operands in order of first use, so that equal computes stay equal."""

    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}

    def load(self, number: int, source: Buffer, indices: list[Expr]) -> Expr:
        return scalar.load(self.buffers.setdefault(number, source._replace(name=f"a{len(self.buffers)}")), indices)

    def finish(self, like: Compute, body: Expr) -> Compute:
        return Compute(tuple(self.buffers.values()), like.shape, body, like.reduce_shape, like.reducer)


def _with_operands_merged(compute: Compute, numbers: list[int]) -> Compute:
    names = _Renumbering()
    for number, source in zip(numbers, compute.operands, strict=True):
        names.load(number, source, [])
    read = Rewriter(read=lambda source, at: names.load(numbers[compute.operands.index(source)], source, at))
    return names.finish(compute, read(compute.body))


def _merged(
    reader: Compute, position: int, producer: Compute, numbers: tuple[int, ...]
) -> tuple[Compute, list[int]] | None:
    """The reader with the producer in place of an operand, and the number of each of its new operands.

    The reader's operands are numbered by position, and the producer's by `numbers`. None if it grows too large.
    """
    names = _Renumbering()
    rename = Rewriter(read=lambda source, at: names.load(numbers[producer.operands.index(source)], source, at))

    def read(source: Buffer, indices: list[Expr]) -> Expr:
        number = reader.operands.index(source)
        if number != position:
            return names.load(number, source, indices)
        return renaming(producer.axes, indices)(rename(producer.body))

    body = Rewriter(read=read)(reader.body)
    if not _is_view(producer) and (len(names.buffers) > MAX_OPERANDS or sum(1 for _ in walk(body)) > MAX_NODES):
        return None
    return (names.finish(reader, body), list(names.buffers)) if body.depth <= MAX_DEPTH else None
