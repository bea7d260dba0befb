"""Reducers of several values, ragged bounds, scans and scatters, each with NumPy's answer.

The data is small whole numbers, so that any order of a sum is exact.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tilewright import ops, te


class Case(NamedTuple):
    graph: object
    feeds: list
    wanted: list


def numbers(rng, *shape, dtype=np.float32):
    return rng.integers(-3, 4, shape).astype(dtype)


def case(inputs, outputs, feeds, wanted):
    return Case(te.graph(inputs, outputs), feeds, [np.asarray(x) for x in wanted])


def larger(a, b):
    first = (a[1] > b[1]) | (te.equal(a[1], b[1]) & (a[0] < b[0]))
    return te.where(first, a[0], b[0]), te.where(first, a[1], b[1])


def argmax_of_rows(rng):
    data = numbers(rng, 7, rng.integers(1, 90))
    x = te.placeholder((7, "n"), name="x")
    k = te.reduce_axis(x.shape[1])
    best = te.compute((7,), lambda i: te.comm_reducer(larger, (2**40, -np.inf))((k, x[i, k]), axis=k), name="best")
    return case([x], best, [data], [data.argmax(1), data.max(1)])


def fields_of_every_width(rng):
    def combine(a, b):
        return a[0] | b[0], te.minimum(a[1], b[1]), te.maximum(a[2], b[2]), a[3] + b[3]

    data = numbers(rng, 3, 5, 19)
    x, j, k = te.placeholder(data.shape, name="x"), te.reduce_axis(3), te.reduce_axis(5)

    def element(i):
        value = x[j, k, i]
        parts = value > 2, te.cast(value, "int8"), te.cast(value, "float16"), te.cast(value, "float64")
        return te.comm_reducer(combine, (False, 127, -np.inf, 0))(parts, axis=[j, k])

    columns = data.reshape(15, 19)
    wanted = (columns > 2).any(0), np.int8(columns.min(0)), np.float16(columns.max(0)), np.float64(columns.sum(0))
    return case([x], te.compute((19,), element, name="all"), [data], wanted)


def one_value_and_an_epilogue(rng):
    data = numbers(rng, 40, 21, dtype=np.int32)
    x, k = te.placeholder(data.shape, "int32", name="x"), te.reduce_axis(40)
    parity = te.comm_reducer(lambda a, b: a ^ b, 0)
    y = te.compute((21,), lambda j: parity(x[k, j], axis=k) << 1, name="y")
    return case([x], [y], [data], [np.bitwise_xor.reduce(data, 0) << 1])


def sparse_parts(rng, rows=13, width=30):
    dense = numbers(rng, rows, width) * (rng.random((rows, width)) < rng.random((rows, 1)) ** 2)
    kept = dense != 0
    inputs = [
        te.placeholder(("count",), name="values"),
        te.placeholder(("count",), "int32", name="columns"),
        te.placeholder((rows + 1,), "int64", name="starts"),
    ]
    return inputs, [dense[kept], np.int32(kept.nonzero()[1]), np.cumsum([0, *kept.sum(1)])], dense


def sparse_by_vector(rng):
    (values, columns, starts), feeds, dense = sparse_parts(rng)
    v, vector = te.placeholder((30,), name="v"), numbers(rng, 30)

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[k] * v[columns[k]], axis=k)

    return case([values, columns, starts, v], [te.compute((13,), row, name="y")], [*feeds, vector], [dense @ vector])


def sparse_by_matrix(rng):
    (values, columns, starts), feeds, dense = sparse_parts(rng)
    m, matrix = te.placeholder((30, 21), name="m"), numbers(rng, 30, 21)

    def element(i, j):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.maximum(te.sum(values[k] * m[columns[k], j], axis=k), 0)

    y = te.compute((13, 21), element, name="y")
    return case([values, columns, starts, m], [y], [*feeds, matrix], [np.maximum(dense @ matrix, 0)])


def segments_from_lengths(rng):
    lengths = rng.integers(0, 9, 6)
    data = numbers(rng, lengths.sum())
    x, counts = te.placeholder(("n",), name="x"), te.placeholder(("m",), "int64", name="counts")
    ends = ops.cumsum(counts)

    def highest(i):
        k = te.reduce_axis((ends[i] - counts[i], ends[i]))
        return te.max(x[k], axis=k)

    wanted = np.float32([part.max(initial=-np.inf) for part in np.split(data, lengths.cumsum()[:-1])])
    return case([x, counts], [te.compute(counts.shape, highest, name="y")], [data, lengths], [wanted])


def segments_of_segments(rng):
    outer, inner = np.cumsum([0, *rng.integers(0, 4, 5)]), np.cumsum([0, *rng.integers(0, 4, 15)])
    data = numbers(rng, inner[-1])
    x = te.placeholder(("n",), name="x")
    groups, items = te.placeholder((6,), "int64", name="groups"), te.placeholder((16,), "int64", name="items")

    def both(i):
        j = te.reduce_axis((groups[i], groups[i + 1]))
        k = te.reduce_axis((items[j], items[j + 1]))
        return te.sum(x[k], axis=[k, j]), te.sum(abs(te.sum(x[k], axis=k)), axis=j)

    sums = np.float32([data[a:b].sum() for a, b in pairwise(inner)])
    parts = [sums[a:b] for a, b in pairwise(outer)]
    wanted = np.float32([part.sum() for part in parts]), np.float32([abs(part).sum() for part in parts])
    return case([x, groups, items], te.compute((5,), both, name="y"), [data, outer, inner], wanted)


def triangular_product(rng):
    size = rng.integers(1, 50)
    left, right = numbers(rng, size, size), numbers(rng, size, 24)
    a, b = te.placeholder(("n", "n"), name="a"), te.placeholder(("n", 24), name="b")

    def element(i, j):
        k = te.reduce_axis(i + 1)
        return te.sum(a[i, k] * b[k, j], axis=k)

    return case([a, b], [te.compute(b.shape, element, name="y")], [left, right], [np.tril(left) @ right])


def banded_sum_of_a_stage(rng):
    data = numbers(rng, 45)
    x = te.placeholder((45,), name="x")
    doubled = te.compute((45,), lambda i: x[i] * 2, name="doubled")
    k = te.reduce_axis(45)
    y = te.compute((45,), lambda i: te.sum(te.where((k >= i - 20) & (2 * k < i), doubled[k], 0), axis=k), name="y")
    wanted = [2 * data[max(i - 20, 0) : (i + 1) // 2].sum() for i in range(45)]
    return case([x], [y], [data], [np.float32(wanted)])


def rows_of(first, update, count):
    rows = [first]
    while len(rows) < count:
        rows.append(update(rows[-1], len(rows)))
    return np.stack(rows)


def scan_of_columns(rng):
    data = numbers(rng, rng.integers(1, 20), 3, 37)
    x = te.placeholder(("t", 3, 37), name="x")
    squares = te.compute(x.shape, lambda *i: x[i] * x[i], name="squares")
    y = te.scan(x.shape, lambda i, j: x[0, i, j], lambda p, t, i, j: squares[t - 1, i, j] - p[i, j], name="y")
    z = te.compute(x.shape, lambda *i: y[i] + 1, name="z")
    return case([x], [z], [data], [rows_of(data[0], lambda p, t: data[t - 1] ** 2 - p, len(data)) + 1])


def running_sums(rng):
    data = numbers(rng, 6, rng.integers(0, 700))
    x = te.placeholder((6, "n"), name="x")
    outputs = [ops.cumsum(x, exclusive=True, reverse=True), ops.cumsum(x.astype("int32"), 0) * 1]
    wanted = data[:, ::-1].cumsum(1)[:, ::-1] - data, np.int32(data.cumsum(0))
    return case([x], outputs, [data], wanted)


def scattered_rows(rng):
    base, updates, rows = numbers(rng, 9, 70), numbers(rng, 25, 70), rng.integers(-9, 9, 25)
    x, u = te.placeholder(base.shape, name="x"), te.placeholder(("n", 70), name="u")
    at = te.placeholder(("n",), "int64", name="at")
    added, replaced = base * 2, base.copy()
    np.add.at(added, rows, updates)
    for row, update in zip(rows, updates, strict=True):
        replaced[row] = update
    outputs = [ops.scatter_rows(x * 2, at, u, reduce="sum") + 0, ops.scatter_rows(x, at, u)]
    return case([x, at, u], outputs, [base, rows, updates], [added, replaced])


def scattered_elements(rng):
    base, updates, places = numbers(rng, 5, 11, 6), numbers(rng, 4, 30, 6), rng.integers(0, 11, (4, 30, 6))
    x, u = te.placeholder(base.shape, name="x"), te.placeholder(updates.shape, name="u")
    at = te.placeholder(places.shape, "int64", name="at")
    wanted = base.copy()
    for i, k, j in np.ndindex(places.shape):
        wanted[i, places[i, k, j], j] = updates[i, k, j]
    return case([x, at, u], [ops.scatter(x, 1, at, u)], [base, places, updates], [wanted])


def histogram(rng):
    data = rng.integers(0, 50, rng.integers(0, 600))
    bins = te.placeholder(("n",), "int64", name="bins")
    counts = ops.scatter(np.zeros(50, np.int64), 0, bins, bins * 0 + 1, reduce="sum")
    return case([bins], [counts], [data], [np.bincount(data, minlength=50)])


# Each of these can be scheduled by hand, as one kernel.
CASES = [
    *(argmax_of_rows, fields_of_every_width, one_value_and_an_epilogue),
    *(sparse_by_vector, sparse_by_matrix, segments_from_lengths, segments_of_segments),
    *(triangular_product, banded_sum_of_a_stage, scan_of_columns, running_sums),
    *(scattered_rows, scattered_elements, histogram),
]


def assert_gives(results, case):
    for got, wanted in zip(results, case.wanted, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
