"""The kernels and the host program as text, for people to read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tilewright.codegen.host import steps
from tilewright.codegen.host.program import HostProgram
from tilewright.codegen.kernels import Lowered
from tilewright.ir.graph import Type
from tilewright.ir.printer import block_lines, brief, indented


def program_text(program: HostProgram, kernels: Mapping[str, Lowered]) -> str:
    names = {
        function: steps.FunctionName(name, n)
        for name, kernel in kernels.items()
        for n, function in enumerate(kernel.functions)
    }
    lines = []
    for function, name in names.items():
        parameters = [f"{b}: {Type(b.shape, b.dtype)}" for b in function.buffers] + list(map(str, function.symbols))
        lines += [f"def {name}({', '.join(parameters)}):", *indented(block_lines(function.outline)), ""]
    header = f"def main():  # with an arena of {program.memory.arena_bytes} bytes"
    return "\n".join([*lines, header, *indented(_lines(program.steps, program))])


def _lines(block: Sequence[steps.Step], program: HostProgram) -> Iterator[str]:
    for step in block:
        match step:
            case steps.Launch():
                arguments = ", ".join(map(str, (*step.places, *step.sizes.arguments)))
                yield f"{step.function}({arguments})  # {brief(program.sites[step.site].origins)}"
            case steps.Require():
                yield f"assert {step.condition}, {step.message!r}"
            case steps.Assign():
                yield f"{', '.join(map(str, step.symbols))} = {', '.join(map(str, step.values))}"
            case steps.HostIf():
                yield f"if {step.condition}:"
                yield from indented(_lines(step.then, program))
                yield "else:"
                yield from indented(_lines(step.otherwise, program))
            case steps.HostWhile():
                yield f"while {step.condition}:"
                yield from indented(_lines(step.body, program))
            case _:
                fields = [f"{f.name}={getattr(step, f.name)}" for f in dataclasses.fields(step) if f.name != "site"]
                yield f"{type(step).__name__.lower()}({', '.join(fields)})"
