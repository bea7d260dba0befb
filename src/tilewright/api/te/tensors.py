"""Placeholders and computes, and the graph that they make."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike

from tilewright.api.graph import ModelGraph
from tilewright.api.symbolic.build_context import blaming, building, gathered
from tilewright.api.symbolic.ranges import kept_in_range
from tilewright.api.symbolic.values import (
    Size,
    SymbolicExpr,
    SymbolicTensor,
    Value,
    contexts_of,
    element_type,
    lifted,
    listed,
    size_of,
    tensors_in,
)
from tilewright.api.te.reductions import axis_names, fresh_axis
from tilewright.codegen.loops.math_functions import plain_arithmetic
from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import builder, expr
from tilewright.ir import graph as ir
from tilewright.ir.definitions import Compute
from tilewright.ir.program import Program, dense_port
from tilewright.ir.rewrite import renaming

MAX_EXPANDED_DEPTH = 200  # once functions such as exp are written out as arithmetic


def placeholder(shape: Sequence[Size], dtype: DTypeLike = "float32", name: str = "placeholder") -> SymbolicTensor:
    """Returns a `Tensor` that stands for an input.

    Args:
        shape: The size of each axis. A string names a dynamic size, which is the same wherever that name appears.
        dtype: The element type, as NumPy spells it.
        name: The name that the input is fed by.

    Example:
        >>> te.placeholder(("batch", 128), "int64", name="tokens").shape
        (batch, 128)
    """
    origin, sizes = _origin(name, "placeholder"), listed(shape)
    with blaming(f"the placeholder {name!r}"), building(origin, contexts_of(sizes)) as context:
        tensor = builder.placeholder(name, list(map(size_of, sizes)), element_type(dtype))
    context.names[tensor] = name
    return SymbolicTensor(tensor, context, name)


def compute(shape: Sequence[Size], element: Callable[..., Value], name: str = "compute") -> SymbolicTensor:
    """Returns a `Tensor` that is defined by a formula for its elements.

    Args:
        shape: The size of each axis.
        element: A function from an index for each axis to the value there. It is called once, on symbolic indices.
        name: The name of the tensor, and of its stage in a schedule.

    Example:
        >>> x = te.placeholder((2, 3), name="x")
        >>> te.compute((3, 2), lambda i, j: x[j, i], name="transposed").shape
        (3, 2)
    """
    origin, given, label = _origin(name, "compute"), listed(shape), f"the compute {name!r}"
    with blaming(label):
        sizes = list(map(size_of, given))
        axes = [expr.ZERO if size == 1 else fresh_axis(f"i{n}", size) for n, size in enumerate(sizes)]
        value = element(*(SymbolicExpr(axis, contexts_of(given)) for axis in axes))
        body, own = lifted(value), [axis for axis in axes if not axis.is_const]
        _refuse_strays(body, own)
        with building(origin, contexts_of([value, *given])) as context:
            builder.checked_shape(sizes)
            names = {tensor: name for parent in context.parents for tensor, name in parent.names.items()}
            safe = kept_in_range(body, own, label, lambda t: repr(names[t]) if t in names else repr(t))
            if plain_arithmetic(safe).depth > MAX_EXPANDED_DEPTH:
                raise UnsupportedError(
                    "its expression is too deep once its functions are expanded: use several computes"
                )
            first_serial = ir.next_serial()
            tensor = builder.compute(sizes, lambda *indices: renaming(axes, indices)(safe))
    context.names[tensor] = name
    context.reduce_axes = _reduce_axes_by_stage(tensor, safe, first_serial)
    return SymbolicTensor(tensor, context, name)


def graph(inputs: Sequence[SymbolicTensor], outputs: Sequence[SymbolicTensor]) -> ModelGraph:
    """Returns the `tw.Graph` that computes some tensors from some placeholders.

    Args:
        inputs: All the placeholders that the outputs need, in the order that calls give them.
        outputs: The tensors to return.

    Example:
        >>> x = te.placeholder((3,), name="x")
        >>> doubled = te.compute((3,), lambda i: 2 * x[i])
        >>> tw.compile(te.graph([x], [doubled]))(np.float32([1, 2, 3]))
        array([2., 4., 6.], dtype=float32)
    """
    taken, given = tensors_in(inputs, "a graph's inputs"), tensors_in(outputs, "a graph's outputs")
    if not given:
        raise ModelError("a graph needs at least one output")
    context = gathered(contexts_of(taken + given))
    whole = ir.Graph(tuple(x._ir for x in taken), tuple(y._ir for y in given), tuple(context.effects))
    _check_inputs(whole, taken)
    ports = [tuple(dense_port(x.name, x._ir) for x in side) for side in (taken, given)]
    return ModelGraph(
        Program(
            whole, ports[0], ports[1], names=context.names, weights=context.weights, reduce_axes=context.reduce_axes
        )
    )


def _reduce_axes_by_stage(tensor: ir.Tensor, body: expr.Expr, first_serial: int) -> dict[ir.Tensor, tuple[str, ...]]:
    """Names the reduce axes of each stage that a formula has become. It tells the stages apart by their extents."""
    by_shape: dict[expr.Shape, set[tuple[str, ...]]] = {}
    for e in expr.walk(body):
        if e.op == "reduce":
            by_shape.setdefault(tuple(axis.extent for axis in e.value[1]), set()).add(axis_names(e))
    found = {}
    stages = [tensor]
    for stage in stages:
        stages += [source for source in stage.node.inputs if source.node.serial > first_serial]
        if isinstance(definition := stage.node.definition, Compute):
            candidates = by_shape.get(definition.reduce_shape, set())
            if len(candidates) == 1:
                (found[stage],) = candidates
    return found


def _origin(name: object, operator: str) -> ir.Origin:
    if not isinstance(name, str):
        raise ModelError(f"the name of a {operator} must be a string, but is {name!r}")
    return ir.Origin(name, operator)


def _refuse_strays(body: expr.Expr, axes: Sequence[expr.Expr]) -> None:
    bound = {*axes, *(axis for e in expr.walk(body) if e.op == "reduce" for axis in e.value[1])}
    if strays := sorted(v.name.rpartition("#")[0] for v in body.variables if v.op == "var" and v not in bound):
        raise ModelError(
            f"the axis {strays[0]!r} is out of place: it is a reduce axis outside its reduction, "
            "or an index of another compute"
        )


def _check_inputs(whole: ir.Graph, inputs: Sequence[SymbolicTensor]) -> None:
    names: set[str] = set()
    for x in inputs:
        if not isinstance(x._ir.node.definition, ir.Input):
            raise ModelError(f"a graph's inputs must be placeholders, but {x} is computed")
        if x.name in names:
            raise ModelError(f"two inputs are named {x.name!r}: give each placeholder a name of its own")
        if formulas := [size for size in x._ir.shape if isinstance(size, expr.Expr) and size.op != "symbol"]:
            raise ModelError(f"an input's sizes must be numbers or names, but {x.name!r} has {formulas[0]}")
        names.add(x.name)
    for tensor in (*whole.outputs, *(tensor for node in whole.nodes for tensor in node.inputs)):
        if isinstance(source := tensor.node.definition, ir.Input) and tensor not in whole.inputs:
            raise ModelError(f"the placeholder {source.name!r} is needed, but is not among the graph's inputs")
    bound = {size for x in whole.inputs for size in x.shape}.union(*(node.definition.binds for node in whole.nodes))
    for node in whole.nodes:
        if not node.definition.regions and (unbound := [size for size in node.symbols if size not in bound]):
            raise ModelError(f"the size {unbound[0].name!r} is in no input's shape, so nothing gives it a value")
