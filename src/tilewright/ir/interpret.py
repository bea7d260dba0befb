"""A plain, slow interpreter of graphs: the meaning that compiled code is tested against, and the constant folder."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilewright.errors import InputError
from tilewright.ir import semantics
from tilewright.ir.definitions import (
    Append,
    Bind,
    Branch,
    Compute,
    Deferred,
    HostCall,
    Let,
    Loop,
    Routine,
    Scan,
    Scatter,
    Sort,
    axes_of,
)
from tilewright.ir.dtypes import STRING
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.evaluate_computes import evaluate_compute, looped_axes
from tilewright.ir.expr import Expr, Shape
from tilewright.ir.graph import Check, Constant, Graph, Input, Node, Tensor, reachable
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Alias, Kernel
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Store, While
from tilewright.ir.ordered import ordered_shape
from tilewright.ir.reducer import Reducer
from tilewright.ir.state import Preserve
from tilewright.ir.strings import StringTable

MAX_FOLDED_WORK = 1 << 28
MAX_FOLDED_SLICES = 1 << 14
MAX_EVALUATED_ELEMENTS = 1 << 24  # in all the results that lead to one constant
MAX_EVALUATED_GROWTH = 32  # beyond that, how many times those that are stored
MAX_SEQUENTIAL_ELEMENTS = 1 << 10  # for a scatter or a routine, which the interpreter takes one at a time


class Interpreter:
    def __init__(self, strings: StringTable | None = None) -> None:
        self._strings = strings or StringTable()
        self._symbols: dict[Expr, int] = {}

    def run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for tensor, array in zip(graph.inputs, inputs, strict=True):
            self._bind([size for size in tensor.shape if isinstance(size, Expr)], tensor.shape, array.shape)
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            try:
                values.update(zip(node.outputs, self.step(node, [values[t] for t in node.inputs]), strict=True))
            except InputError as error:
                raise InputError(f"{', '.join(map(str, node.origins))}: {error}") from None
        return [values[tensor] for tensor in graph.outputs]

    def step(self, node: Node, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        definition, sizes = node.definition, Evaluator(self._symbols)
        match definition:
            case Constant():
                return [definition.array]
            case Deferred():
                return [evaluate_compute(definition.compute, list(definition.arrays), {})]
            case Compute():
                return [evaluate_compute(definition, inputs, self._symbols)]
            case Scatter():
                return [self._scatter(definition, inputs)]
            case Scan():
                return [evaluate_compute(definition.stage, inputs, self._symbols)]
            case Sort():
                return [np.argsort(inputs[0], kind="stable")[:, : sizes.size(definition.count)]]
            case Append():
                kept = inputs[0].ravel()[: math.prod(sizes.shape(definition.kept_shape))]
                return [np.concatenate([kept, inputs[1].ravel()]).reshape(sizes.shape(definition.type.shape))]
            case Routine():
                results = [np.zeros(sizes.shape(result.shape), result.dtype.numpy) for result in definition.results]
                arrays = dict(zip(definition.operands + definition.results, inputs + results, strict=True))
                self._execute(definition.body, dict(self._symbols), arrays)
                return results
            case Preserve():
                return inputs[:1]
            case Alias():
                return [inputs[0].reshape(sizes.shape(definition.type.shape))]
            case Kernel():
                arrays = dict(zip(definition.operands, inputs, strict=True))
                for buffer, compute in definition.stages:
                    arrays[buffer] = evaluate_compute(compute, [arrays[b] for b in compute.operands], self._symbols)
                return [arrays[result] for result in definition.results]
            case Check():
                if not sizes(definition.condition):
                    raise InputError(definition.message.format(*sizes.shape(definition.sizes)))
                return []
            case Bind():
                if inputs[0] < 0:
                    raise InputError(f"a size is negative: {inputs[0]}")
                self._symbols[definition.symbol] = int(inputs[0])
                return []
            case Let():
                self._symbols[definition.symbol] = sizes.size(definition.value)
                return []
            case HostCall():
                results = self._call(definition, node, inputs)
            case Branch():
                split = 1 + len(definition.then.inputs)
                taken = (definition.then, inputs[1:split]) if inputs[0] else (definition.otherwise, inputs[split:])
                results = self.run(*taken)
            case Loop():
                results = self._loop(definition, inputs)
            case _:
                raise NotImplementedError(type(definition).__name__)
        for tensor, array in zip(node.outputs, results, strict=True):
            self._bind(definition.binds, tensor.shape, array.shape)
        return results

    def _bind(self, fresh: Sequence[Expr], shape: Shape, found: tuple[int, ...]) -> None:
        for size, value in zip(shape, found, strict=True):
            if isinstance(size, Expr) and size.op == "symbol" and size in fresh:
                self._symbols[size] = value

    def _call(self, call: HostCall, node: Node, inputs: list[np.ndarray]) -> list[np.ndarray]:
        given = [self._strings.decode(x) if t.dtype is STRING else x for t, x in zip(node.inputs, inputs, strict=True)]
        return [
            self._strings.encode(np.asarray(x, object)) if kind.dtype is STRING else np.asarray(x, kind.dtype.numpy)
            for kind, x in zip(call.results, call.function(*given), strict=True)
        ]

    def _loop(self, loop: Loop, inputs: list[np.ndarray]) -> list[np.ndarray]:
        limit, proceed, *rest = inputs
        carried, captured = rest[: loop.carried], rest[loop.carried :]
        rows: list[list[np.ndarray]] = []
        while proceed and len(rows) < limit:
            proceed, *outputs = self.run(loop.body, [np.asarray(len(rows), np.int64), *carried, *captured])
            carried = outputs[: loop.carried]
            rows.append(outputs[loop.carried :])
        if not rows:
            sizes = Evaluator(self._symbols | dict.fromkeys(loop.fresh, 0))
            return carried + [np.zeros(sizes.shape(k.shape), k.dtype.numpy) for k in loop.results[loop.carried :]]
        if any(x.shape != first.shape for row in rows for x, first in zip(row, rows[0], strict=True)):
            raise InputError("a value that a loop stacks must keep its shape")
        return carried + [np.stack(column) for column in zip(*rows, strict=True)]

    def _scatter(self, scatter: Scatter, inputs: list[np.ndarray]) -> np.ndarray:
        result = np.array(inputs[0])
        arrays = dict(zip(scatter.operands, inputs, strict=True))
        axes = axes_of(scatter.domain)
        for point in np.ndindex(*Evaluator(self._symbols).shape(scatter.domain)):
            at = Evaluator(self._symbols | dict(zip(axes, point, strict=True)), arrays)
            if at(scatter.condition):
                _write(result, at.shape(scatter.indices), at(scatter.value), scatter.reducer)
        return result

    def _execute(self, block: Block, values: dict[Expr, int], arrays: dict[Buffer, np.ndarray]) -> None:
        for statement in block:
            now = Evaluator(values, arrays)
            match statement:
                case For():
                    for i in range(now.size(statement.extent)):
                        self._execute(statement.body, values | {statement.variable: i}, arrays)
                case While():
                    while Evaluator(values, arrays)(statement.condition):
                        self._execute(statement.body, values, arrays)
                case If():
                    self._execute(statement.body if now(statement.condition) else statement.otherwise, values, arrays)
                case Allocate(buffer):
                    arrays[buffer] = np.zeros(now.shape(buffer.shape), buffer.dtype.numpy)
                    self._execute(statement.body, values, arrays)
                case Store():
                    _write(
                        arrays[statement.buffer],
                        now.shape(statement.target.args),
                        now(statement.value),
                        statement.reducer,
                    )


def _write(array: np.ndarray, at: tuple[int, ...], value: np.ndarray, reducer: Reducer | None) -> None:
    if any(i < 0 for i in at):
        raise IndexError(f"a write at {at} is out of range")
    with np.errstate(all="ignore"):
        array[at] = semantics.OPERATIONS[reducer.operation](array[at], value) if reducer else value


def constant_value(tensor: Tensor) -> np.ndarray | None:
    """The values of a tensor, if they follow from stored ones at a modest cost."""
    if tensor.array is not None:
        return tensor.array
    if isinstance(tensor.node.definition, Deferred):
        return Interpreter().step(tensor.node, [])[0]
    nodes = reachable([tensor.node], lambda node: [t.node for t in node.inputs])
    for node in nodes:
        definition = node.definition
        if isinstance(definition, Input | HostCall) or definition.regions or node.symbols:
            return None
        if is_costly(node):
            return None
    sizes = [(typical(t.size), t.array is not None) for node in nodes for t in node.outputs]
    stored, made = (sum(size for size, is_stored in sizes if is_stored == kind) for kind in (True, False))
    if made > max(MAX_EVALUATED_ELEMENTS, MAX_EVALUATED_GROWTH * stored):
        return None
    try:
        return Interpreter().run(Graph((), (tensor,)), [])[0]
    except InputError:
        return None  # the run will report it


def is_costly(node: Node) -> bool:
    """Whether a node would take too long to evaluate at compile time."""
    match node.definition:
        case Compute() as compute:
            shape, reduced = (tuple(map(typical, sizes)) for sizes in (compute.shape, compute.reduce_shape))
            slices = math.prod(reduced[: looped_axes(shape, reduced)])
            return work_of(compute) > MAX_FOLDED_WORK or slices > MAX_FOLDED_SLICES
        case Scatter(domain=domain):
            return math.prod(map(typical, domain)) > MAX_SEQUENTIAL_ELEMENTS
        case Scan(stage=stage):
            return work_of(stage) > MAX_FOLDED_WORK or math.prod(map(typical, ordered_shape(stage))) > MAX_FOLDED_SLICES
        case Routine():
            return any(typical(t.size) > MAX_SEQUENTIAL_ELEMENTS for t in node.inputs + node.outputs)
    return False


def work_of(definition: Compute) -> int:
    """How many times the body is evaluated, typically."""
    total = 1
    for size in definition.shape + definition.reduce_shape:
        total *= typical(size)
    return total
