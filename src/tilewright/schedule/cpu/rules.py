"""The rules that arrange the loops of one stage group. The first in `RULES` that applies is the one that is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.schedule.cpu import matmul, transposed_matmul, vectors
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.target import Target


class Rule(NamedTuple):
    applies: Callable[[StageGroup], bool]
    apply: Callable[[StageGroup, Target], None]  # takes schedule steps, and asks the group's knobs for each choice


RULES = (
    Rule(transposed_matmul.is_transposed_a_matmul, transposed_matmul.schedule_transposed_a),
    Rule(matmul.is_matmul, matmul.schedule_matmul),
    Rule(vectors.is_elementwise, vectors.schedule_elementwise),
    Rule(vectors.is_gated, vectors.schedule_gated),
    Rule(vectors.reduces_rows, vectors.schedule_row_reduction),
    Rule(vectors.is_reduction, vectors.schedule_window_reduction),
)
