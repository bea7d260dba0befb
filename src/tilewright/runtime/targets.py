"""Reads the name of a target, asking this machine for whatever the name does not specify."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace

import llvmlite.binding as llvm

from tilewright.errors import InputError
from tilewright.runtime import _native
from tilewright.runtime.gpu.named import gpu_named
from tilewright.runtime.host import host_extensions, host_processor, why_not_runnable
from tilewright.runtime.threads import thread_count
from tilewright.target import (
    AVX2,
    AVX512,
    INSTRUCTION_SETS,
    NEON,
    PROCESSORS,
    PROCESSORS_WITH,
    SSE2,
    Target,
    platform_of,
)

# It also aborts on a system, an ABI or an object format that it cannot pair with the processor.
_TRIPLE = re.compile(
    r"\w+(-(unknown|pc|w64|alpine|redhat|suse|conda))?-(linux(-(gnu|musl|android\d*))?|windows(-(gnu|msvc))?|freebsd[\d.]*)"
    r"|\w+-apple-(darwin|macosx?|ios)[\d.]*"
)


def parse_target(text: str = "cpu", threads: int | None = None) -> Target:
    """Reads "cpu", the name of a processor, TVM's spelling, "llvm -mtriple=... -mcpu=...", or a GPU's."""
    if gpu := isinstance(text, str) and gpu_named(text):
        return replace(parse_target("cpu", threads), gpu=gpu)
    threads, here = thread_count(threads), llvm.get_process_triple()
    triple, processor = _triple_and_processor(text)
    if processor is None and triple is None:
        isa = next(
            (
                isa
                for isa in INSTRUCTION_SETS
                if isa.architecture == platform_of(here)[0] and not why_not_runnable(here, isa)
            ),
            None,
        )
        if isa is None:
            raise InputError(f"this machine is {here}, and the targets are x86-64 and AArch64")
        name = host_processor()
        return Target(
            here,
            name if name in PROCESSORS else isa.baseline,
            isa,
            threads,
            _native.cache_bytes(1) or Target.l1_bytes,
            _native.cache_bytes(2) or Target.l2_bytes,
            tuple(name for name in host_extensions() if name != "avxvnni" or isa is AVX2),
        )
    processor = processor or (NEON if platform_of(triple or "")[0] == "aarch64" else SSE2).baseline
    if processor not in PROCESSORS:
        raise InputError(
            f"the target {processor!r} is unknown: use 'cpu', 'cuda', 'opencl' or one of {', '.join(PROCESSORS)}"
        )
    isa = PROCESSORS[processor]
    triple = triple or "-".join([isa.architecture, *here.split("-")[1:]])
    if not _TRIPLE.fullmatch(triple) and triple.partition("-")[2] != here.partition("-")[2]:
        raise InputError(f"the triple {triple!r} is unknown: use one for Linux, Windows, macOS or FreeBSD, like {here}")
    triple = re.sub(r"^(\w+)-windows", r"\1-pc-windows", triple)  # or LLVM takes the system for the vendor
    if platform_of(triple)[0] != isa.architecture:
        raise InputError(f"the triple {triple!r} does not suit {processor}, which is {isa.architecture}")
    extensions = tuple(name for name, processors in PROCESSORS_WITH.items() if processor in processors.split())
    l2_bytes = 1 << 20 if isa is AVX512 else Target.l2_bytes
    return Target(triple, processor, isa, threads, l2_bytes=l2_bytes, extensions=extensions)


def _triple_and_processor(text: str) -> tuple[str | None, str | None]:
    if not isinstance(text, str):
        raise InputError(f"the target must be text, such as 'cpu', but is {text!r}")
    try:
        kind, *flags = shlex.split(text)
    except ValueError:
        raise InputError(f"cannot read the target {text!r}") from None
    options = dict(flag.lstrip("-").partition("=")[::2] for flag in flags)
    if unknown := [flag for flag in options if kind != "llvm" or flag not in ("mtriple", "mcpu")]:
        raise InputError(f"the target {text!r} has the unknown option {unknown[0]!r}: llvm takes -mtriple and -mcpu")
    processor = options.get("mcpu") if kind == "llvm" else kind
    return options.get("mtriple"), None if processor in ("cpu", "native") else processor
