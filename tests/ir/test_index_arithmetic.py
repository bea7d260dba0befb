"""Whatever the simplifier makes of index arithmetic must agree with Python's integers."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from compiled_graphs import compiled

from tilewright.ir import builder, polynomial, scalar
from tilewright.ir.dtypes import INT8
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.expr import index, symbol, variable
from tilewright.ir.graph import Graph
from tilewright.ir.indexing import Interval, flatten, interval_of, unflatten
from tilewright.ir.rewrite import substitute

N, M = symbol("n"), symbol("m")
I, J, K = AXES = variable("i0", 7), variable("i1", N), variable("i2", 4)  # noqa: E741
SIZES = [(1, 0), (2, 1), (3, 3), (6, 2), (13, 5)]
POINTS = [(i, j, k, n, m) for n, m in SIZES for i in range(7) for j in range(n) for k in range(4)]
VALUES = dict(zip((I, J, K, N, M), np.array(POINTS, object).T, strict=True))  # as objects, they are Python's integers
ONES = np.ones(len(POINTS), object)
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge]


def evaluated(e):
    return np.broadcast_to(Evaluator(VALUES)(e), len(POINTS))


def number(value):
    return index(value), value * ONES


def positive(rng):
    """A divisor, and its value at each point. `N` is positive wherever there is a point."""
    n, m, k, c = VALUES[N], VALUES[M], VALUES[K], rng.choice([1, 2, 2, 3, 4, 4, 6, 7, 8, 12, 28])
    symbolic = [(N, n), (N * c, n * c), (M + c, m + c), (N * (M + 1), n * (m + 1)), (N * N, n * n), (K + 1, k + 1)]
    return number(c) if rng.random() < 0.6 else rng.choice(symbolic)


def random_index(rng, depth=4):
    """An expression, and its value at each point."""
    if not depth or rng.random() < 0.1:
        return number(rng.randint(-9, 9)) if rng.random() < 0.2 else rng.choice(list(VALUES.items()))
    (a, x), (b, y), (d, z) = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth)), positive(rng)
    compare = rng.choice(COMPARISONS)
    return rng.choice(
        [
            lambda: (a + b, x + y),
            lambda: (a - b, x - y),
            lambda: (a * b, x * y) if max(abs(x * y)) < 10**6 else (-a, -x),
            lambda: (a * d + b, x * z + y),
            lambda: (a // d, x // z),
            lambda: (a % d, x % z),
            lambda: ((a * d + b) // d, (x * z + y) // z),
            lambda: ((a * d + b) % (d * 2), (x * z + y) % (z * 2)),
            lambda: (a // d * d + b % d, x // z * z + y % z),
            lambda: (scalar.ceildiv(a, d), -(-x // z)),
            lambda: (scalar.minimum(a, b), np.minimum(x, y)),
            lambda: (scalar.maximum(a, b), np.maximum(x, y)),
            lambda: (scalar.where(compare(a, b), a, d), np.where(compare(x, y), x, z)),
        ]
    )()


def cases(seed, count=150):
    rng = random.Random(seed)
    return [(rng, *random_index(rng)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(4))
def test_values_and_ranges(seed):
    for _, e, want in cases(seed):
        assert (evaluated(e) == want).all(), e
        assert e.lo <= min(want) and max(want) <= polynomial.highest(e) <= e.hi, e


@pytest.mark.parametrize("seed", range(4, 7))
def test_proofs_are_sound(seed):
    for rng, a, x in cases(seed, 100):
        (b, y), (d, z) = random_index(rng, 2), positive(rng)
        for other, value in [
            (b, y),
            (a + b, x + y),
            (a // d * d, x // z * z),
            (scalar.minimum(a, b), np.minimum(x, y)),
        ]:
            gap = min(value - x)
            assert not polynomial.at_most(a, other, gap + 1), (a, other)
            assert not polynomial.at_most(other, a, min(x - value) + 1), (other, a)
            assert (evaluated(scalar.eq(a, other)) == (x == value)).all(), (a, other)
            assert (evaluated((compare := rng.choice(COMPARISONS))(a, other)) == compare(x, value)).all(), (a, other)


def test_substituting_agrees_with_evaluating():
    for rng, e, want in cases(7):
        at = rng.randrange(len(POINTS))
        assert substitute(e, {v: values[at] for v, values in VALUES.items()}) is index(want[at]), e


def test_text_means_the_same_in_python():
    for rng, e, want in cases(8):
        at, (text, _, parts) = rng.randrange(len(POINTS)), str(e).partition(" where ")
        names = {v.name: values[at] for v, values in VALUES.items()} | {"select": lambda c, a, b: a if c else b}
        exec(parts, names)
        assert eval(text, names) == want[at], e


@pytest.mark.parametrize("seed", range(9, 11))
def test_intervals_hold_every_value(seed):
    bounded = 0
    for rng, e, want in cases(seed):
        first = rng.randrange(7)
        ranges = {
            I: Interval(index(first), index(rng.randrange(first, 7))),
            J: rng.choice([Interval(index(0), N - 1), Interval(K * 2, scalar.minimum(K * 2 + 1, N - 1))]),
        }
        if (found := interval_of(e, ranges)) is not None:
            inside = evaluated(scalar.all_of((r.first <= v) & (v <= r.last) for v, r in ranges.items()))
            assert ((evaluated(found.first) <= want) & (want <= evaluated(found.last)))[inside].all(), (e, found)
            assert (found.first.variables | found.last.variables).isdisjoint(ranges)
            bounded += 1
    assert bounded > 100


@pytest.mark.parametrize("order", list(itertools.permutations(AXES)), ids=str)
def test_flattening_and_unflattening_cancel(order):
    shape = [axis.extent for axis in order]
    offset = variable("offset", scalar.product(shape))
    assert unflatten(flatten(order, shape), shape) == list(order)
    assert flatten(unflatten(offset, shape), shape) is offset


@pytest.mark.parametrize("shape", [(28, N), (N, 2, 14), (2, N * 7, 2), (1, N * 28, 1), (14, N * 2)], ids=str)
def test_reshaping(shape):
    offset = (VALUES[I] * VALUES[N] + VALUES[J]) * 4 + VALUES[K]
    sizes = [evaluated(index(size)).astype(object) for size in shape]
    for axis, digit in enumerate(unflatten(flatten(AXES, (7, N, 4)), shape)):
        assert (evaluated(digit) == offset // math.prod(sizes[axis + 1 :]) % sizes[axis]).all(), digit


def test_what_tiling_needs_is_proved():
    tile = variable("tile", scalar.ceildiv(N, 8))
    assert polynomial.at_most(tile * 8, N, 1)
    assert polynomial.at_most(J // 8, scalar.ceildiv(N, 8), 1)
    assert polynomial.at_most(tile * 8 + scalar.minimum(N - tile * 8, 8), N)
    assert not polynomial.at_most(tile * 8 + 8, N)


def test_compiled_code_agrees():
    batch = cases(11, 30)
    with builder.scope() as scope:
        sizes = builder.placeholder("sizes", (N, M), INT8)
        outputs = tuple(builder.compute((7, N, 4), lambda *_, e=e: e) for _, e, _ in batch)
        run = compiled(Graph((sizes,), outputs, tuple(scope.effects)))
    results = zip(*(run(np.zeros(shape, np.int8)) for shape in SIZES), strict=True)
    for (_, e, want), parts in zip(batch, results, strict=True):
        assert (np.concatenate([part.ravel() for part in parts]) == want).all(), e
