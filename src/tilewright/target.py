"""The one description of a processor, which the passes, the schedule rules and the back end all read."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.intrinsics import Intrinsic, available_intrinsics


@dataclass(frozen=True)
class InstructionSet:
    """The vector instructions that generated code may assume."""

    name: str
    architecture: str
    baseline: str  # the LLVM processor that has just these instructions
    features: tuple[str, ...]  # what a processor needs to run them
    vector_bytes: int
    registers: int  # for vectors
    has_fma: bool
    has_mask_registers: bool = False  # which make it cheap for a load or a store to skip lanes
    level: int = 1  # as the C runtime's tw_processor_level counts


# The features of each level of x86-64, by LLVM's names.
_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
AVX512 = InstructionSet(
    name="AVX-512",
    architecture="x86_64",
    baseline="x86-64-v4",
    features=_V4,
    vector_bytes=64,
    registers=32,
    has_fma=True,
    has_mask_registers=True,
    level=4,
)
AVX2 = InstructionSet(
    name="AVX2",
    architecture="x86_64",
    baseline="x86-64-v3",
    features=_V3,
    vector_bytes=32,
    registers=16,
    has_fma=True,
    level=3,
)
SSE4 = InstructionSet(
    name="SSE4.2",
    architecture="x86_64",
    baseline="x86-64-v2",
    features=_V2,
    vector_bytes=16,
    registers=16,
    has_fma=False,
    level=2,
)
SSE2 = InstructionSet(
    name="SSE2",
    architecture="x86_64",
    baseline="x86-64",
    features=(),
    vector_bytes=16,
    registers=16,
    has_fma=False,
)
NEON = InstructionSet(
    name="NEON",
    architecture="aarch64",
    baseline="generic",
    features=(),
    vector_bytes=16,
    registers=32,
    has_fma=True,
)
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
_WITH_AMX = "sapphirerapids emeraldrapids graniterapids diamondrapids"
_WITH_ARM_MATRICES = (
    "cortex-a710 cortex-a720 cortex-x2 cortex-x3 cortex-x4 neoverse-n2 neoverse-v1 neoverse-v2 ampere1 apple-m2 "
    "apple-m3 apple-m4"
)
PROCESSORS = {name: isa for isa, names in _PROCESSORS.items() for name in names.split()}
# Instructions beyond those sets, by LLVM's names, in the order of the C runtime's bits. Code needs those it uses.
PROCESSORS_WITH = {
    "avx512vnni": "cascadelake cooperlake icelake-client icelake-server rocketlake tigerlake sapphirerapids "
    "emeraldrapids graniterapids diamondrapids znver4 znver5",
    "avxvnni": "alderlake raptorlake meteorlake arrowlake lunarlake pantherlake gracemont sierraforest",
    "avx512bf16": "cooperlake sapphirerapids emeraldrapids graniterapids diamondrapids znver4 znver5",
    "dotprod": "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a710 cortex-a720 cortex-x1 cortex-x2 "
    "cortex-x3 cortex-x4 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 ampere1 apple-m1 apple-m2 apple-m3 apple-m4",
    "amx-int8": _WITH_AMX,
    "amx-bf16": _WITH_AMX,
    "i8mm": _WITH_ARM_MATRICES,
    "bf16": _WITH_ARM_MATRICES,
}
EXTENSIONS = tuple(PROCESSORS_WITH)

# Multiply-adds in each cycle of one core, by family. An instruction that is not listed is always worth using.
# Those of Zen 5 and Sapphire Rapids are measured. Apple's are from the cpufp project's results for the M2 Max.
_RATES = {
    "intel": {"float32": 32, "vdpbf16ps": 16},
    "zen": {"float32": 32, "vdpbf16ps": 64},
    "apple": {"float32": 16, "bfmmla": 8, "sdot": 64, "smmla": 52},
}
_REPLACED = {"vdpbf16ps": "float32", "bfmmla": "float32", "smmla": "sdot"}  # what would be used in its place

_MIN_LANE_BYTES = 4


@dataclass(frozen=True)
class Target:
    """What a model is compiled for: a processor, and perhaps a GPU beside it."""

    triple: str
    processor: str  # only tunes the code: `isa` and `extensions` say which instructions it may use
    isa: InstructionSet
    threads: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    extensions: tuple[str, ...] = ()
    gpu: Gpu | None = None  # runs the kernels, and leaves the processor the host program and the routines

    @property
    def intrinsics(self) -> list[Intrinsic]:
        """The matrix instructions that its kernels may use."""
        if self.gpu:
            return self.gpu.intrinsics
        return available_intrinsics(self.isa.architecture, self.isa.level, self.extensions)

    @property
    def fast_intrinsics(self) -> list[Intrinsic]:
        """Those that beat what they would replace on this family of processors. The compiler chooses no others."""
        rates = _RATES.get(self.family, {})
        replaceable = rates.keys() & _REPLACED.keys()
        slow = {name for name in replaceable if rates[name] <= rates[_REPLACED[name]]}
        return [row for row in self.intrinsics if row.name not in slow]

    @property
    def family(self) -> str:
        """A key of `_RATES`, or "arm". A processor of x86-64 that is not known to be a Zen counts as Intel's."""
        if self.isa.architecture == "aarch64":
            return "apple" if self.processor.startswith("apple") or self.system == "apple" else "arm"
        return "zen" if self.processor.startswith("znver") else "intel"

    @property
    def system(self) -> str:
        return platform_of(self.triple)[1]

    def lanes(self, element_bytes: int) -> int:
        """Returns the elements in a vector. Smaller types are mostly widened to 32 bits, so they count as that."""
        return self.isa.vector_bytes // max(element_bytes, _MIN_LANE_BYTES)


def platform_of(triple: str) -> tuple[str, str]:
    """Returns the architecture and the operating system of an LLVM triple, each by its usual name."""
    architecture = triple.partition("-")[0]
    system = next((name for name in ("linux", "windows", "apple", "freebsd") if name in triple), "")
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(architecture, architecture), system


@dataclass(frozen=True)
class Gpu:
    """The limits and features of a GPU that schedules and lowering depend on."""

    api: str  # "cuda" or "opencl"
    name: str  # as the driver gives it, or else the architecture's
    capability: int  # CUDA's, as in 90 for sm_90, and 0 for OpenCL
    multiprocessors: int
    max_threads: int  # of a block
    shared_bytes: int  # the most that a block can have

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}" if self.api == "cuda" else ""

    @property
    def warp(self) -> int:
        """How many neighbouring threads can exchange registers."""
        return 32 if self.api == "cuda" else 1

    @property
    def intrinsics(self) -> list[Intrinsic]:
        """The instructions of its tensor cores."""
        return available_intrinsics(self.api, self.capability)

    @property
    def copies_in_background(self) -> bool:
        """Whether it can copy from global to shared memory asynchronously, with `cp.async`."""
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the last has ended. Each then waits before it touches what others write."""
        return self.capability >= 90
