"""A stage that is stored outside the loop where it is computed reuses what the step before left."""

import numpy as np
import pytest
from small_models import noise

import tilewright as tw
from tilewright import te
from tilewright.codegen.kernels import lower_schedule
from tilewright.ir.expr import index
from tilewright.ir.loops import For, If, Store, children
from tilewright.ir.rewrite import substitute
from tilewright.runtime.targets import parse_target

WIDTH = 10


def blur(rows, step=1):
    """Two sums of three rows, one after the other, the second of them strided."""
    image = te.placeholder((rows, WIDTH), name="image")
    rows = image.shape[0]
    doubled = te.compute((rows, WIDTH), lambda y, x: image[y, x] * 2, name="doubled")
    once = te.compute((rows - 2, WIDTH), lambda y, x: sum(doubled[y + n, x] for n in range(3)), name="once")
    k = te.reduce_axis(3)
    twice = te.compute(((rows - 5) // step + 1, WIDTH), lambda y, x: te.sum(once[y * step + k, x], k), name="twice")
    return te.graph([image], [twice])


def expected(image, step):
    once = 2 * (image[:-2] + image[1:-1] + image[2:])
    return (once[:-2] + once[1:-1] + once[2:])[::step]


def sliding(graph, tile, rows_at_a_time):
    s = te.Schedule(graph)
    tiles, rows = s["twice"].split(s["twice"].axes[0], tile)
    strips, _ = s["twice"].split(rows, rows_at_a_time)
    s["twice"].parallel(tiles)
    for name in ("once", "doubled"):
        s[name].compute_at(s["twice"], strips)
        s[name].store_at(s["twice"], tiles)
    return s


def stores_to(name, block, known):
    total = 0
    for statement in block:
        if isinstance(statement, Store):
            total += statement.buffer.name == name
        elif isinstance(statement, For):
            steps = range(substitute(index(statement.extent), known).value)
            total += sum(stores_to(name, statement.body, {**known, statement.variable: n}) for n in steps)
        elif not isinstance(statement, If) or substitute(statement.condition, known).value:
            total += stores_to(name, children(statement), known)
    return total


@pytest.mark.parametrize("rows_at_a_time", [1, 3])
def test_each_row_of_a_tile_is_computed_once(rows_at_a_time):
    (function,) = lower_schedule(sliding(blur(20), 8, rows_at_a_time), parse_target("haswell", 2)).functions
    assert stores_to("once", function.outline, {}) == 2 * (8 + 2) * WIDTH
    assert stores_to("doubled", function.outline, {}) == 2 * (8 + 4) * WIDTH


@pytest.mark.parametrize(("step", "tile", "rows_at_a_time"), [(1, 8, 1), (1, 7, 3), (2, 5, 2), (4, 6, 1)])
@pytest.mark.parametrize("rows", [23, "rows"])
def test_the_values_are_the_same(rows, step, tile, rows_at_a_time):
    s = sliding(graph := blur(rows, step), tile, rows_at_a_time)
    s["once"].vectorize(s["once"].axes[1])
    model = tw.compile(graph, schedule=s, debug=True)
    for count in (5, 6, 23, 40) if rows == "rows" else (rows,):
        image = noise(count, WIDTH)
        np.testing.assert_allclose(model(image), expected(image, step), atol=1e-5)


def test_a_window_that_moves_backwards_is_computed_whole():
    x = te.placeholder((12,), name="x")
    doubled = te.compute((12,), lambda i: x[i] * 2, name="doubled")
    y = te.compute((11,), lambda i: doubled[10 - i] + doubled[11 - i], name="y")
    s = te.Schedule(graph := te.graph([x], [y]))
    tiles, steps = s[y].split(s[y].axes[0], 4)
    s[doubled].compute_at(y, steps)
    s[doubled].store_at(y, tiles)
    values = noise(12)
    np.testing.assert_allclose(tw.compile(graph, schedule=s, debug=True)(values), 2 * (values[:-1] + values[1:])[::-1])
