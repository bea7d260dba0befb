"""Checks the invariants of graphs and loops. A failure is a fault of the compiler, not of the model."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tilewright.ir import loops
from tilewright.ir.definitions import Compute, Routine, Scan, Scatter
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import Expr, Size, index, loads, symbols_in, walk
from tilewright.ir.graph import Graph, Node
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Block, Buffer
from tilewright.ir.operations import OPERATIONS, MadeBy


def verify_graph(graph: Graph, outer: Collection[Expr] = ()) -> None:
    """Checks that tensors and symbols are defined before use, and that definitions are closed and fit their inputs."""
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


def verify_block(
    block: Block, buffers: Collection[Buffer], variables: Collection[Expr] = (), *, is_lowered: bool = True
) -> None:
    """Checks that every variable and buffer is in scope, that types agree, and that a vector loop holds only stores."""

    def verify_values(*values: Expr) -> None:
        _verify_closed(values, buffers, variables, is_lowered=is_lowered)

    for statement in block:
        match statement:
            case loops.For():
                verify_values(statement.extent)
                assert statement.kind != "vector" or all(isinstance(inner, loops.Store) for inner in statement.body)
                verify_block(statement.body, buffers, {*variables, statement.variable}, is_lowered=is_lowered)
            case loops.While() | loops.If():
                verify_values(statement.condition)
                assert statement.condition.dtype is BOOL
                verify_block(loops.children(statement), buffers, variables, is_lowered=is_lowered)
            case loops.Allocate():
                verify_block(statement.body, {*buffers, statement.buffer}, variables, is_lowered=is_lowered)
            case loops.Store():
                verify_values(statement.target, statement.value)
                assert statement.target.dtype is statement.value.dtype, f"{statement} mixes types"
            case loops.Prefetch():
                verify_values(statement.offset)
            case loops.Instruction():
                for argument in statement.args:
                    verify_expression(argument, is_lowered=is_lowered)


def verify_expression(root: Expr, *, is_lowered: bool) -> None:
    """Checks each part of an expression against the list of operations."""
    for e in walk(root):
        assert e.op in OPERATIONS, f"{e.op} is not listed in ir/operations.py"
        operation = OPERATIONS[e.op]
        assert operation.takes(len(e.args)), f"{e.op} takes {operation.operands}, not {len(e.args)} operands"
        assert (e.value is None) == (operation.value is None), f"{e.op} holds {operation.value or 'no value'}"
        assert is_lowered or operation.made_by is not MadeBy.LOWERING, f"only lowering may make {e.op}"


def _verify_definition(node: Node) -> None:
    definition = node.definition
    if isinstance(definition, Compute | Scan | Scatter | Routine | Kernel):
        expected = [(buffer.shape, buffer.dtype) for buffer in definition.operands]
        assert expected == [tensor.type for tensor in node.inputs], f"{node.origins} expects {expected}"
    if isinstance(definition, Routine):
        verify_block(definition.body, definition.operands + definition.results, is_lowered=False)
    elif isinstance(definition, Compute | Scan):
        stage = definition.stage if isinstance(definition, Scan) else definition
        _verify_closed([stage.body], stage.operands, stage.axes + stage.reduce_axes)
    elif isinstance(definition, Kernel):
        buffers = list(definition.operands)
        for buffer, compute in definition.stages:
            _verify_closed([compute.body], buffers, compute.axes + compute.reduce_axes)
            buffers.append(buffer)


def _verify_closed(
    values: Iterable[Size], buffers: Collection[Buffer], variables: Collection[Expr], *, is_lowered: bool = False
) -> None:
    for e in map(index, values):
        verify_expression(e, is_lowered=is_lowered)
        assert all(v.op == "symbol" or v in variables for v in e.variables), f"{e} has a variable out of scope"
        for load in loads(e):
            assert load.value in buffers, f"{load} reads a buffer out of scope"
            assert [i.dtype for i in load.args] == [INDEX] * len(load.value.shape), f"{load} has the wrong indices"
