"""An exported model draws what it does in Python."""

import numpy as np
import pytest
from c_programs import build_with_export, run
from reference import parse

import tilewright as tw

NOISE = "(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"


def expected(seed):
    """The program's child and parent both make the third run."""
    model = tw.compile(parse(NOISE), seed=seed)
    draws = [tuple(model(np.zeros(4, np.float32))[:2].tolist()) for _ in range(3)]
    return [*draws, draws[-1]]


@pytest.mark.parametrize("seed", [None, 2**64 - 1])
def test_each_run_draws_anew_and_a_seed_repeats_them(tmp_path, seed):
    tw.compile(parse(NOISE), seed=seed).export(tmp_path, name="net")
    program = build_with_export(tmp_path, "draws", tmp_path / "draws")

    def draws(*arguments):
        lines = run(program, *arguments, cwd=tmp_path).splitlines()
        return [tuple(map(float.fromhex, line.split())) for line in lines]

    assert draws(0) == expected(0)
    if seed is None:
        assert len({*draws(), *draws()}) == 8
    else:
        assert draws() == expected(seed)
