"""The one expression type, for sizes, indices and values alike.

Expressions are interned, so equal ones are the same object. Build them with the operators here and the functions
of `scalar`, which simplify as they go; `intern` alone does not.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from tilewright.ir.dtypes import BOOL, INDEX, DType

Bound: TypeAlias = int | float  # an integer, or an infinity


class Expr:
    """An operation `op` on `args`. `value` holds whatever else it needs, as `operations.py` lists for each."""

    __slots__ = ("__weakref__", "args", "depth", "digest", "dtype", "hi", "lo", "op", "sources", "value", "variables")
    __array_ufunc__ = None  # makes `numpy_scalar * expr` come here

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    lo: Bound  # the range of an index
    hi: Bound
    variables: frozenset[Expr]  # the loop variables and size symbols in it
    sources: frozenset[Any]  # the arrays that it reads, and FAILURE if it may fail
    depth: int
    digest: int  # orders the terms of a polynomial the same way in every process

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def name(self) -> str:
        """The name of a variable or symbol."""
        return str(self.value[0])

    @property
    def extent(self) -> Size:
        """A loop variable is below this."""
        extent: Size = self.value[1]
        return extent

    @property
    def typical(self) -> int:
        """The value of a symbol to plan for."""
        return int(self.value[1])

    def __repr__(self) -> str:
        return text.expression(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (self.op, self.dtype, self.args, self.value, self.lo, self.hi)

    def __bool__(self) -> bool:
        if not self.is_const:
            raise TypeError(f"the truth of {self} is known only at run time")
        return bool(self.value)

    def __add__(self, other: Value) -> Expr:
        return scalar.add(self, other)

    def __radd__(self, other: Value) -> Expr:
        return scalar.add(other, self)

    def __sub__(self, other: Value) -> Expr:
        return scalar.sub(self, other)

    def __rsub__(self, other: Value) -> Expr:
        return scalar.sub(other, self)

    def __mul__(self, other: Value) -> Expr:
        return scalar.mul(self, other)

    def __rmul__(self, other: Value) -> Expr:
        return scalar.mul(other, self)

    def __truediv__(self, other: Value) -> Expr:
        return scalar.div(self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return scalar.div(other, self)

    def __floordiv__(self, other: Size) -> Expr:
        return scalar.floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Expr:
        return scalar.floordiv(other, self)

    def __mod__(self, other: Size) -> Expr:
        return scalar.mod(self, other)

    def __rmod__(self, other: Size) -> Expr:
        return scalar.mod(other, self)

    def __neg__(self) -> Expr:
        return scalar.neg(self)

    def __lt__(self, other: Value) -> Expr:
        return scalar.lt(self, other)

    def __le__(self, other: Value) -> Expr:
        return scalar.le(self, other)

    def __gt__(self, other: Value) -> Expr:
        return scalar.lt(other, self)

    def __ge__(self, other: Value) -> Expr:
        return scalar.le(other, self)

    def __and__(self, other: Value) -> Expr:
        return scalar.bitwise("and", self, other)

    def __or__(self, other: Value) -> Expr:
        return scalar.bitwise("or", self, other)

    def __xor__(self, other: Value) -> Expr:
        return scalar.bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Expr:
        return scalar.invert(self)

    def __lshift__(self, other: Value) -> Expr:
        return scalar.binary("shl", self, other)

    def __rshift__(self, other: Value) -> Expr:
        return scalar.binary("shr", self, other)


Size: TypeAlias = int | Expr  # in a shape, a known size is always an int
Shape: TypeAlias = tuple[Size, ...]
Value: TypeAlias = Expr | int | float | bool

FAILURE = "failure"
TYPICAL_SIZE = 96  # what schedules plan for where nothing is known of a dynamic size
_DIGEST_MULTIPLIER = 0x100000001B3  # the 64-bit FNV prime
_DIGEST_MODULUS = 2**61 - 1
_NOTHING: frozenset[Any] = frozenset()
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_recent: deque[Expr] = deque(maxlen=1 << 13)  # kept alive, as the same indices are made and dropped again and again


def _release_in_child() -> None:
    """The thread that held the lock at a fork does not exist in the child."""
    global _interning
    _interning = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


def intern(
    op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Any = None, lo: Bound = -math.inf, hi: Bound = math.inf
) -> Expr:
    """Returns the one expression with these parts, without simplifying it."""
    key = (op, dtype, args, value.hex() if type(value) is float else value)  # tells -0.0 from 0.0, and finds NaN
    found = _interned.get(key)
    if found is not None:
        return found
    new = Expr()
    new.op, new.dtype, new.args, new.value, new.lo, new.hi = op, dtype, args, value, lo, hi
    variables = frozenset((new,)) if op in ("var", "symbol") else _NOTHING
    sources = _NOTHING
    if op == "load":
        sources = frozenset((value,))
    elif op == "fail":
        sources = frozenset((FAILURE,))
    depth = 0
    digest = zlib.crc32(f"{op} {dtype.name} {value}".encode(errors="replace"))
    for arg in args:  # shares an operand's sets where it can, which saves time and memory
        if not arg.variables <= variables:
            variables = variables | arg.variables if variables else arg.variables
        if not arg.sources <= sources:
            sources = sources | arg.sources if sources else arg.sources
        if arg.depth > depth:
            depth = arg.depth
        digest = (digest * _DIGEST_MULTIPLIER + arg.digest) % _DIGEST_MODULUS
    new.variables, new.sources, new.depth, new.digest = variables, sources, depth + 1, digest
    if not sources:  # or it might keep a tensor's weights
        _recent.append(new)
    with _interning:
        return _interned.setdefault(key, new)


def index(value: Size) -> Expr:
    """Returns a size or index as an expression."""
    if isinstance(value, Expr):
        return value
    number = int(value)
    return _SMALL[number] if number in _SMALL else intern("const", INDEX, (), number, number, number)


def as_size(value: Size) -> Size:
    """Returns an int if the value is known, so that shapes compare with `==`."""
    if isinstance(value, Expr):
        return int(value.value) if value.is_const else value
    return int(value)


def variable(name: str, extent: Size) -> Expr:
    """Returns a loop variable, which runs from 0 up to `extent`."""
    extent = as_size(extent)
    return intern("var", INDEX, (), (name, extent), 0, max(index(extent).hi - 1, 0))


def symbol(name: str, typical: int = TYPICAL_SIZE) -> Expr:
    """Returns a size that is bound at run time. It may be anything from zero up, but schedules plan for `typical`."""
    return intern("symbol", INDEX, (), (name, typical), 0, math.inf)


def walk(*roots: Expr, only_reading: bool = False) -> Iterator[Expr]:
    """Yields each distinct subexpression, operands before their users and left to right.

    With `only_reading`, it skips those that have no sources, which are most.
    """
    seen: set[Expr] = set()
    parents: list[Expr] = []
    unvisited = [iter(roots)]  # the operands of each parent
    while unvisited:
        for e in unvisited[-1]:
            if e in seen or (only_reading and not e.sources):
                continue
            seen.add(e)
            if not e.args:
                yield e
                continue
            parents.append(e)
            unvisited.append(iter(e.args))
            break
        else:
            unvisited.pop()
            if parents:
                yield parents.pop()


def loads(*roots: Expr) -> list[Expr]:
    return [e for e in walk(*roots, only_reading=True) if e.op == "load"]


def symbols_in(values: Iterable[Size]) -> list[Expr]:
    """Returns the size symbols in some expressions, in order of name."""
    found = {v for value in values if isinstance(value, Expr) for v in value.variables if v.op == "symbol"}
    return sorted(found, key=lambda v: v.name)


_SMALL = {n: intern("const", INDEX, (), n, n, n) for n in range(-1, 65)}
ZERO, ONE = _SMALL[0], _SMALL[1]
FALSE, TRUE = intern("const", BOOL, (), False), intern("const", BOOL, (), True)

# The operators above simplify and print through these, which build on this module in turn.
from tilewright.ir import scalar, text  # noqa: E402
