"""The rules that arrange the loops of one stage group, and the choice among those that apply."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.ir.ordered import recurrence_of, update_of
from tilewright.ir.panels import multiplies_bfloat16, panel_width
from tilewright.schedule.cost.loop_nests import Counts
from tilewright.schedule.cpu.elementwise import schedule_elementwise
from tilewright.schedule.cpu.gated import is_gated, schedule_gated
from tilewright.schedule.cpu.matmul import (
    estimate_matmul,
    has_matrix_instruction,
    is_matmul,
    is_plain_matmul,
    schedule_matmul,
)
from tilewright.schedule.cpu.matrix_panels import schedule_matrix_panels
from tilewright.schedule.cpu.panels import schedule_panels
from tilewright.schedule.cpu.scalar_runs import gathers_along_runs, schedule_scalar_runs
from tilewright.schedule.cpu.scans import schedule_scan
from tilewright.schedule.cpu.scatters import schedule_scatter
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.cpu.tiling import estimate_tiling, is_reduction, schedule_tiling
from tilewright.schedule.cpu.transposed_matmul import (
    estimate_transposed_a,
    is_transposed_a_matmul,
    schedule_transposed_a,
)
from tilewright.schedule.tensorization import bfloat16_tiles
from tilewright.target import Target


class Rule(NamedTuple):
    applies: Callable[[StageGroup], bool]
    estimate: Callable[[StageGroup, Target], Counts]  # what `apply` gives by default
    apply: Callable[[StageGroup, Target], None]  # takes schedule steps, and asks the group's knobs for each choice


# For reductions, by the names that tuning records store.
RULES = {
    "transposed a": Rule(is_transposed_a_matmul, estimate_transposed_a, schedule_transposed_a),
    "matmul": Rule(is_matmul, estimate_matmul, schedule_matmul),
    "tiling": Rule(is_reduction, estimate_tiling, schedule_tiling),
}


def apply_best_rule(group: StageGroup, target: Target) -> None:
    if recurrence := recurrence_of(group.anchor.compute):
        schedule_scan(group, recurrence, target)
    elif update := update_of(group.anchor.compute):
        schedule_scatter(group, update, target)
    elif not is_reduction(group):
        schedule_elementwise(group, target)
    elif multiplies_bfloat16(group.anchor.compute) and (intrinsic := bfloat16_tiles(target)):
        schedule_matrix_panels(group, intrinsic, target)
    elif width := panel_width(group.anchor.compute):
        schedule_panels(group, width, target)
    elif is_gated(group):  # it seldom runs, so its speed does not count
        schedule_gated(group, target)
    elif gathers_along_runs(group, target) and group.switch("scalar", default=True):
        schedule_scalar_runs(group)
    elif is_matmul(group) and has_matrix_instruction(group, target):  # no other rule uses one
        schedule_matmul(group, target)
    else:
        names = [name for name, rule in RULES.items() if rule.applies(group)]
        name = group.estimated_choice("rule", names, lambda: _fastest(names, group, target))
        RULES[name].apply(group, target)


def _fastest(names: list[str], group: StageGroup, target: Target) -> str:
    if names[0] == "matmul" and is_plain_matmul(group, target):
        return names[0]
    return min(names, key=lambda name: RULES[name].estimate(group, target).cycles())
