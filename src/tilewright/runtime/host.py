"""What this machine's processor is, and whether it can run some code."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import llvmlite.binding as llvm

from tilewright.runtime import _native
from tilewright.target import EXTENSIONS, InstructionSet, platform_of


@functools.cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


@functools.cache
def host_extensions() -> tuple[str, ...]:
    """Those that this process may use. AMX is not among them if the operating system refuses it."""
    found = _native.processor_extensions()
    return tuple(name for bit, name in enumerate(EXTENSIONS) if found >> bit & 1)


def host_processor() -> str:
    return str(llvm.get_host_cpu_name())


def why_not_runnable(triple: str, isa: InstructionSet, extensions: Iterable[str] = ()) -> str | None:
    if platform_of(triple) != platform_of(llvm.get_process_triple()):
        return f"it is compiled for {triple}, and this machine is {llvm.get_process_triple()}"
    missing = [feature for feature in isa.features if feature not in host_features()]
    missing += [extension for extension in extensions if extension not in host_extensions()]
    return f"it is compiled for {isa.name}, and this processor lacks {', '.join(missing)}" if missing else None
