"""If and Case."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilewright.errors import UnsupportedError
from tilewright.frontends.arms import either_arm
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.dataflow import Function
from tilewright.frontends.tensorflow.pruning import CASES, IFS
from tilewright.frontends.tensorflow.values import Packed, TensorList, TfValue, flattened, rebuilt
from tilewright.ir import control, scalar
from tilewright.ir.builder import Scope, compute
from tilewright.ir.control import Arm
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr, symbols_in
from tilewright.ir.graph import Tensor

Values = list[TfValue]


def truth(x: Tensor) -> Expr:
    """A scalar is true unless it is zero or the empty string, and any other tensor unless it is empty."""
    if x.rank:
        return scalar.lt(0, x.size)
    return x[()] if x.dtype is BOOL else scalar.ne(x[()], scalar.const(0, x.dtype))


@handles("ToBool")
def to_bool(call: TfCall) -> Tensor:
    return compute((), lambda: truth(call[0]))


@handles(*IFS)
def if_(call: TfCall) -> Values:
    call.ignore("Tout", "output_shapes")  # which follow from the arms
    then, otherwise = (partial(_run, call, call.attribute(name)) for name in ("then_branch", "else_branch"))
    return branch_values(truth(call[0]), then, otherwise)


@handles(*CASES)
def case(call: TfCall) -> Values:
    """A number that is out of range takes the last arm."""
    call.ignore("Tout", "output_shapes")
    arms, given = call.attribute("branches"), call.index(0)
    number = scalar.where(given < 0, len(arms), given)

    def among(first: int, end: int) -> Values:
        if end - first == 1:
            return _run(call, arms[first])
        middle = (first + end) // 2
        return branch_values(number < middle, partial(among, first, middle), partial(among, middle, end))

    return among(0, len(arms))


def _run(call: TfCall, arm: Function) -> Values:
    return call.context.run(arm, call.inputs[1:])


def branch_values(condition: Expr, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
    """Returns the values of one arm or the other, which may be lists or complex numbers."""

    def join(first: Arm[Values], second: Arm[Values]) -> Values:
        first, second = _with_lists_like(first, second), _with_lists_like(second, first)
        return rebuilt(first.value, control.join_arms(condition, first.extended(flattened), second.extended(flattened)))

    return either_arm(condition, then, otherwise, join)


def _with_lists_like(arm: Arm[Values], other: Arm[Values]) -> Arm[Values]:
    inner = bound_in(other.scope)
    return arm.extended(lambda values: [shaped_like(*pair, inner) for pair in zip(values, other.value, strict=True)])


def bound_in(scope: Scope) -> set[Expr]:
    return {symbol for node in scope.effects for symbol in node.definition.binds}


def fills(old: TfValue, new: TfValue) -> bool:
    """Whether a blank list becomes one with items."""
    return isinstance(old, TensorList | Packed) and isinstance(new, type(old)) and old.is_blank and not new.is_blank


def shaped_like(value: TfValue, model: TfValue, inner: set[Expr]) -> TfValue:
    """Gives a blank list the shape of item that a branch or loop, which binds some `inner` symbols, puts in it."""
    if not fills(value, model):
        return value
    assert isinstance(model, TensorList | Packed)
    if not inner.isdisjoint(symbols_in(model.item_shape)):
        raise UnsupportedError("the shape of a list's items depends on values found inside a branch or loop")
    if isinstance(value, Packed) and isinstance(model, Packed):
        return value.shaped_like(model)
    assert isinstance(value, TensorList)
    return value.shaped(model.item_shape)
