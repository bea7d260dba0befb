"""Finds the nodes of an ONNX graph that its outputs need, in an order that works."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx

from tilewright.errors import ModelError, UnsupportedError

MAX_NESTING = 32


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def given_names(graph: onnx.GraphProto) -> set[str]:
    """The values that a graph has before any node runs."""
    stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return {info.name for info in graph.input} | {tensor.name for tensor in stored}


def names_read(node: onnx.NodeProto, depth: int = 0) -> list[str]:
    """The node's inputs, and whatever its subgraphs take from outside."""
    if depth > MAX_NESTING:
        raise UnsupportedError(f"subgraphs are nested more than {MAX_NESTING} deep")
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = given_names(graph)
        local.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner, depth + 1)]
        names += [name for name in read + [value.name for value in graph.output] if name not in local]
    return names


def label(node: onnx.NodeProto) -> str:
    """A node's name, or failing that the name of its first output."""
    return str(node.name or next((name for name in node.output if name), ""))


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str]
) -> list[onnx.NodeProto]:
    """Keeps the file's order wherever that is valid."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, number) != number:
                raise ModelError(f"two nodes write the value {name!r}")

    def producers_of(names: Iterable[str], reader: str) -> set[int]:
        for name in names:
            if name not in producers and name not in given:
                raise ModelError(f"{reader} {name!r}, which nothing in the model defines")
        return {producers[name] for name in names if name in producers}

    waiting: dict[int, set[int]] = {}
    readers: dict[int, list[int]] = {}
    stack = sorted(producers_of(list(outputs), "an output is"))
    while stack:
        number = stack.pop()
        if number not in waiting:
            waiting[number] = producers_of(names_read(nodes[number]), f"the node {label(nodes[number])!r} reads")
            for producer in sorted(waiting[number]):
                readers.setdefault(producer, []).append(number)
                stack.append(producer)
    ready = sorted(number for number, needs in waiting.items() if not needs)
    ordered = []
    while ready:
        number = heapq.heappop(ready)
        ordered.append(nodes[number])
        for reader in readers.get(number, ()):
            waiting[reader].remove(number)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(waiting):
        raise ModelError(f"the graph has a cycle through the node {label(nodes[_on_cycle(waiting)])!r}")
    return ordered


def _on_cycle(waiting: dict[int, set[int]]) -> int:
    number, seen = min(n for n, needs in waiting.items() if needs), set()
    while number not in seen:
        seen.add(number)
        number = min(waiting[number])
    return number
