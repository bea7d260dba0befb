"""The conditions on sizes that a trace relied on. PyTorch keeps them as Python text, which is read here, never run."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from typing import Any

from tilewright.errors import UnsupportedError, literally
from tilewright.frontends.torch.call import number
from tilewright.frontends.torch.operators.numbers import evaluate
from tilewright.ir import scalar
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import BOOL
from tilewright.ir.graph import Tensor

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.USub: "neg", ast.Not: "sym_not", ast.And: "and_", ast.Or: "or_", ast.BitAnd: "and_",
    ast.BitOr: "or_", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_FUNCTIONS = {"min": "sym_min", "max": "sym_max", "float": "sym_float", "int": "sym_int"}
_ABOUT_MEMORY = (".stride()", ".storage_offset()")  # inputs are made dense, whatever their strides


def require_guard(code: str, arguments: Mapping[str, Any]) -> None:
    """`code` calls the arguments of the model `L`."""
    if any(word in code for word in _ABOUT_MEMORY):
        return
    try:
        holds = number(_value(ast.parse(code, mode="eval").body, arguments), BOOL)
    except (SyntaxError, LookupError, TypeError, AttributeError):
        raise UnsupportedError(f"the model was traced under a condition that cannot be checked: {code}") from None
    require_of_data(holds, "the model was traced for inputs with " + literally(code))


def _value(e: ast.expr, arguments: Mapping[str, Any]) -> Any:
    def of(part: ast.expr) -> Any:
        return _value(part, arguments)

    match e:
        case ast.Constant(value):
            return value
        case ast.Name("L"):
            return arguments
        case ast.Subscript(ast.Name("L"), ast.Constant(str(name))) if name not in arguments:  # *args or **kwargs
            return {**arguments, **{n: arguments.get(f"{name}_{n}") for n in range(len(arguments))}}
        case ast.Subscript(whole, key):
            return of(whole)[of(key)]
        case ast.Attribute(whole, field):
            return of(whole)[field]
        case ast.Call(ast.Attribute(whole, "size"), []) if isinstance(tensor := of(whole), Tensor):
            return tensor.shape
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math" | "torch"), name), operands):
            name, values = _FUNCTIONS.get(name, name), list(map(of, operands))
            return (
                functools.reduce(functools.partial(evaluate, name), values) if values[1:] else evaluate(name, *values)
            )
        case ast.UnaryOp(op, operand):
            return evaluate(_OPERATORS[type(op)], of(operand))
        case ast.BinOp(left, op, right):
            return evaluate(_OPERATORS[type(op)], of(left), of(right))
        case ast.BoolOp(op, operands):
            return functools.reduce(functools.partial(evaluate, _OPERATORS[type(op)]), map(of, operands))
        case ast.Compare(first, comparisons, others):
            sides = [of(first), *map(of, others)]
            return scalar.all_of(map(evaluate, (_OPERATORS[type(op)] for op in comparisons), sides, sides[1:]))
    raise SyntaxError
