"""From LLVM text to object code. The text is already vectorised, unrolled and hoisted, so the pipeline is short."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from tilewright.target import Target

MAX_STRENGTH_REDUCED_LINES = 600
# GNU's assembler for Windows refuses these and the section flag "i", and x86-64 code needs neither.
_EPILOGUE_MARKS = re.compile(r"^\t\.seh_(start|end)epilogue\n", re.MULTILINE)


@dataclass(frozen=True)
class LlvmModule:
    text: str
    features: tuple[str, ...] = ()  # the extensions of the instruction set that it uses
    is_optimised: bool = True  # a host program is not, as it may be very long and runs little


def module_text(bodies: Iterable[str], declarations: Iterable[str], target: Target) -> str:
    tuning = f'"tune-cpu"="{target.processor}" "prefer-vector-width"="{8 * target.isa.vector_bytes}"'
    attributes = f"attributes #0 = {{ nounwind uwtable {tuning} }}\n"
    return "\n\n".join([f'target triple = "{target.triple}"', *bodies, "\n".join(declarations), attributes])


def features_of(modules: Iterable[LlvmModule]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(feature for module in modules for feature in module.features))


def object_to_load(module: LlvmModule, target: Target) -> bytes:
    """The object code of one module, for the linker in `runtime/linker.py`."""
    with _linked([module], target, is_loaded=True) as (machine, linked):
        return bytes(machine.emit_object(linked))


def object_to_export(modules: Sequence[LlvmModule], target: Target) -> bytes:
    """One object file of all the modules, for the system's own linker."""
    with _linked(modules, target, is_loaded=False) as (machine, linked):
        return bytes(machine.emit_object(linked))


def assembly(modules: Sequence[LlvmModule], target: Target) -> str:
    """The text of `object_to_export`."""
    with _linked(modules, target, is_loaded=False) as (machine, linked):
        text = str(machine.emit_assembly(linked))
    if target.isa.architecture == "x86_64":
        text = _EPILOGUE_MARKS.sub("", text)
    return text.replace('.drectve,"yni"', '.drectve,"yn"')


@contextlib.contextmanager
def _linked(modules: Sequence[LlvmModule], target: Target, is_loaded: bool) -> Iterator[tuple[Any, Any]]:
    """Parses and optimises each module on its own, and gives a target machine and the modules joined as one."""
    level = 0 if is_loaded and not modules[0].is_optimised else 2  # a user waits for a load, and seldom for an export
    machine = target_machine(target, level, is_loaded, features_of(modules))
    with machine, llvm.create_context() as context, _parsed(modules[0], machine, context) as linked:
        for module in modules[1:]:
            linked.link_in(_parsed(module, machine, context))
        is_long = any(module.text.count("\n") > MAX_STRENGTH_REDUCED_LINES for module in modules)
        with _without_strength_reduction() if is_long else contextlib.nullcontext():
            yield machine, linked


@contextlib.contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """That pass takes two thirds of LLVM's time on long unrolled loops, to save an instruction or two in each.

    The option is the whole process's, so no other thread may call LLVM meanwhile.
    """
    with llvm.ffi.lib._lock._lock:
        llvm.set_option("tilewright", "-disable-lsr=true")
        try:
            yield
        finally:
            llvm.set_option("tilewright", "-disable-lsr=false")


def _parsed(module: LlvmModule, machine: Any, context: Any) -> Any:
    parsed = llvm.parse_assembly(module.text, context)
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    if module.is_optimised:
        _optimize(parsed, machine)
    return parsed


def target_machine(target: Target, level: int, is_loaded: bool, extensions: Iterable[str] = ()) -> Any:
    """The linker that loads code on Windows takes ELF, and may place sections any distance apart."""
    _initialize()
    triple, reloc, model = target.triple, "pic", "small"
    if is_loaded and target.system == "windows":
        triple, reloc, model = f"{target.isa.architecture}-pc-windows-msvc-elf", "static", "large"
    return llvm.Target.from_triple(triple).create_target_machine(
        target.isa.baseline, ",".join(f"+{name}" for name in extensions), opt=level, reloc=reloc, codemodel=model
    )


def _optimize(module: Any, machine: Any) -> None:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
