import numpy as np
import pytest

from tilewright.errors import InputError
from tilewright.ir import builder, scalar
from tilewright.ir.dtypes import INT32
from tilewright.ir.graph import Graph
from tilewright.ir.interpret import Interpreter


def test_a_chain_of_selects_is_checked_once_for_each_link():
    def collatz(value):
        value = scalar.where(value > 0, value, scalar.fail("not positive", INT32))
        for _ in range(40):
            value = scalar.where(scalar.eq(value & 1, 0), value >> 1, value * 3 + 1)
        return value

    x = builder.placeholder("x", [2], INT32)
    graph = Graph((x,), (builder.compute([2], lambda i: collatz(x[i])),))
    assert Interpreter().run(graph, [np.int32([1, 2])])[0].tolist() == [4, 1]
    with pytest.raises(InputError, match="not positive"):
        Interpreter().run(graph, [np.int32([1, 0])])
