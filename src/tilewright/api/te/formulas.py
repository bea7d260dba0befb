"""What `compute` and `scan` share: tracing a user's formula over a shape, and making it safe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.api.symbolic.build_context import BuildContext
from tilewright.api.symbolic.ragged import with_extents
from tilewright.api.symbolic.ranges import kept_in_range
from tilewright.api.symbolic.tensors import SymbolicTensor
from tilewright.api.symbolic.values import Size, SymbolicExpr, Value, contexts_of, lifted, listed, size_of
from tilewright.api.te.reductions import fresh_axis
from tilewright.codegen.loops.math_functions import plain_arithmetic
from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import builder, scalar
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import ZERO, Expr, walk
from tilewright.ir.graph import Origin, Tensor
from tilewright.ir.rewrite import renaming

MAX_EXPANDED_DEPTH = 200  # once functions such as exp are written out as arithmetic


class Domain:
    """A shape that a user gave, with an index for each axis."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self.given = listed(shape)
        self.sizes = list(map(size_of, self.given))
        self.axes = [ZERO if size == 1 else fresh_axis(f"i{n}", size) for n, size in enumerate(self.sizes)]
        self.indices = [SymbolicExpr(axis, contexts_of(self.given)) for axis in self.axes]

    def checked(self, body: Expr, context: BuildContext, label: str) -> Expr:
        """Returns a formula of these axes with its reads kept in range, and with an extent for each ragged axis."""
        own = [axis for axis in self.axes if not axis.is_const]
        _refuse_strays(body, own)
        builder.checked_shape(self.sizes)
        names = {tensor: name for parent in context.parents for tensor, name in parent.names.items()}
        safe = with_extents(kept_in_range(body, own, label, lambda t: repr(names[t]) if t in names else repr(t)))
        if plain_arithmetic(safe).depth > MAX_EXPANDED_DEPTH:
            raise UnsupportedError("its expression is too deep once its functions are expanded: use several computes")
        return safe

    def compute(self, body: Expr) -> Tensor:
        return builder.compute(self.sizes, lambda *indices: renaming(self.axes, indices)(body))


def stored_value(value: Value) -> Expr:
    """Returns a value as an element of a tensor, where an index is an int64."""
    e = lifted(value)
    return scalar.cast(e, INT64) if e.dtype is INDEX else e


def packed_values(values: Sequence[Value]) -> Expr:
    if not values:
        raise ModelError("its formula gives an empty tuple")
    return scalar.packed(list(map(stored_value, values)))


def named(tensors: Sequence[Tensor], context: BuildContext, name: str, *, is_tuple: bool) -> Any:
    """Returns a user's tensor, or a tuple of them with numbered names."""
    names = [f"{name}_{n}" for n in range(len(tensors))] if is_tuple else [name]
    context.names.update(zip(tensors, names, strict=True))
    results = tuple(SymbolicTensor(tensor, context, label) for tensor, label in zip(tensors, names, strict=True))
    return results if is_tuple else results[0]


def origin_of(name: object, operator: str) -> Origin:
    if not isinstance(name, str):
        raise ModelError(f"the name of a {operator} must be a string, but is {name!r}")
    return Origin(name, operator)


def _refuse_strays(body: Expr, axes: Sequence[Expr]) -> None:
    bound = {*axes, *(axis for e in walk(body) if e.op == "reduce" for axis in e.value[1])}
    if strays := sorted(v.name.rpartition("#")[0] for v in body.variables if v.op == "var" and v not in bound):
        raise ModelError(
            f"the axis {strays[0]!r} is out of place: it is a reduce axis outside its reduction, "
            "or an index of another compute"
        )
