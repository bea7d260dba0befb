"""How these operators are registered, and how they borrow from ONNX's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.call import HANDLERS, Handler, OnnxCall
from tilewright.frontends.onnx.values import OnnxValue
from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import cast, onto
from tilewright.operators.views import move_axis

PREFIX = "com.microsoft::"
WINDOW = "auto_pad dilations kernel_shape pads strides"

_H = TypeVar("_H", bound=Handler)


def handles(
    *operators: str, inputs: int | None, attributes: str = "", prefix: str = PREFIX, **only: Any
) -> Callable[[_H], _H]:
    """Registers a handler that reads so many inputs and these attributes. `only` gives the one value of any others.

    The domain has a single version, and yet its operators gain inputs and attributes with each release of ONNX Runtime.
    So a node that has anything more is refused.
    """

    def register(handler: _H) -> _H:
        def checked(call: OnnxCall) -> Sequence[OnnxValue | None]:
            for name, value in call.attributes.items():
                if name not in attributes.split() and (name not in only or only[name] != value):
                    raise UnsupportedError(f"the attribute {name}={value!r} is not supported")
            for position, given in enumerate(call.inputs):
                if inputs is not None and position >= inputs and given is not None:
                    raise UnsupportedError(f"input {position} is not supported")
            result = handler(call)
            results = result if isinstance(result, Sequence) else [result]
            for position, wanted in enumerate(call.wanted):
                if wanted and (position >= len(results) or results[position] is None):
                    raise UnsupportedError(f"output {position} is not supported")
            return results

        HANDLERS.update({prefix + operator: checked for operator in operators})
        return handler

    return register


def standard(call: OnnxCall, operator: str, *inputs: Tensor | None, **changes: Any) -> Tensor:
    """The first output of an operator of ONNX's own, given the node's attributes and these inputs."""
    result = HANDLERS[operator](replace(call, operator=operator, inputs=list(inputs), wanted=[True], **changes))
    first = result[0] if isinstance(result, Sequence) else result
    assert isinstance(first, Tensor)
    return first


def with_channels_first(function: Callable[[Tensor], Tensor], x: Tensor, are_last: bool) -> Tensor:
    return move_axis(function(move_axis(x, -1, 1)), 1, -1) if are_last else function(x)


def plus(x: Tensor, addend: Tensor | None, what: str = "the bias") -> Tensor:
    return x if addend is None else onto(scalar.add, x, cast(addend, x.dtype), what=what)
