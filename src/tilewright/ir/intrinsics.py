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
from tilewright.ir.expr import Size
from tilewright.ir.integers import ceil_div, round_up

# Where the accumulators are, which also settles how the operands must lie:
# "vector": one in each lane. The k elements of `a` are neighbours in memory, and are broadcast to every lane. Those of
#     `b` are neighbours too, and follow on from one lane to the next.
# "square": 2 x 2 in each vector. The operands lie as for "vector", and one instruction takes two rows of `a`.
# "tile": in a tile register, whose shape is configured, up to m x n. The rows of `a` are any fixed distance apart, and
#     `b` lies as for "vector", in groups of 32 bits along k. One instruction takes any number of groups, up to its k.
# "warp": spread over the registers of a GPU's warp. Each thread reads its own pairs of elements along k.
AccumulatorScope = Literal["vector", "square", "tile", "warp"]

TILE_REGISTERS = 8
TILE_GROUP_BYTES = 4
MIN_TILE_GROUPS = 4  # with fewer in an instruction, vectors are as fast
MAX_EXTRA_STEPS = 1.5  # how many times as many instructions are better than a padded copy of the data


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
    def k_group(self) -> int:
        """How many steps of K lie side by side in each column of `b`."""
        return TILE_GROUP_BYTES // self.right.bytes if self.scope == "tile" else self.k

    def takes(self, steps: int) -> bool:
        """Whether one instruction can take so many steps of K."""
        if self.scope == "tile":
            return steps % self.k_group == 0 and MIN_TILE_GROUPS * self.k_group <= steps <= self.k
        return steps == self.k

    def k_multiple(self, extent: Size) -> int:
        """The steps that each instruction should take of a sum of some length, which must be padded to a multiple.

        For a warp, the schedule pads whole tiles itself.
        """
        if self.scope == "warp":
            return 1
        if self.scope != "tile" or not isinstance(extent, int) or extent == 0:
            return self.k
        fewest = ceil_div(extent, self.k)
        counts = range(fewest, int(MAX_EXTRA_STEPS * fewest) + 1)
        count = next((count for count in counts if extent % (count * self.k_group) == 0), fewest)
        return round_up(ceil_div(extent, count), self.k_group)


def _at_each_width(pattern: str) -> tuple[tuple[int, str], ...]:
    return tuple((bits, pattern.format(bits=bits)) for bits in (128, 256, 512))


# Intel's Software Developer's Manual, volume 2.
_TDPBUSD = Intrinsic(
    name="tdpbusd",
    architecture="x86_64",
    feature="amx-int8",
    left=UINT8,
    right=INT8,
    accumulator=INT32,
    scope="tile",
    m=16,
    n=16,
    k=64,
)
_TDPBF16PS = replace(
    _TDPBUSD, name="tdpbf16ps", feature="amx-bf16", left=BFLOAT16, right=BFLOAT16, accumulator=FLOAT32, k=32
)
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
_SMMLA = Intrinsic(
    name="smmla",
    architecture="aarch64",
    feature="i8mm",
    left=INT8,
    right=INT8,
    accumulator=INT32,
    scope="square",
    m=2,
    n=2,
    k=8,
    llvm_names=((128, "aarch64.neon.smmla.v4i32.v16i8"),),
)
_BFMMLA = replace(
    _SMMLA,
    name="bfmmla",
    feature="bf16",
    left=BFLOAT16,
    right=BFLOAT16,
    accumulator=FLOAT32,
    k=4,
    llvm_names=((128, "aarch64.neon.bfmmla"),),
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
    _TDPBUSD,
    replace(_TDPBUSD, name="tdpbssd", left=INT8),
    _TDPBF16PS,
    _VPDPBUSD,
    replace(_VPDPBUSD, feature="avxvnni"),
    _SMMLA,
    _BFMMLA,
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


def intrinsics_for(
    available: Iterable[Intrinsic], left: Collection[DType], right: Collection[DType]
) -> list[Intrinsic]:
    """The instructions whose operands have one of the `left` types and one of the `right` types, fastest first."""
    return [row for row in available if row.left in left and row.right in right]


def select_intrinsic(
    available: Iterable[Intrinsic], left: Collection[DType], right: Collection[DType]
) -> Intrinsic | None:
    """The fastest of `intrinsics_for`."""
    return next(iter(intrinsics_for(available, left, right)), None)
