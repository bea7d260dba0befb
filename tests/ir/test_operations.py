"""The list of operations is complete, and the verifier holds expressions to it."""

import re
from pathlib import Path

import pytest

from tilewright.ir import scalar, semantics
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import intern, symbol
from tilewright.ir.loops import Buffer
from tilewright.ir.operations import OPERATIONS
from tilewright.ir.verify import verify_expression

X = Buffer("x", (), FLOAT32).at()


def test_the_list_has_exactly_the_operations_that_are_made():
    sources = "".join(path.read_text() for path in Path(scalar.__file__).parents[1].rglob("*.py"))
    made_by_name = set(re.findall(r'\bintern\(\s*"(\w+)"', sources))
    assert set(OPERATIONS) == made_by_name | set(semantics.OPERATIONS)


@pytest.mark.parametrize(
    ("e", "message"),
    [
        (intern("hypot", FLOAT32, (X, X)), "hypot is not listed"),
        (intern("add", FLOAT32, (X,)), "add takes"),
        (intern("neg", FLOAT32, (X,), 3), "neg holds no value"),
        (intern("fail", FLOAT32), "fail holds the message"),
    ],
    ids=["name", "operands", "extra value", "missing value"],
)
def test_a_malformed_expression_is_refused(e, message):
    with pytest.raises(AssertionError, match=message):
        verify_expression(e, is_lowered=True)


def test_what_lowering_makes_is_refused_in_a_graph():
    guarded = scalar.guard(symbol("n") > 0, X)
    verify_expression(guarded, is_lowered=True)
    with pytest.raises(AssertionError, match="only lowering"):
        verify_expression(guarded, is_lowered=False)
