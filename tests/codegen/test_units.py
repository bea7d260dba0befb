"""A kernel's code depends on nothing else in its model."""

import numpy as np
import pytest
from reference import parse
from small_network import built

import tilewright as tw

INPUTS = "float[5] x, int64[2] i, int32[3] a, int32[3] b"
BOTH = f"({INPUTS}) => (float[2] g, int32[3] q) {{ g = Gather(x, i)  q = Div(a, b) }}"


def test_a_kernel_is_the_same_after_another_that_may_fail():
    alone = built(parse(f"({INPUTS}) => (int32[3] q) {{ q = Div(a, b) }}"), "haswell").units["kernel0"]
    second = built(parse(BOTH), "haswell").units["kernel1"]
    assert second.messages == alone.messages == ("integer division by zero",)
    assert second.module.text.replace("kernel1", "kernel0") == alone.module.text


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_each_kernel_reports_its_own_message(target):
    model, x, ones = tw.compile(parse(BOTH), target=target), np.zeros(5, np.float32), np.ones(3, np.int32)
    with pytest.raises(tw.InputError, match=r"Gather.*out of range"):
        model(x, [0, 5], ones, ones)
    with pytest.raises(tw.InputError, match=r"Div.*division by zero"):
        model(x, [0, 1], ones, 0 * ones)
    with pytest.raises(tw.InputError, match="size of 3 on axis 0"):
        model(x, [0, 1, 2], ones, ones)
