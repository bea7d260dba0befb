"""Stands in for the tuner's `build` in its workers, where a first step such as ("run", "crash") asks for a fault."""

import dataclasses
import os
import time

import llvmlite.binding as llvm

from tilewright.codegen.llvm.machine import target_machine
from tilewright.runtime.executable import ENTRY
from tilewright.tuning import building

ENTRY_BODIES = {
    "crash": "store volatile i8 0, ptr null\n ret void",
    "hang": "br label %spin\n spin:\n br label %spin",
    "idle": "ret void",
}


def build(workload, steps, target):
    match steps[:1]:
        case [("build", "crash")]:
            os.write(2, b"last words\n")
            os.abort()
        case [("build", "hang")]:
            time.sleep(3600)
        case [("build", "other", other)]:
            return building.build(other, [], target)
        case [("run", fault)]:
            built, code = building.build(workload, [], target), (_entry(ENTRY_BODIES[fault], target),)
            return building.Built(dataclasses.replace(built.executable, objects=code), built.layout, code)
    return building.build(workload, steps, target)


def _entry(body, target):
    machine = target_machine(target, 0, is_loaded=True)
    return machine.emit_object(llvm.parse_assembly(f"define void @{ENTRY}() {{\n{body}\n}}"))
