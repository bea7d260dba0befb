"""Graphs and loops as text, for people to read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tilewright.ir import loops
from tilewright.ir.definitions import Append, Bind, Compute, Let, Routine, Scan, Scatter, axes_of
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Check, Definition, Graph, Input, Origin, Tensor, Type
from tilewright.ir.kernel import Kernel
from tilewright.ir.reducer import CustomReducer, Reducer

INDENT = "    "
MAX_SHOWN_ORIGINS = 6


def graph_text(graph: Graph, labels: Mapping[Tensor, str] | None = None) -> str:
    """`labels` names tensors, such as weights, whose nodes have no origin."""
    return "\n".join(_graph(graph, itertools.count(), labels or {}))


def block_lines(block: loops.Block) -> Iterator[str]:
    for statement in block:
        match statement:
            case loops.For():
                kind = "range" if statement.kind == "serial" else statement.kind
                yield f"for {statement.variable} in {kind}({statement.extent}):"
                yield from indented(block_lines(statement.body))
            case loops.While() | loops.If():
                yield f"{'while' if isinstance(statement, loops.While) else 'if'} {statement.condition}:"
                yield from indented(block_lines(statement.body))
                if isinstance(statement, loops.If) and statement.otherwise:
                    yield "else:"
                    yield from indented(block_lines(statement.otherwise))
            case loops.Allocate(buffer):
                yield f"{buffer}: {Type(buffer.shape, buffer.dtype)} = {buffer.scope}_memory()"
                yield from block_lines(statement.body)
            case loops.Store():
                yield f"{statement.target} {_assignment(statement.reducer)} {statement.value}"
            case loops.Prefetch():
                yield f"prefetch({statement.buffer} + {statement.offset})"
            case loops.Instruction():
                yield f"{statement.name}({', '.join(map(str, statement.args))})"


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (INDENT + line for line in lines)


def brief(origins: Sequence[Origin]) -> str:
    """Names of nodes, quoted so that they stay one line of text whatever they hold."""
    names = [f"{origin.operator!r}"[1:-1] + f" {origin.name!r}" for origin in origins[:MAX_SHOWN_ORIGINS]]
    return ", ".join(names) + (f" and {more} more" if (more := len(origins) - len(names)) else "")


def _graph(graph: Graph, numbers: Iterator[int], labels: Mapping[Tensor, str]) -> Iterator[str]:
    names: dict[Tensor, str] = {}

    def declare(tensors: Sequence[Tensor]) -> str:
        names.update((tensor, f"%{next(numbers)}") for tensor in tensors)
        return ", ".join(f"{names[tensor]}: {tensor.type}" for tensor in tensors)

    for tensor in graph.inputs:
        assert isinstance(tensor.node.definition, Input)
        yield f"{declare([tensor])} = input({tensor.node.definition.name!r})"
    for node in graph.nodes:
        call = f"{type(node.definition).__name__.lower()}({', '.join(names[tensor] for tensor in node.inputs)})"
        about = brief(node.origins) or ", ".join(repr(labels[t]) for t in node.outputs if t in labels)
        comment = f"  # {about}" if about else ""
        yield (f"{declare(node.outputs)} = {call}" if node.outputs else call) + comment
        yield from indented(_details(node.definition))
        for region in node.definition.regions:
            yield from indented(_graph(region, numbers, labels))
    yield f"return {', '.join(names[tensor] for tensor in graph.outputs)}"


def _details(definition: Definition) -> Iterator[str]:
    match definition:
        case Compute():
            yield formula("y", definition)
        case Kernel():
            yield from (formula(buffer.name, compute) for buffer, compute in definition.stages)
        case Scan():
            yield formula("y", definition.stage)
        case Scatter():
            yield (
                f"y{list(definition.indices)} {_assignment(definition.reducer)} {definition.value} "
                f"if {definition.condition}, for {_ranges(axes_of(definition.domain))}"
            )
        case Routine():
            yield from block_lines(definition.body)
        case Check():
            yield f"{definition.condition}, or else {definition.message!r}"
        case Bind():
            yield str(definition.symbol)
        case Let():
            yield f"{definition.symbol} = {definition.value}"
        case Append():
            yield f"after {definition.kept} rows along axis {definition.axis}"


def formula(name: str, compute: Compute) -> str:
    axes = _ranges(compute.axes + compute.reduce_axes)
    text = f"{name}{list(compute.axes)} {_assignment(compute.reducer)} {compute.body}"
    if axes:
        text += f"  for {axes}"
    if isinstance(compute.reducer, CustomReducer):
        text += f"  from {compute.reducer.initial} by {compute.reducer.formula}"
    return text


def _assignment(reducer: Reducer | None) -> str:
    return f"{reducer.operation}=" if reducer else "="


def _ranges(axes: Sequence[Expr]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes if not axis.is_const)
