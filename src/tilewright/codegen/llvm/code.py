"""LLVM text under construction: typed values, and nested scopes that hoist each instruction as far out as it can go.

Each value knows the depth of the scope that defines it, and a pure instruction goes in the scope of its deepest
operand. So in loops over i and then j, the `i * 64` of `x[i * 64 + j]` is written before the loop over j, and once.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType

_ELEMENT_TYPES = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 1000000}'


class Value(NamedTuple):
    """An operand: a register such as `%v3`, or a constant. It is a vector if `width` is over one."""

    name: str
    element: str
    width: int = 1
    depth: int = 0  # of the scope that defines it

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def element_type(dtype: DType) -> str:
    """Returns LLVM's name for a type. Floats of under 32 bits are only bit patterns by now, and so are integers."""
    return _ELEMENT_TYPES.get(dtype) or f"i{8 * dtype.bytes}"


def constant(number: float, dtype: DType) -> Value:
    element = element_type(dtype)
    if dtype in (FLOAT32, FLOAT64):
        return Value(f"0x{struct.pack('>d', number).hex()}", element)
    if dtype.working is not dtype:
        number = np.asarray(dtype.numpy.type(number)).view(f"u{dtype.bytes}").item()
    return integer(int(number), element)


def integer(number: int, element: str = "i64") -> Value:
    """Returns an integer constant, wrapped into the signed range in which LLVM writes it."""
    bits = int(element.removeprefix("i"))
    if bits > 1:
        lowest = -(1 << (bits - 1))
        number = (number - lowest) % (1 << bits) + lowest
    return Value(str(number), element)


def integers(numbers: Collection[int], element: str) -> Value:
    return Value(f"<{', '.join(f'{element} {n}' for n in numbers)}>", element, len(numbers))


def mangled(value: Value) -> str:
    """Returns the suffix by which an intrinsic names a type."""
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return element if value.width == 1 else f"v{value.width}{element}"


@dataclass
class CodeScope:
    """The body of a function, a loop or a branch."""

    is_certain: bool = False  # whether it runs whenever its parent does
    written: Collection[object] = ()  # the buffers that it stores to
    lines: list[str] = field(default_factory=list)
    remembered: list[Hashable] = field(default_factory=list)


class Code:
    """The body of one function."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.declarations = declarations
        self.scopes = [CodeScope()]
        self.allocations: list[str] = []
        self.known: dict[Hashable, Value] = {}
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, *texts: str) -> None:
        self.scopes[-1].lines += texts

    def pure(self, text: str, element: str, width: int, *operands: Value) -> Value:
        """Writes an instruction that depends on its operands alone and cannot trap, once, and as far out as it can."""
        if text not in self.known:
            depth = max([operand.depth for operand in operands], default=0)
            self.remember(text, self.at(depth, text, element, width))
        return self.known[text]

    def at(self, depth: int, text: str, element: str, width: int = 1) -> Value:
        value = Value(self.fresh(), element, width, depth)
        self.scopes[depth].lines.append(f"{value.name} = {text}")
        return value

    def here(self, text: str, element: str, width: int = 1) -> Value:
        return self.at(self.depth, text, element, width)

    def remember(self, key: Hashable, value: Value) -> Value:
        self.known[key] = value
        self.scopes[value.depth].remembered.append(key)
        return value

    def call(self, name: str, result: str, *arguments: Value) -> str:
        """Declares a function, and returns the text of a call to it."""
        self.declarations[f"declare {result} @{name}({', '.join(argument.type for argument in arguments)})"] = None
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def allocate(self, size: int) -> Value:
        name = self.fresh("%m")
        self.allocations.append(f"{name} = alloca [{size} x i8], align 64")
        return Value(name, "ptr")

    @contextlib.contextmanager
    def nested(self, *, is_certain: bool = False, written: Collection[object] = ()) -> Iterator[list[str]]:
        """Collects lines for the caller to place."""
        self.scopes.append(scope := CodeScope(is_certain, written))
        yield scope.lines
        for key in self.scopes.pop().remembered:
            self.known.pop(key, None)

    def if_else(self, condition: Value, then: list[str], otherwise: list[str], *, is_unlikely: bool = False) -> None:
        label = self.fresh("if")
        self.line(
            f"br {condition}, label %{label}.then, label %{label}.else{_UNLIKELY if is_unlikely else ''}",
            f"{label}.then:",
            *then,
            f"br label %{label}.end",
            f"{label}.else:",
            *otherwise,
            f"br label %{label}.end",
            f"{label}.end:",
        )

    @contextlib.contextmanager
    def counting(self, first: Value, end: Value, *, is_certain: bool, written: Collection[object]) -> Iterator[Value]:
        """Puts the lines written meanwhile in a loop, and yields its counter. `is_certain` says that first < end."""
        label = self.fresh("for")
        with self.nested(is_certain=is_certain, written=written) as body:
            yield Value(f"%{label}.i", "i64", 1, self.depth)
        self.line(
            f"br label %{label}.head",
            f"{label}.head:",
            f"%{label}.any = icmp slt {first}, {end.name}",
            f"br i1 {'true' if is_certain else f'%{label}.any'}, label %{label}, label %{label}.end",
            f"{label}:",
            f"%{label}.i = phi i64 [{first.name}, %{label}.head], [%{label}.next, %{label}.tail]",
            *body,
            f"br label %{label}.tail",
            f"{label}.tail:",
            f"%{label}.next = add nsw i64 %{label}.i, 1",
            f"%{label}.more = icmp ne i64 %{label}.next, {end.name}",
            f"br i1 %{label}.more, label %{label}, label %{label}.end",
            f"{label}.end:",
        )

    def while_loop(self, test: list[str], condition: Value, body: list[str]) -> None:
        label = self.fresh("while")
        self.line(
            f"br label %{label}",
            f"{label}:",
            *test,
            f"br {condition}, label %{label}.body, label %{label}.end",
            f"{label}.body:",
            *body,
            f"br label %{label}",
            f"{label}.end:",
        )

    def text(self, header: str, result: Value | None = None) -> str:
        lines = [*self.allocations, *self.scopes[0].lines, f"ret {result or 'void'}"]
        return "\n".join([f"{header} {{", *(line if line.endswith(":") else f"  {line}" for line in lines), "}"])
