"""Placeholders, constants and computes, and the graph that they make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilewright.api.graph import ModelGraph
from tilewright.api.symbolic.build_context import blaming, building, gathered
from tilewright.api.symbolic.tensors import SymbolicTensor, stored, tensors_in
from tilewright.api.symbolic.values import Size, contexts_of, element_type, lifted, listed, size_of
from tilewright.api.te.formulas import Domain, named, origin_of, packed_values
from tilewright.api.te.reductions import axis_names
from tilewright.errors import ModelError
from tilewright.ir import builder, expr, scalar
from tilewright.ir import graph as ir
from tilewright.ir.definitions import Compute
from tilewright.ir.program import Program, dense_port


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
    origin, sizes = origin_of(name, "placeholder"), listed(shape)
    with blaming(f"the placeholder {name!r}"), building(origin, contexts_of(sizes)) as context:
        tensor = builder.placeholder(name, list(map(size_of, sizes)), element_type(dtype))
    context.names[tensor] = name
    return SymbolicTensor(tensor, context, name)


def constant(array: ArrayLike, dtype: DTypeLike | None = None, name: str = "constant") -> SymbolicTensor:
    """Returns a `Tensor` that holds a copy of an array. The compiler treats it as it does a model's weights.

    Args:
        array: A NumPy array, or anything that makes one.
        dtype: The element type. By default it is the array's own, or float32 for Python's floats.
        name: The name of the tensor.

    Example:
        >>> te.constant([[0.25, 0.5, 0.25]]).shape
        (1, 3)
    """
    origin_of(name, "constant")
    with blaming(f"the constant {name!r}"):
        values = np.asarray(array, None if dtype is None else element_type(dtype).numpy)
        is_plain_floats = dtype is None and values.dtype == np.float64 and not hasattr(array, "dtype")
        return stored(values.astype(np.float32) if is_plain_floats else values, name)


def compute(shape: Sequence[Size], element: Callable[..., Any], name: str = "compute") -> Any:
    """Returns a `Tensor` that is defined by a formula for its elements, or a tuple of them if the formula gives one.

    Args:
        shape: The size of each axis.
        element: A function from an index for each axis to the value there. It is called once, on symbolic indices.
        name: The name of the tensor, and of its stage in a schedule. Several tensors get `_0`, `_1` and so on.

    Example:
        >>> x = te.placeholder((2, 3), name="x")
        >>> te.compute((3, 2), lambda i, j: x[j, i], name="transposed").shape
        (3, 2)
    """
    origin, label = origin_of(name, "compute"), f"the compute {name!r}"
    with blaming(label):
        domain = Domain(shape)
        value = element(*domain.indices)
        is_tuple = isinstance(value, tuple | list)
        with building(origin, contexts_of([*listed(value), *domain.given])) as context:
            first_serial = ir.next_serial()
            body = domain.checked(packed_values(value) if is_tuple else lifted(value), context, label)
            if is_tuple and body.op != "reduce":
                tensors = list(map(domain.compute, scalar.fields(builder.hoist_reductions(body, domain.axes))))
            else:
                tensors = [whole := domain.compute(body)]
                context.names[whole] = name
                if is_tuple:
                    tensors = list(map(domain.compute, scalar.fields(whole[domain.axes])))
    for tensor in tensors:
        context.reduce_axes |= _reduce_axes_by_stage(tensor, body, first_serial)
    return named(tensors, context, name, is_tuple=is_tuple)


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
