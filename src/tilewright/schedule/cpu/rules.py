"""The rules that arrange the loops of one stage group. The first in `RULES` that applies is the one that is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.schedule.cpu import (
    dot_products,
    elementwise,
    gated,
    matmul,
    row_reduction,
    transposed_matmul,
    window_reduction,
)
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.target import Target


class Rule(NamedTuple):
    applies: Callable[[StageGroup], bool]
    apply: Callable[[StageGroup, Target], None]  # takes schedule steps, and asks the group's knobs for each choice


RULES = (
    Rule(transposed_matmul.is_transposed_a_matmul, transposed_matmul.schedule_transposed_a),
    Rule(dot_products.is_dot_products, dot_products.schedule_dot_products),
    Rule(matmul.is_matmul, matmul.schedule_matmul),
    Rule(elementwise.is_elementwise, elementwise.schedule_elementwise),
    Rule(gated.is_gated, gated.schedule_gated),
    Rule(row_reduction.reduces_rows, row_reduction.schedule_row_reduction),
    Rule(window_reduction.is_reduction, window_reduction.schedule_window_reduction),
)
