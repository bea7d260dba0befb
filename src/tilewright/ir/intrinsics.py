"""The table of matrix instructions, and the one function that chooses among them.

Each instruction adds a small matrix product to its accumulators: `c[m, n] += sum over k of a[m, k] * b[k, n]`.
The passes convert operands to the types of a row, the cost model counts its steps, `tensorize` maps loops onto its
shape, and the back ends write it out. So a new instruction of an existing scope is one more row.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, SMALL_INT8, UINT4, UINT8, DType

# Where the accumulators are, which also settles how the operands must lie:
# "vector": one in each lane. The k elements of `a` are neighbours in memory, and are broadcast to every lane. Those of
#     `b` are neighbours too, and follow on from one lane to the next.
# "warp": spread over the registers of a GPU's warp. Each thread reads its own pairs of elements along k.
AccumulatorScope = Literal["vector", "warp"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Intrinsic:
    name: str
    architecture: str  # "x86_64", "aarch64" or "cuda"
    level: int = 1  # the least level of x86-64, or the least compute capability of CUDA
    feature: str | None = None  # by LLVM's name, if it needs one beyond that level
    left: DType
    right: DType
    accumulator: DType
    scope: AccumulatorScope = "vector"
    m: int = 1
    n: int | None = None  # None for as many as a vector has lanes
    k: int
    accumulates: bool = True  # if not, a separate addition follows it, which takes a cycle and a register more
    llvm_names: tuple[tuple[int, str], ...] = ()  # by the bits of a vector
    broadcasts_last: bool = False  # whether `a` goes after `b`, in the operand that can name a single lane
    sums_in_16_bits: int = 0  # how many of its results can be added in 16 bits, before `PMADDWD` with ones widens them

    def __repr__(self) -> str:
        return self.name

    @property
    def k_multiple(self) -> int:
        """What the passes must pad a sum to. For a warp, the schedule pads whole tiles itself."""
        return self.k if self.scope == "vector" else 1


def _at_each_width(pattern: str) -> tuple[tuple[int, str], ...]:
    return tuple((bits, pattern.format(bits=bits)) for bits in (128, 256, 512))


# Intel's Software Developer's Manual, volume 2.
_VPDPBUSD = Intrinsic(
    name="vpdpbusd",
    architecture="x86_64",
    feature="avx512vnni",
    left=UINT8,
    right=INT8,
    accumulator=INT32,
    k=4,
    llvm_names=_at_each_width("x86.avx512.vpdpbusd.{bits}"),
)
_VDPBF16PS = Intrinsic(
    name="vdpbf16ps",
    architecture="x86_64",
    feature="avx512bf16",
    left=BFLOAT16,
    right=BFLOAT16,
    accumulator=FLOAT32,
    k=2,
    llvm_names=_at_each_width("x86.avx512bf16.dpbf16ps.{bits}"),
)
_PMADDUBSW = Intrinsic(
    name="pmaddubsw",
    architecture="x86_64",
    level=2,
    left=UINT8,
    right=SMALL_INT8,  # its 16-bit sums would saturate with larger weights
    accumulator=INT32,
    k=4,
    accumulates=False,
    llvm_names=((128, "x86.ssse3.pmadd.ub.sw.128"), (256, "x86.avx2.pmadd.ub.sw"), (512, "x86.avx512.pmaddubs.w.512")),
    sums_in_16_bits=1,
)
PMADDWD = Intrinsic(
    name="pmaddwd",
    architecture="x86_64",
    left=INT16,
    right=INT16,
    accumulator=INT32,
    k=2,
    accumulates=False,
    llvm_names=((128, "x86.sse2.pmadd.wd"), (256, "x86.avx2.pmadd.wd"), (512, "x86.avx512.pmaddw.d.512")),
)
# Arm's Architecture Reference Manual for A-profile.
_SDOT = Intrinsic(
    name="sdot",
    architecture="aarch64",
    feature="dotprod",
    left=INT8,
    right=INT8,
    accumulator=INT32,
    k=4,
    llvm_names=((128, "aarch64.neon.sdot.v4i32.v16i8"),),
    broadcasts_last=True,
)
# NVIDIA's PTX ISA: mma.sync.aligned.m16n8k16. The CUDA prelude has a function of each name.
_MMA = Intrinsic(
    name="multiply_float16",
    architecture="cuda",
    level=80,
    left=FLOAT16,
    right=FLOAT16,
    accumulator=FLOAT32,
    scope="warp",
    m=16,
    n=8,
    k=16,
)

# Where several fit, the earlier is the faster.
INTRINSICS = (
    _VPDPBUSD,
    replace(_VPDPBUSD, feature="avxvnni"),
    _SDOT,
    _VDPBF16PS,
    _PMADDUBSW,
    replace(_PMADDUBSW, left=UINT4, right=INT8, sums_in_16_bits=8),
    replace(PMADDWD, right=INT8),  # which is widened as it is loaded
    PMADDWD,
    _MMA,
    replace(_MMA, name="multiply_bfloat16", left=BFLOAT16, right=BFLOAT16),
)


def available_intrinsics(architecture: str, level: int, features: Collection[str] = ()) -> list[Intrinsic]:
    """The rows that a processor or a card has."""
    return [
        row
        for row in INTRINSICS
        if row.architecture == architecture and row.level <= level and (row.feature is None or row.feature in features)
    ]


def select_intrinsic(
    available: Iterable[Intrinsic], left: Collection[DType], right: Collection[DType]
) -> Intrinsic | None:
    """The fastest instruction whose operands have one of the `left` types and one of the `right` types."""
    return next((row for row in available if row.left in left and row.right in right), None)
