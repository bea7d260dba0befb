"""The one description of a processor, which the passes, the schedule rules and the back end all read."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import llvmlite.binding as llvm

from tilewright.errors import InputError
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, SMALL_INT8, UINT8, DType
from tilewright.runtime import _native
from tilewright.runtime.gpu.description import Gpu
from tilewright.runtime.gpu.named import gpu_named
from tilewright.runtime.threads import thread_count


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str
    baseline: str  # the LLVM processor that has just these instructions
    features: tuple[str, ...]  # what a processor needs to run them
    vector_bytes: int
    registers: int
    has_masked_memory: bool
    has_fma: bool
    level: int = 1  # as the C runtime's tw_processor_level counts


_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
AVX512 = InstructionSet("AVX-512", "x86_64", "x86-64-v4", _V4, 64, 32, True, True, 4)
AVX2 = InstructionSet("AVX2", "x86_64", "x86-64-v3", _V3, 32, 16, True, True, 3)
SSE4 = InstructionSet("SSE4.2", "x86_64", "x86-64-v2", _V2, 16, 16, False, False, 2)
SSE2 = InstructionSet("SSE2", "x86_64", "x86-64", (), 16, 16, False, False)
NEON = InstructionSet("NEON", "aarch64", "generic", (), 16, 32, False, True)
INSTRUCTION_SETS = (AVX512, AVX2, SSE4, SSE2, NEON)

# LLVM aborts on a processor that it does not know, so names are checked here first.
_PROCESSORS = {
    AVX512: "x86-64-v4 skylake-avx512 skx cascadelake cooperlake cannonlake icelake-client icelake-server rocketlake "
    "tigerlake sapphirerapids emeraldrapids graniterapids diamondrapids znver4 znver5",
    AVX2: "x86-64-v3 haswell core-avx2 broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake "
    "pantherlake gracemont sierraforest znver1 znver2 znver3",
    SSE4: "x86-64-v2 nehalem corei7 westmere sandybridge ivybridge silvermont goldmont tremont btver2 bdver1 bdver2",
    SSE2: "x86-64 nocona core2 penryn k8",
    NEON: "generic cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 cortex-a77 cortex-a78 "
    "cortex-a710 cortex-a720 cortex-x1 cortex-x2 cortex-x3 cortex-x4 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 "
    "ampere1 apple-m1 apple-m2 apple-m3 apple-m4",
}
PROCESSORS = {name: isa for isa, names in _PROCESSORS.items() for name in names.split()}
# Instructions beyond those sets, by LLVM's names, in the order of the C runtime's bits. Code needs those it uses.
_EXTENDED = {
    "avx512vnni": "cascadelake cooperlake icelake-client icelake-server rocketlake tigerlake sapphirerapids "
    "emeraldrapids graniterapids diamondrapids znver4 znver5",
    "avxvnni": "alderlake raptorlake meteorlake arrowlake lunarlake pantherlake gracemont sierraforest",
    "avx512bf16": "cooperlake sapphirerapids emeraldrapids graniterapids diamondrapids znver4 znver5",
    "dotprod": "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a710 cortex-a720 cortex-x1 cortex-x2 "
    "cortex-x3 cortex-x4 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 ampere1 apple-m1 apple-m2 apple-m3 apple-m4",
}
EXTENSIONS = tuple(_EXTENDED)
# It also aborts on a system, an ABI or an object format that it cannot pair with the processor.
_TRIPLE = re.compile(
    r"\w+(-(unknown|pc|w64|alpine|redhat|suse|conda))?-(linux(-(gnu|musl|android\d*))?|windows(-(gnu|msvc))?|freebsd[\d.]*)"
    r"|\w+-apple-(darwin|macosx?|ios)[\d.]*"
)


class Dot(NamedTuple):
    """An instruction that adds to each lane the products of `steps` pairs of narrow elements."""

    name: str
    left: DType
    right: DType
    total: DType
    steps: int
    extension: str | None  # None for one of x86-64's own, which takes a separate addition
    level: int = 1  # of the instruction set


# From the fastest. pmaddubsw could saturate with larger weights.
DOTS = (
    Dot("vpdpbusd", UINT8, INT8, INT32, 4, "avx512vnni"),
    Dot("vpdpbusd", UINT8, INT8, INT32, 4, "avxvnni"),
    Dot("sdot", INT8, INT8, INT32, 4, "dotprod"),
    Dot("vdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, "avx512bf16"),
    Dot("pmaddubsw", UINT8, SMALL_INT8, INT32, 4, None, level=2),
    Dot("pmaddwd", INT16, INT8, INT32, 2, None),
    Dot("pmaddwd", INT16, INT16, INT32, 2, None),
)


@dataclass(frozen=True)
class Target:
    triple: str
    processor: str  # only tunes the code: `isa` and `extensions` say which instructions it may use
    isa: InstructionSet
    threads: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    extensions: tuple[str, ...] = ()
    gpu: Gpu | None = None  # runs the kernels, and leaves the processor the host program and the routines

    @property
    def dots(self) -> list[Dot]:
        if self.gpu:
            return [
                Dot("mma", dtype, dtype, FLOAT32, 1, None) for dtype in (FLOAT16, BFLOAT16)
            ] * self.gpu.has_tensor_cores
        is_x86 = self.isa.architecture == "x86_64"
        own = [dot for dot in DOTS if is_x86 and dot.extension is None and dot.level <= self.isa.level]
        return [dot for dot in DOTS if dot.extension in self.extensions] + own

    def dot(self, left: DType, right: DType) -> Dot | None:
        return next((dot for dot in self.dots if (dot.left, dot.right) == (left, right)), None)

    @property
    def system(self) -> str:
        return _platform(self.triple)[1]

    def lanes(self, element_bytes: int) -> int:
        """The elements in a vector. Narrow ones are mostly widened to 32 bits, so they get no more than those."""
        return self.isa.vector_bytes // max(element_bytes, 4)


@functools.cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


def host_extensions() -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(EXTENSIONS) if _native.processor_extensions() >> bit & 1)


def host_processor() -> str:
    return str(llvm.get_host_cpu_name())


def why_not_runnable(triple: str, isa: InstructionSet, extensions: Iterable[str] = ()) -> str | None:
    if _platform(triple) != _platform(llvm.get_process_triple()):
        return f"it is compiled for {triple}, and this machine is {llvm.get_process_triple()}"
    missing = [feature for feature in isa.features if feature not in host_features()]
    missing += [extension for extension in extensions if extension not in host_extensions()]
    return f"it is compiled for {isa.name}, and this processor lacks {', '.join(missing)}" if missing else None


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
                if isa.architecture == _platform(here)[0] and not why_not_runnable(here, isa)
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
    processor = processor or (NEON if _platform(triple or "")[0] == "aarch64" else SSE2).baseline
    if processor not in PROCESSORS:
        raise InputError(
            f"the target {processor!r} is unknown: use 'cpu', 'cuda', 'opencl' or one of {', '.join(PROCESSORS)}"
        )
    isa = PROCESSORS[processor]
    triple = triple or "-".join([isa.architecture, *here.split("-")[1:]])
    if not _TRIPLE.fullmatch(triple) and triple.partition("-")[2] != here.partition("-")[2]:
        raise InputError(f"the triple {triple!r} is unknown: use one for Linux, Windows, macOS or FreeBSD, like {here}")
    triple = re.sub(r"^(\w+)-windows", r"\1-pc-windows", triple)  # or LLVM takes the system for the vendor
    if _platform(triple)[0] != isa.architecture:
        raise InputError(f"the triple {triple!r} does not suit {processor}, which is {isa.architecture}")
    extensions = tuple(name for name, processors in _EXTENDED.items() if processor in processors.split())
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


def _platform(triple: str) -> tuple[str, str]:
    architecture = triple.partition("-")[0]
    system = next((name for name in ("linux", "windows", "apple", "freebsd") if name in triple), "")
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(architecture, architecture), system
