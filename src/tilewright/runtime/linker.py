"""Loads object code into this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

_numbers = itertools.count()


class Linked:
    """The address of an entry point, valid while this object lives."""

    def __init__(self, objects: Sequence[bytes], entry: str) -> None:
        library = llvm.JITLibraryBuilder().add_current_process().export_symbol(entry)
        for image in objects:
            library.add_object_img(image)
        self._library = library.link(_linker(), f"model{next(_numbers)}")
        self.address: int = self._library[entry]


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
