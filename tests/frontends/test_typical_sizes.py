"""Each dynamic size is planned for a value that suits its role."""

import pytest
from small_network import dense

import tilewright as tw
from tilewright.frontends.typical_sizes import planned_sizes
from tilewright.ir.dtypes import FLOAT32, INT64
from tilewright.ir.program import Port


@pytest.mark.parametrize(
    ("dtype", "shape", "planned"),
    [
        (FLOAT32, ("n", 3, "h", "w"), {"n": 1, "h": 512, "w": 512}),
        (FLOAT32, (1, "h", "w", 3), {"h": 512, "w": 512}),
        (FLOAT32, ("n", 64, "h", "w"), {"n": 1, "h": 96, "w": 96}),
        (FLOAT32, ("n", 1, "samples"), {"n": 1, "samples": 48_000}),
        (FLOAT32, ("rows", 256), {"rows": 96}),
        (INT64, ("n", 2048), {"n": 1}),
        (INT64, ("n", "tokens"), {"n": 1, "tokens": 96}),
    ],
)
def test_a_size_is_guessed_from_its_place(dtype, shape, planned):
    assert planned_sizes([Port("x", dtype, shape)], typical={}) == planned


def test_several_values_are_planned_for_by_their_middle():
    assert planned_sizes([Port("x", FLOAT32, ("n", 3, "h", 64))], {"h": [320, 1280]}) == {"n": 1, "h": 640}


@pytest.mark.parametrize(
    ("typical", "message"),
    [
        ({"columns": 4}, r"dynamic sizes are \['rows'\]"),
        ({"rows": 0}, "positive whole numbers"),
        ({"rows": []}, "positive whole numbers"),
        ({"rows": "4"}, "positive whole numbers"),
        ([4], "must be a dict"),
    ],
)
def test_bad_typical_sizes(typical, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(dense(), typical=typical)
