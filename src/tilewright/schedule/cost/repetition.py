"""Foresees whether tiles of a kernel's result would repeat more and more work as its dynamic sizes grow.

Take `y[n, t] = x[n, t] - mean[n]`, where the mean sums over `t`. If `t` is tiled, the mean's region does not move from
one tile to the next, and yet its work grows with `t`. That is quadratic. If only `n` is tiled, nothing is repeated.

`schedule/redundancy.py` decides the same for a finished schedule, by bound inference. This goes by the form of the
indices alone, which is quick enough for every kernel that grouping considers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr, Size, symbols_in
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer

_MONOTONIC_OPERATIONS = ("sum", "product", "floordiv", "min", "max")


class _Reach(NamedTuple):
    """What an index covers during one tile."""

    moves_with: frozenset[int] = frozenset()  # the tiled axes of the result
    is_whole: bool = False  # whether it may cover a whole dynamic axis
    wraps: bool = False  # whether that is because it is a tiled axis modulo a dynamic size


_WHOLE = _Reach(is_whole=True)


def tiling_repeats_work(kernel: Kernel, tiled_axes: Collection[int]) -> bool:
    """Whether work grows faster than the unfused stages' if they are all computed in tiles along these axes."""
    result, _ = kernel.stages[-1]
    tiled = frozenset(n for n in tiled_axes if not isinstance(result.shape[n], int))
    if not tiled:
        return False
    necessary: list[Counter[Expr]] = []  # for each stage, the symbols that its work in one tile grows with
    repeated: list[Counter[Expr]] = []
    for compute, region in _regions(kernel, tiled):
        if any(reach.wraps for reach in region):
            return True
        whole_sizes = [size for size, reach in zip(compute.shape, region, strict=True) if reach.is_whole]
        growth = Counter(symbol for size in (*whole_sizes, *compute.reduce_shape) for symbol in symbols_in([size]))
        is_repeated = _joined(region).moves_with != tiled
        (repeated if is_repeated else necessary).append(growth)
    return not all(any(growth <= allowed for allowed in necessary) for growth in repeated)


def _regions(kernel: Kernel, tiled: frozenset[int]) -> list[tuple[Compute, list[_Reach]]]:
    """Returns each stage that the result needs, with its reach along each axis."""
    result, _ = kernel.stages[-1]
    regions: dict[Buffer, list[_Reach]] = {
        result: [_Reach(frozenset([n])) if n in tiled else _all_of(size) for n, size in enumerate(result.shape)]
    }
    stages = dict(kernel.stages)
    for buffer, compute in reversed(kernel.stages):
        if buffer not in regions:
            continue
        reaches = [*regions[buffer], *map(_all_of, compute.reduce_shape)]
        by_axis = dict(zip(compute.axes + compute.reduce_axes, reaches, strict=True))
        for load in compute.loads:
            if load.value in stages:
                read = [
                    _within(_reach_of(i, by_axis), size) for i, size in zip(load.args, load.value.shape, strict=True)
                ]
                regions[load.value] = list(map(_hull, regions.get(load.value, read), read))
    return [(stages[buffer], region) for buffer, region in regions.items()]


def _all_of(size: Size) -> _Reach:
    return _Reach() if isinstance(size, int) else _WHOLE


def _within(reach: _Reach, size: Size) -> _Reach:
    """Nothing grows along an axis of fixed size."""
    return _Reach() if isinstance(size, int) else reach


def _reach_of(i: Expr, by_axis: Mapping[Expr, _Reach]) -> _Reach:
    if not i.sources and i.variables.isdisjoint(by_axis):
        return _Reach()
    if i.op == "var":
        return by_axis[i]
    if i.op in _MONOTONIC_OPERATIONS:
        return _joined(_reach_of(argument, by_axis) for argument in i.args)
    if i.op == "mod":
        dividend, divisor = i.args
        if divisor.is_const:
            return _Reach()
        return _Reach(is_whole=True, wraps=bool(_reach_of(dividend, by_axis).moves_with))
    return _WHOLE


def _joined(parts: Iterable[_Reach]) -> _Reach:
    """Returns the reach of an index that is made from several."""
    joined = _Reach()
    for part in parts:
        joined = _Reach(
            joined.moves_with | part.moves_with, joined.is_whole or part.is_whole, joined.wraps or part.wraps
        )
    return joined


def _hull(one: _Reach, other: _Reach) -> _Reach:
    """Returns what covers two reads of one axis. If they move apart, that is all of it."""
    both = _joined([one, other])
    return both if one.moves_with == other.moves_with else _Reach(is_whole=True, wraps=both.wraps)
