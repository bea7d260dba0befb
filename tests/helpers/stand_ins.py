"""Runs code for x86's dot-product extensions on a processor that lacks them, and that qemu cannot emulate either.

Each instruction is replaced by its definition in plain LLVM, from Intel's manual. All else is the real code.
"""

import dataclasses
import re

from tilewright.codegen.llvm import machine
from tilewright.driver import runnable
from tilewright.runtime.host import why_not_runnable
from tilewright.runtime.targets import parse_target

_DECLARED = re.compile(r"declare <(\d+) x (\w+)> @llvm\.(x86\.avx512\w*\.(?:vpdpbusd|dpbf16ps)\.\d+)\(.*")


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


def stand_in(monkeypatch, processor):
    """Does nothing where this processor has the real instructions."""
    target, here = parse_target(processor), parse_target()
    if not why_not_runnable(target.triple, target.isa, target.extensions):
        return
    parse, make = machine._parsed, machine.target_machine

    def parsed(module, *arguments):
        text = _DECLARED.sub(_definition, module.text)
        text = re.sub(r"@llvm\.(x86\.avx512\w*\.(vpdpbusd|dpbf16ps))", r"@\1", text)
        return parse(dataclasses.replace(module, text=text), *arguments)

    monkeypatch.setattr(machine, "_parsed", parsed)
    monkeypatch.setattr(
        machine, "target_machine", lambda t, *rest: make(dataclasses.replace(t, isa=here.isa), *rest[:2])
    )
    monkeypatch.setattr(runnable, "why_not_runnable", lambda *_: None)
