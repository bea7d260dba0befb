"""Users' functions on `te` tensors, as operators that an importer can call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tilewright.api.symbolic.build_context import BuildContext, gathered
from tilewright.api.symbolic.tensors import SymbolicTensor, tensors_in
from tilewright.api.symbolic.values import contexts_of
from tilewright.errors import InputError, ModelError
from tilewright.ir import builder, graph
from tilewright.ir.expr import symbols_in

# It is true while an importer calls a user's function.
is_defining_operator = ContextVar("is_defining_operator", default=False)


def custom_operators(functions: object) -> dict[str, Callable[..., list[graph.Tensor]]]:
    if functions is None:
        return {}
    if not isinstance(functions, Mapping) or not all(isinstance(k, str) and callable(f) for k, f in functions.items()):
        raise InputError(f"ops must be a dict from 'domain::Name' to functions, but is {functions!r}")
    return {
        name.removeprefix("ai.onnx::").removeprefix("::"): functools.partial(_call, function)
        for name, function in functions.items()
    }


def _call(
    function: Callable[..., Any], inputs: Sequence[graph.Tensor | None], attributes: Mapping[str, Any]
) -> list[graph.Tensor]:
    given = {x: f"input {n}" for n, x in enumerate(inputs) if x is not None}
    start = BuildContext(names=given)
    arguments = [None if x is None else SymbolicTensor(x, start, given[x]) for x in inputs]
    token = is_defining_operator.set(True)
    try:
        results = tensors_in(function(*arguments, **attributes), "the results of its function")
    finally:
        is_defining_operator.reset(token)
    context = gathered(contexts_of(results))
    made = [tensor for tensor in context.names if tensor not in given]
    if strays := [context.names[tensor] for tensor in made if isinstance(tensor.node.definition, graph.Input)]:
        raise ModelError(f"its function reads the placeholder {strays[0]!r}, which nothing feeds")
    bound = set(symbols_in(size for x in given for size in x.shape))
    for node in (*context.effects, *(tensor.node for tensor in made)):
        if unbound := [size for size in node.symbols if size not in bound and not size.name.startswith("?")]:
            raise ModelError(f"its function uses the size {unbound[0].name!r}: take sizes from its inputs' shapes")
    builder.current_scope().effects += context.effects
    return [result._ir for result in results]
