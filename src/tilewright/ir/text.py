"""Expressions as text, in Python's syntax.

A tuning record's key is a hash of this text, so it is part of that format: `tests/samples/kernel-keys.json` pins it.
"""

from __future__ import annotations

from collections import Counter

from tilewright.ir.expr import Expr, walk

_ATOM = 9
_INFIX = {
    "or": ("|", 1),
    "xor": ("^", 2),
    "and": ("&", 3),
    "lt": ("<", 0),
    "le": ("<=", 0),
    "eq": ("==", 0),
    "shl": ("<<", 4),
    "shr": (">>", 4),
    "add": ("+", 5),
    "sub": ("-", 5),
    "mul": ("*", 6),
    "product": ("*", 6),
    "div": ("/", 6),
    "floordiv": ("//", 6),
    "mod": ("%", 6),
}
_LONG = 48  # a longer part is named, if it is used twice


def expression(root: Expr) -> str:
    uses = Counter(arg for e in walk(root) for arg in e.args)
    shown: dict[Expr, tuple[str, int]] = {}
    named: list[str] = []
    for e in walk(root):
        shown[e] = _show(e, [shown[arg] for arg in e.args])
        if uses[e] > 1 and len(shown[e][0]) > _LONG:
            named.append(f"v{len(named)} = {shown[e][0]}")
            shown[e] = f"v{len(named) - 1}", _ATOM
    return shown[root][0] + (f" where {'; '.join(named)}" if named else "")


def _show(e: Expr, args: list[tuple[str, int]]) -> tuple[str, int]:
    """The text, and how tightly it binds."""
    plain = ", ".join(text for text, _ in args)
    if e.op in _INFIX:
        sign, level = _INFIX[e.op]
        return f" {sign} ".join(_above(arg, level + (n > 0 or not level)) for n, arg in enumerate(args)), level
    match e.op:
        case "const":
            return (f"{e.value:.9g}" if e.dtype.is_float and e.dtype.bits < 64 else repr(e.value)), _ATOM
        case "var" | "symbol":
            return (e.name if e.name.isprintable() else repr(e.name)), _ATOM  # a size's name comes from the model
        case "load":
            return f"{e.value}[{plain}]", _ATOM
        case "sum":
            constant, coefficients = e.value
            ordered = sorted(zip(coefficients, args, strict=True), key=lambda term: (-term[0], term[1]))
            parts = [(c, _above(arg, 6) + (f" * {abs(c)}" if abs(c) != 1 else "")) for c, arg in ordered]
            parts += [(constant, str(abs(constant)))] if constant else []
            text = "".join(f" {'-' if c < 0 else '+'} {part}" for c, part in parts)
            return (text[3:] if text[1] == "+" else f"0{text}"), 5
        case "not":
            return f"~{_above(args[0], _ATOM)}", 8
        case "cast":
            return f"{e.dtype}({plain})", _ATOM
        case "bitcast":
            return f"bitcast({plain}, {e.dtype})", _ATOM
        case "fail":
            return f"fail({e.value!r})", _ATOM
        case "parameter":
            return f"p{e.value}", _ATOM
        case "tuple":
            return f"({plain})", _ATOM
        case "field":
            return f"{_above(args[0], _ATOM)}.{e.value}", _ATOM
        case "scan":
            axis, is_reversed = e.value
            return f"scan({plain}, axis={axis}{', reversed' if is_reversed else ''})", _ATOM
        case "update":
            return f"update({plain}, by={e.value[0]!r})", _ATOM
        case "reduce":
            return f"reduce({e.value[0]!r}, {plain}, {list(e.value[1])})", _ATOM
    return f"{e.op}({plain})", _ATOM


def _above(shown: tuple[str, int], level: int) -> str:
    return shown[0] if shown[1] >= level else f"({shown[0]})"
