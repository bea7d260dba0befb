"""A condition in its shortest form holds just where the long one does."""

import random

import numpy as np
import pytest

from tilewright.ir import scalar
from tilewright.ir.conditions import conjuncts, tightest
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.expr import variable

ROW, COLUMN = variable("row", 12), variable("column", 12)
EVALUATE = Evaluator(dict(zip((ROW, COLUMN), np.indices((12, 12)), strict=True)))


def test_implied_comparisons_go():
    condition = (ROW < 9) & (COLUMN < 7) & (ROW - 1 < 5) & (COLUMN >= 1) & (COLUMN >= 2)
    assert list(conjuncts(tightest(condition))) == [ROW - 1 < 5, COLUMN < 7, COLUMN >= 2]


@pytest.mark.parametrize("seed", range(20))
def test_the_meaning_stays(seed):
    rng = random.Random(seed)

    def comparison():
        i = rng.choice([ROW, COLUMN, ROW * 2, ROW + COLUMN, 11 - ROW, COLUMN // 2]) + rng.randint(-2, 2)
        return rng.choice([i < rng.randint(5, 10), i >= rng.randint(1, 4), scalar.ne(i, 3), (i < 2) | (ROW > 4)])

    condition = scalar.all_of(comparison() for _ in range(6))
    np.testing.assert_array_equal(EVALUATE(tightest(condition)), EVALUATE(condition))
