"""A bound in sizes alone holds at every step of the loops, and sees tiles cancel."""

import itertools

import pytest

from tilewright.ir import scalar
from tilewright.ir.expr import symbol, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.upper_bounds import upper_bound

HEIGHT, WIDTH = symbol("h"), symbol("w")
TILE = variable("tile", scalar.ceildiv(HEIGHT, 4))
ROWS = scalar.minimum(4 * TILE + 4, HEIGHT) - 4 * TILE


@pytest.mark.parametrize(
    "extent", [ROWS * WIDTH, (ROWS * WIDTH + 5) // 3, scalar.maximum(ROWS, 2) * WIDTH + TILE % 3, ROWS - TILE * WIDTH]
)
def test_a_bound_holds_and_does_not_grow_with_the_number_of_tiles(extent):
    bound = upper_bound(extent)
    assert bound.variables <= {WIDTH}
    for height, width in itertools.product(range(1, 14), range(4)):
        sizes = {HEIGHT: height, WIDTH: width}
        values = [substitute(extent, {**sizes, TILE: tile}).value for tile in range((height + 3) // 4)]
        assert max(values) <= substitute(bound, sizes).value
