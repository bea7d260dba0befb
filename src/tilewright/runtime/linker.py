"""Loads object code into this process."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm


class Linked:
    """The address of an entry point, valid while this object lives."""

    def __init__(self, objects: Sequence[bytes], entry: str) -> None:
        library = llvm.JITLibraryBuilder().add_current_process().export_symbol(entry)
        for image in objects:
            library.add_object_img(image)
        linker = _linker()  # one that was shared would keep a few kilobytes of every library that it ever held
        linked = library.link(linker, "model")
        self.address: int = linked[entry]
        weakref.finalize(self, _unload, linked, linker).atexit = False


def _unload(linked: Any, linker: Any) -> None:
    linked.close()
    linker.close()


def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")  # there, llvmlite has only the older linker
