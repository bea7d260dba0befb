"""How a load or a store walks memory, in numbers: its stride along each loop, and what a box of steps touches.

In rows of 62 floats, `x[h + r, w + s]` has the stride 62 along `h` and `r`, and 1 along `w` and `s`. A box of 4 steps
of `h`, 3 of `r`, 8 of `w` and 3 of `s` then touches 6 runs of 10 elements. Its 288 reads share those 60 elements, and
that is the reuse that a register or a cache can catch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.contraction import is_weight, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr, as_size, walk
from tilewright.ir.indexing import typical
from tilewright.ir.ragged import without_bounds
from tilewright.schedule.derived import is_conditional

CACHE_LINE_BYTES = 64
PAGE_BYTES = 4096  # addresses a multiple of this apart compete for one set of a cache
MAX_SHUFFLED_STRIDE = 4  # in elements; a vector with a longer stride is gathered a lane at a time
USABLE_CACHE_SHARE = 0.75  # as lines never spread quite evenly over the sets
IRREGULAR = (1 << 20) + 1  # stands for a stride that varies, such as that of `i // 3` or of an index from data


class Footprint(NamedTuple):
    """Some runs of neighbouring elements."""

    runs: int
    run_length: int
    spacing: int = 0  # the least distance from the start of one run to that of the next

    @property
    def elements(self) -> int:
        return self.runs * self.run_length


@dataclass(frozen=True)
class Access:
    strides: tuple[int, ...]  # in elements, along each spatial axis and then each reduction axis
    element_bytes: int
    size: int  # of the buffer, in elements
    has_fixed_strides: bool = True
    guarded_axes: frozenset[int] = frozenset()  # those that decide whether it happens, as with padding
    is_packed: bool = False  # whether it reads a copy that is laid out in the order of the loops, whatever that is
    is_in_l2: bool = False  # from the start, as what an earlier stage has just computed is

    @functools.cached_property
    def axes(self) -> list[int]:
        """The axes that move it, from the shortest stride."""
        return sorted((n for n, step in enumerate(self.strides) if step), key=self.strides.__getitem__)

    def footprint(self, extents: Sequence[int], *, gap: int = 0, scaled: tuple[int, int] = (-1, 1)) -> Footprint:
        """Returns what a box of steps touches.

        Args:
            extents: The steps along each axis.
            gap: Elements that are at most this far apart count as one run.
            scaled: An axis whose steps are longer by a factor, as that of whole vectors is.
        """
        if self.is_packed:
            return Footprint(1, math.prod([extents[n] for n in self.axes]))
        scaled_axis, factor = scaled
        walks = [(self.strides[n] * (factor if n == scaled_axis else 1), extents[n]) for n in self.axes]
        run_length, runs = 1, 1
        first_spacing = spacing = count = 0  # `count` runs lie `spacing` apart, along the latest axis to make runs
        for step, extent in sorted(walks):
            if extent == 1:
                continue
            if not spacing and step <= run_length + gap:
                run_length += step * (extent - 1)
            elif spacing and step < IRREGULAR and step % spacing == 0 and step <= spacing * count:
                count += step // spacing * (extent - 1)  # these runs overlap those that are counted
            else:
                runs *= max(count, 1)
                spacing, count = step, extent
                first_spacing = first_spacing or step
        runs = min(runs * max(count, 1), max(self.size // run_length, 1))
        return Footprint(runs, run_length, first_spacing)

    def lines_touched(self, extents: Sequence[int]) -> Footprint:
        """Returns the footprint of a box as a cache sees it, which is in bytes, and in whole lines."""
        runs, run_length, spacing = self.footprint(extents, gap=CACHE_LINE_BYTES // self.element_bytes)
        run_bytes = math.ceil(run_length * self.element_bytes / CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return Footprint(runs, run_bytes, spacing * self.element_bytes)

    def cache_bytes(self, lines: Footprint) -> float:
        """Returns how much of a cache some lines need. Runs that are a power of two apart use only some of its sets."""
        crowding = math.gcd(lines.spacing, PAGE_BYTES) if lines.spacing and self.has_fixed_strides else 0
        return lines.runs * max(lines.run_length / USABLE_CACHE_SHARE, crowding)


def access_of(compute: Compute, load: Expr) -> Access:
    axes = compute.axes + compute.reduce_axes
    strides = [stride(load, axis) if axis in load.variables else None for axis in axes]
    selects = [e for e in walk(without_bounds(compute).body) if e.op == "select" and load in walk(*e.args[1:])]
    deciding = {variable for select in selects for variable in select.args[0].variables}
    return Access(
        strides=tuple(
            _typical_stride(step) if axis in load.variables else 0 for axis, step in zip(axes, strides, strict=True)
        ),
        element_bytes=load.dtype.bytes,
        size=max(typical(load.value.size), 1),
        has_fixed_strides=all(step is None or step.is_const for step in strides),
        guarded_axes=frozenset(n for n, axis in enumerate(axes) if axis in deciding),
        is_packed=can_be_packed(compute, load),
    )


def can_be_packed(compute: Compute, load: Expr) -> bool:
    """Whether a load is of weights that can be rearranged at compile time, into a copy no larger than they are."""
    if not is_weight(load) or len(load.sources) > 1 or not load.variables or is_conditional(compute.body, load):
        return False
    copy_size = scalar.product(variable.extent if variable.op == "var" else variable for variable in load.variables)
    return isinstance(copy_size, int) and copy_size <= typical(load.value.size)


def _typical_stride(step: Expr | None) -> int:
    if step is None or step.sources:
        return IRREGULAR
    return abs(step.value) if step.is_const else typical(as_size(step))
