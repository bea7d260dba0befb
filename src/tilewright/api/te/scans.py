"""Scans: tensors whose every row is a formula of the row before.

Where an element needs only the one above it, the scan is one stage, with its state in registers. Any other becomes a
loop of the graph, which computes a whole row on each trip.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.api.symbolic.build_context import blaming, building, gathered
from tilewright.api.symbolic.ranges import only_if
from tilewright.api.symbolic.values import Size, contexts_of, lifted, listed
from tilewright.api.te.formulas import Domain, named, origin_of, stored_value
from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import builder, control, scalar
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, loads, walk
from tilewright.ir.graph import Node, Tensor, copy, reachable
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.operators.creation import full


def scan(shape: Sequence[Size], initial: Callable[..., Any], update: Callable[..., Any], name: str = "scan") -> Any:
    """Returns a `Tensor` in which each row follows from the one before. A row is one step along the first axis.

    If the functions give tuples, `previous` is a tuple of tensors, and so is the result.

    Args:
        shape: The number of rows, followed by the shape of one.
        initial: A function from an index for each axis of a row to the value of row 0 there.
        update: A function from `previous`, a tensor that holds the row before, the row's number and those indices, to
            the value there. It may read `previous` anywhere, and reduce over it.
        name: The name of the tensor, and of its stage in a schedule.

    Example:
        >>> x = te.placeholder(("steps", 8), name="x")
        >>> smoothed = te.scan(x.shape, lambda j: x[0, j], lambda previous, t, j: 0.9 * previous[j] + 0.1 * x[t, j])
    """
    origin, label = origin_of(name, "scan"), f"the scan {name!r}"
    with blaming(label):
        domain = Domain(shape)
        if not domain.sizes:
            raise ModelError("its shape must start with the number of rows")
        first = initial(*domain.indices[1:])
        is_tuple = isinstance(first, tuple | list)
        starts = list(map(stored_value, listed(first)))
        with building(origin, contexts_of(domain.given)) as before:
            previous = [builder.placeholder("previous", domain.sizes[1:], start.dtype) for start in starts]
        later = update(named(previous, before, "previous", is_tuple=is_tuple), *domain.indices)
        with building(origin, contexts_of([*listed(first), *listed(later), *domain.given])) as context:
            row = domain.checked(_row(domain.axes[0], starts, listed(later)), context, label)
            values = scalar.fields(row)
            if _made_from([x for node in gathered([context]).effects for x in node.inputs], previous):
                raise UnsupportedError("a size, or the bounds of a reduction, cannot depend on `previous`")
            if _needs_only_the_element_above(values, previous, domain):
                tensors = [_as_one_stage(values[0], previous[0], domain)]
            else:
                tensors = _as_a_loop(values, previous, domain)
    before.names.clear()  # as `previous` is no input
    return named(tensors, context, name, is_tuple=is_tuple)


def _row(t: Expr, starts: Sequence[Expr], later: Sequence[Any]) -> Expr:
    """Returns one formula for every row, as a tuple."""
    if len(later) != len(starts) or not starts:
        raise ModelError(f"its first row has {len(starts)} values, but the later ones have {len(later)}")
    is_later = t > 0
    values = []
    for start, given in zip(starts, later, strict=True):
        value = lifted(given, start.dtype)
        value = scalar.cast(value, start.dtype) if value.dtype is INDEX else value
        if value.dtype is not start.dtype:
            raise ModelError(f"its first row is {start.dtype}, but the later ones are {value.dtype}: use te.cast")
        values.append(scalar.where(is_later, only_if(is_later, value), only_if(~is_later, start)))
    return scalar.packed(values)


def _needs_only_the_element_above(values: Sequence[Expr], previous: Sequence[Tensor], domain: Domain) -> bool:
    if len(values) > 1:
        return False
    above = scalar.load(previous[0], domain.axes[1:])
    if any(e.op == "reduce" and previous[0] in e.sources for e in walk(values[0])):
        return False
    return all(load is above or not _made_from([load.value], previous) for load in loads(values[0]))


def _as_one_stage(value: Expr, previous: Tensor, domain: Domain) -> Tensor:
    def step(state: Expr, *indices: Expr) -> Expr:
        return renaming(domain.axes, indices)(Rewriter({scalar.load(previous, domain.axes[1:]): state})(value))

    return builder.scan(domain.sizes, 0, scalar.const(0, value.dtype), step)


def _as_a_loop(values: Sequence[Expr], previous: Sequence[Tensor], domain: Domain) -> list[Tensor]:
    derived = [node for node in _made_from([load.value for load in loads(*values)], previous) if node.inputs]

    def body(iteration: Tensor, carried: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        copies = dict(zip(previous, carried, strict=True))
        for node in derived:
            copies.update(zip(node.outputs, copy(node, [copies.get(x, x) for x in node.inputs]).outputs, strict=True))

        def row(value: Expr) -> Tensor:
            def element(*indices: Expr) -> Expr:
                at = renaming(domain.axes, [scalar.cast(iteration[()], INDEX), *indices])
                return Rewriter(read=lambda tensor, i: copies.get(tensor, tensor)[i])(at(value))

            return builder.compute(domain.sizes[1:], element)

        rows = list(map(row, values))
        return TRUE, rows, rows

    zeros = [full(x.shape, scalar.const(0, x.dtype)) for x in previous]
    _, stacks = control.loop(domain.sizes[0], TRUE, zeros, body)
    return stacks


def _made_from(tensors: Sequence[Tensor], previous: Sequence[Tensor]) -> list[Node]:
    """Returns the nodes that lead from `previous` to some tensors, in running order."""
    oldest = previous[0].node.serial
    candidates = reachable(
        (x.node for x in tensors), lambda node: [x.node for x in node.inputs if node.serial > oldest]
    )
    found = {x.node for x in previous}
    for node in candidates:
        if any(x.node in found for x in node.inputs):
            found.add(node)
    return [node for node in candidates if node in found]
