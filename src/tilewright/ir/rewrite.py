"""Rebuilding expressions, which simplifies them afresh. Recursion follows an expression's depth, which is capped."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.ir import polynomial, scalar
from tilewright.ir.expr import FALSE, ONE, TRUE, Expr, Shape, Size, as_size, index, intern


def rebuild(e: Expr, args: Sequence[Expr]) -> Expr:
    """Applies the operation of `e` to other operands."""
    op = e.op
    if op == "sum":
        total = {ONE: e.value[0]}
        for arg, coefficient in zip(args, e.value[1], strict=True):
            polynomial.accumulate(total, arg, coefficient)
        return polynomial.from_terms(total)
    if op == "load":
        return scalar.load(e.value, args)
    if op in _FOLDS:
        return functools.reduce(_FOLDS[op], args)
    if op in ("and", "or", "xor"):
        return scalar.bitwise(op, *args)
    if op == "select":
        return scalar.where(*args)
    if op == "choose":
        return scalar.choose(args[0], args[1:])
    if op == "cast":
        return scalar.cast(args[0], e.dtype)
    if op == "bitcast":
        return scalar.bitcast(args[0], e.dtype)
    if op == "not":
        return scalar.invert(args[0])
    if op == "unlikely":
        return scalar.unlikely(args[0])
    if op == "optional":
        return scalar.optional(args[0])
    if op == "tuple":
        return scalar.packed(args)
    if op == "field":
        return scalar.field(args[0], e.value)
    if op in ("reduce", "scan", "update", "word", "dot", "shuffle"):
        return intern(op, e.dtype, tuple(args), e.value)
    return scalar.unary(op, args[0]) if len(args) == 1 else scalar.binary(op, *args)


_FOLDS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **scalar.BINARY,
    "product": polynomial.multiply,
    "floordiv": polynomial.floordiv,
    "mod": polynomial.mod,
    "pow": scalar.power,
    "guard": scalar.guard,
}


class Rewriter:
    """Rebuilds expressions from the leaves up, sharing work between calls.

    `replace` maps whole subexpressions; `read` turns each load, given its source and new indices, into an expression.
    """

    def __init__(
        self, replace: Mapping[Expr, Expr] | None = None, read: Callable[[Any, list[Expr]], Expr] | None = None
    ) -> None:
        self._done = dict(replace or {})
        self._read = read
        self._variables = frozenset(v for e in self._done for v in e.variables)
        self._replaces_closed_parts = any(not e.variables for e in self._done)

    def __call__(self, e: Expr) -> Expr:
        done = self._done.get(e)
        if done is not None:
            return done
        is_reread = self._read and e.sources
        if not is_reread and not self._replaces_closed_parts and self._variables.isdisjoint(e.variables):
            return e
        done = self._done[e] = self._visit(e)
        return done

    def size(self, size: Size) -> Size:
        return as_size(self(size)) if isinstance(size, Expr) else size

    def shape(self, shape: Sequence[Size]) -> Shape:
        return tuple([self.size(size) for size in shape])

    def _visit(self, e: Expr) -> Expr:
        if e.op in ("select", "choose", "guard"):  # skip what a known condition discards
            first = self(e.args[0])
            if e.op == "choose" and first.is_const:
                return self(scalar.choose(first, e.args[1:]))
            if first is TRUE:
                return self(e.args[1])
            if first is FALSE and e.op == "select":
                return self(e.args[2])
        args = [self(arg) for arg in e.args]
        if e.op == "load" and self._read:
            return self._read(e.value, args)
        return e if tuple(args) == e.args else rebuild(e, args)


def renaming(old: Sequence[Expr], new: Sequence[Expr]) -> Rewriter:
    """Replaces the axes of a definition, of which those of size one are plain zeros."""
    return Rewriter({a: b for a, b in zip(old, new, strict=True) if a is not b and not a.is_const})


def substitute(e: Size, values: Mapping[Expr, Size]) -> Expr:
    return Rewriter({old: index(new) for old, new in values.items()})(index(e))


def expand(e: Expr, rule: Callable[[Expr], Expr], done: dict[Expr, Expr]) -> Expr:
    """Applies `rule` to every subexpression, operands first."""
    if e not in done:
        args = [expand(arg, rule, done) for arg in e.args]
        done[e] = rule(e if tuple(args) == e.args else rebuild(e, args))
    return done[e]
