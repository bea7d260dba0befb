"""Loads object code into this process."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import ResourceError
from tilewright.runtime import forking
from tilewright.runtime.host import host_extensions

forking.wait_for(llvm.ffi.lib._lock._lock)  # llvmlite holds it during every call into LLVM


class Linked:
    """The address of an entry point, valid while this object lives."""

    def __init__(self, objects: Sequence[bytes], entry: str) -> None:
        _require_executable_memory()
        host_extensions()  # which asks the system for AMX, as each process must, wherever the code was compiled
        library = llvm.JITLibraryBuilder().add_current_process().export_symbol(entry)
        for image in objects:
            library.add_object_img(image)
        linker = _linker()  # one that was shared would keep a few kilobytes of every library that it ever held
        linked = library.link(linker, "model")
        self.address: int = linked[entry]
        weakref.finalize(self, _unload, linked, linker).atexit = False


def _require_executable_memory() -> None:
    """LLVM's linker aborts the process if it cannot make its pages executable, so this tries on one page first."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise ResourceError(
            f"this process may not map executable memory ({os.strerror(error.errno or 0)}), which a model's code "
            "needs. Lift the restriction (systemd's MemoryDenyWriteExecute, SELinux's execmem or a seccomp filter), "
            "or use a library built by `tilewright export`"
        ) from None


def _unload(linked: Any, linker: Any) -> None:
    linked.close()
    linker.close()


def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")  # there, llvmlite has only the older linker
