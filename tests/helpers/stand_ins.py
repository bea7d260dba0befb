"""Runs code for x86's matrix extensions on a processor that lacks them, and that qemu cannot emulate either.

Each instruction is replaced by its definition from Intel's manual: in plain LLVM, or for AMX by a call to c/tiles.c.
All else is the real code.
"""

import ctypes
import dataclasses
import functools
import re
import tempfile

from c_programs import PROGRAMS, STRICT, run

from tilewright.codegen.llvm import machine
from tilewright.driver import runnable
from tilewright.runtime.host import why_not_runnable
from tilewright.runtime.targets import parse_target

_DECLARED = re.compile(r"declare <(\d+) x (\w+)> @llvm\.(x86\.avx512\w*\.(?:vpdpbusd|dpbf16ps)\.\d+)\(.*")
_TILE_CALL = re.compile(r"call void @llvm\.x86\.(ldtilecfg|tile\w+|tdp\w+)\(")


def _definition(match):
    lanes, total, name = int(match[1]), match[2], match[3]
    count, narrow, widen = (4, "i8", ("zext", "sext")) if total == "i32" else (2, "bfloat", ("fpext", "fpext"))
    sums, operand, wide = f"<{lanes} x {total}>", f"<{count * lanes} x {narrow}>", f"<{count * lanes} x {total}>"
    f = "f" * (total == "float")
    lines = [f"%x = {widen[0]} {operand} %a to {wide}", f"%y = {widen[1]} {operand} %b to {wide}"]
    lines.append(f"%products = {f}mul {wide} %x, %y")
    for n in range(count):
        picked = ", ".join(f"i32 {count * lane + n}" for lane in range(lanes))
        lines.append(f"%p{n} = shufflevector {wide} %products, {wide} poison, <{lanes} x i32> <{picked}>")
        lines.append(f"%s{n + 1} = {f}add {sums} %s{n}, %p{n}")
    body = "\n".join([*lines, f"ret {sums} %s{count}"])
    return f"define internal {sums} @{name}({sums} %s0, {operand} %a, {operand} %b) {{\n{body}\n}}"


@functools.cache
def tile_unit():
    with tempfile.TemporaryDirectory() as folder:
        run("gcc", *STRICT, "-O2", "-shared", "-fPIC", PROGRAMS / "tiles.c", "-o", "tiles.so", cwd=folder)
        unit = ctypes.CDLL(f"{folder}/tiles.so")
    unit.take_fault.restype = ctypes.c_char_p
    return unit


def _call_to_tile_unit(match):
    return f"call void inttoptr (i64 {ctypes.cast(tile_unit()[match[1]], ctypes.c_void_p).value} to ptr)("


def _ask_permission(triple, isa, extensions):
    if any(name.startswith("amx") for name in extensions):
        tile_unit().set_permission(1)


def stand_in(monkeypatch, processor, always=False):
    """Does nothing where this processor has the real instructions, unless `always`."""
    target, here = parse_target(processor), parse_target()
    if not always and not why_not_runnable(target.triple, target.isa, target.extensions):
        return
    parse, make = machine._parsed, machine.target_machine
    if "amx-int8" in target.extensions:
        tile_unit().set_permission(0)

    def parsed(module, *arguments):
        text = _DECLARED.sub(_definition, module.text)
        text = re.sub(r"@llvm\.(x86\.avx512\w*\.(vpdpbusd|dpbf16ps))", r"@\1", text)
        text = _TILE_CALL.sub(_call_to_tile_unit, text)
        return parse(dataclasses.replace(module, text=text), *arguments)

    monkeypatch.setattr(machine, "_parsed", parsed)
    monkeypatch.setattr(
        machine, "target_machine", lambda t, *rest: make(dataclasses.replace(t, isa=here.isa), *rest[:2])
    )
    monkeypatch.setattr(runnable, "why_not_runnable", _ask_permission)
