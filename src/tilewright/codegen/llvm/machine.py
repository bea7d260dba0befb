"""From LLVM text to object code. The text is already vectorised, unrolled and hoisted, so the pipeline is short."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm

from tilewright.codegen.host.lowering import HostProgram
from tilewright.codegen.kernels import Function
from tilewright.codegen.llvm.host import host_text
from tilewright.codegen.llvm.kernels import kernel_text
from tilewright.target import Target

# GNU's assembler for Windows refuses these and the section flag "i", and x86-64 code needs neither.
_EPILOGUE_MARKS = re.compile(r"^\t\.seh_(start|end)epilogue\n", re.MULTILINE)


class Modules:
    """The text of a model: its kernels, which are optimised, and its host program, which is not."""

    def __init__(
        self, program: HostProgram, names: dict[Function, str], target: Target, entry: str, number: Callable[[str], int]
    ) -> None:
        """`number` gives what a failure with some message reports."""
        self._target = target
        declarations = dict.fromkeys(["@zeros = internal constant [128 x i8] zeroinitializer, align 64"])
        bodies = [kernel_text(name, function, target, declarations, number) for function, name in names.items()]
        self.extensions = tuple(dict.fromkeys(feature for function in names for feature in function.features))
        self.kernels = self._module(bodies, declarations)
        declarations = {}
        self.host = self._module([host_text(entry, program, names, declarations, number)], declarations)

    def objects(self) -> list[bytes]:
        """To load into a process. One for each module, as a long host program compiles much faster on its own."""
        return [self._emit(_object, text, is_loaded=True) for text in (self.kernels, self.host)]

    def single_object(self) -> bytes:
        """For the system's own linker."""
        image: bytes = self._emit(_object, self.kernels, self.host)
        return image

    def assembly(self) -> str:
        """The text of the single object."""
        text = self._emit(lambda machine, module: machine.emit_assembly(module), self.kernels, self.host)
        if self._target.isa.architecture == "x86_64":
            text = _EPILOGUE_MARKS.sub("", text)
        return str(text).replace('.drectve,"yni"', '.drectve,"yn"')

    def _module(self, bodies: Iterable[str], declarations: Iterable[str]) -> str:
        tuning = f'"tune-cpu"="{self._target.processor}" "prefer-vector-width"="{8 * self._target.isa.vector_bytes}"'
        return "\n\n".join(
            [
                f'target triple = "{self._target.triple}"',
                *bodies,
                "\n".join(declarations),
                f"attributes #0 = {{ nounwind uwtable {tuning} }}\n",
            ]
        )

    def _emit(self, emit: Callable[[Any, Any], Any], *texts: str, is_loaded: bool = False) -> Any:
        """Makes one file of some of the modules."""
        machine = target_machine(self._target, 2 if self.kernels in texts else 0, is_loaded, self.extensions)
        with llvm.create_context() as context, llvm.parse_assembly(texts[0], context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            if texts[0] is self.kernels:
                _optimize(module, machine)
            for text in texts[1:]:
                module.link_in(llvm.parse_assembly(text, context))
            return emit(machine, module)


def target_machine(target: Target, level: int, is_loaded: bool, extensions: Iterable[str] = ()) -> Any:
    """The linker that loads code on Windows takes ELF, and may place sections any distance apart."""
    _initialize()
    triple, reloc, model = target.triple, "pic", "small"
    if is_loaded and target.system == "windows":
        triple, reloc, model = f"{target.isa.architecture}-pc-windows-msvc-elf", "static", "large"
    return llvm.Target.from_triple(triple).create_target_machine(
        target.isa.baseline, ",".join(f"+{name}" for name in extensions), opt=level, reloc=reloc, codemodel=model
    )


def _object(machine: Any, module: Any) -> Any:
    return machine.emit_object(module)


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
