"""Checks the invariants of graphs and loops. A failure is a fault of the compiler, not of the model."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tilewright.ir import loops
from tilewright.ir.definitions import Compute, Routine, Scatter
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import Expr, Size, index, loads, symbols_in
from tilewright.ir.graph import Graph, Node
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Block, Buffer


def verify_graph(graph: Graph, outer: Collection[Expr] = ()) -> None:
    """Every tensor and symbol is defined before its use, and every definition is closed and fits its inputs."""
    defined = set(graph.inputs)
    bound = {*outer, *symbols_in(size for tensor in graph.inputs for size in tensor.shape)}
    for node in graph.nodes:
        bound.update(node.definition.binds)
        assert defined.issuperset(node.inputs), f"{node.origins} reads a tensor that is not defined"
        for region in node.definition.regions:
            verify_graph(region, bound)
        assert node.definition.regions or bound.issuperset(node.symbols), f"{node.origins} uses unbound {node.symbols}"
        _verify_definition(node)
        defined.update(node.outputs)
    assert defined.issuperset(graph.outputs), "an output is not defined"


def verify_block(block: Block, buffers: Collection[Buffer], variables: Collection[Expr] = ()) -> None:
    """Every variable and buffer is in scope, types agree, and a vector loop holds only stores."""
    for statement in block:
        match statement:
            case loops.For():
                _verify_closed([statement.extent], buffers, variables)
                assert statement.kind != "vector" or all(isinstance(s, loops.Store) for s in statement.body)
                verify_block(statement.body, buffers, {*variables, statement.variable})
            case loops.While() | loops.If():
                _verify_closed([statement.condition], buffers, variables)
                assert statement.condition.dtype is BOOL
                verify_block(statement.body + getattr(statement, "otherwise", ()), buffers, variables)
            case loops.Allocate():
                verify_block(statement.body, {*buffers, statement.buffer}, variables)
            case loops.Store():
                _verify_closed([statement.target, statement.value], buffers, variables)
                assert statement.target.dtype is statement.value.dtype, f"{statement} mixes types"
            case loops.Prefetch():
                _verify_closed([statement.offset], buffers, variables)


def _verify_definition(node: Node) -> None:
    definition = node.definition
    if isinstance(definition, Compute | Scatter | Routine | Kernel):
        expected = [(buffer.shape, buffer.dtype) for buffer in definition.operands]
        assert expected == [tensor.type for tensor in node.inputs], f"{node.origins} expects {expected}"
    if isinstance(definition, Routine):
        verify_block(definition.body, definition.operands + definition.results)
    elif isinstance(definition, Compute):
        _verify_closed([definition.body], definition.operands, definition.axes + definition.reduce_axes)
    elif isinstance(definition, Kernel):
        buffers = list(definition.operands)
        for buffer, compute in definition.stages:
            _verify_closed([compute.body], buffers, compute.axes + compute.reduce_axes)
            buffers.append(buffer)


def _verify_closed(values: Iterable[Size], buffers: Collection[Buffer], variables: Collection[Expr]) -> None:
    for e in map(index, values):
        assert all(v.op == "symbol" or v in variables for v in e.variables), f"{e} has a variable out of scope"
        for load in loads(e):
            assert load.value in buffers, f"{load} reads a buffer out of scope"
            assert [i.dtype for i in load.args] == [INDEX] * len(load.value.shape), f"{load} has the wrong indices"
