"""Builds the arms of a branch, either of which may be invalid for the shapes that the model is compiled for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tilewright.errors import ModelError, literally
from tilewright.ir.control import Arm, require_of_data
from tilewright.ir.expr import Expr

_T = TypeVar("_T")


def either_arm(
    condition: Expr, then: Callable[[], _T], otherwise: Callable[[], _T], join: Callable[[Arm[_T], Arm[_T]], _T]
) -> _T:
    """Returns what `join` makes of the two arms. One that is invalid becomes an error of the runs that take it."""
    if condition.is_const:
        return then() if condition.value else otherwise()
    first, second = _attempt(then), _attempt(otherwise)
    if isinstance(first, ModelError):
        if isinstance(second, ModelError):
            raise first
        return only_arm(second, ~condition, f"the branch taken is invalid: {first}")
    if isinstance(second, ModelError):
        return only_arm(first, condition, f"the branch taken is invalid: {second}")
    return join(first, second)


def only_arm(arm: Arm[_T], condition: Expr, message: str) -> _T:
    """Runs an arm unconditionally, and makes it an error that its condition does not hold."""
    require_of_data(condition, literally(message))
    return arm.inline()


def _attempt(build: Callable[[], _T]) -> Arm[_T] | ModelError:
    try:
        return Arm.of(build)
    except ModelError as error:
        return error
