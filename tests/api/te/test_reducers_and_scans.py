"""What users see of reducers, ragged bounds and scans: their errors, their gradients and their schedules."""

import runpy

import irregular
import numpy as np
import pytest
from paths import ROOT

import tilewright as tw
from tilewright import ops, te

RNG = np.random.default_rng(0)
X = te.placeholder((5, 4), name="x")
K = te.reduce_axis(4)


def summed(a, b):
    return a[0] + b[0], a[1] + b[1]


def reduced(combine, identity, values=lambda i: (X[i, K], 1.0)):
    return te.compute((5,), lambda i: te.comm_reducer(combine, identity)(values(i), axis=K), name="both")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: reduced(summed, (0, 0, 0)), "'summed': it is given 2 values, but it has 3 identities"),
        (lambda: reduced(lambda a, b: a[0] + b[0], (0, 0)), "its function gives 1 values"),
        (lambda: reduced(lambda a, b: (a[0], a[1] > b[1]), (0, 0)), "cannot give"),
        (lambda: reduced(lambda a, b: (a[0], X[0, 0]), (0, 0)), "must not read a tensor"),
        (lambda: reduced(summed, (0, 0.5), lambda i: (X[i, K], K)), "0.5 is not a value of int64"),
        (lambda: te.comm_reducer("sum", 0), "with a function"),
        (lambda: te.compute((5,), lambda i: te.sum(1.0, axis=te.reduce_axis(X[i, 0]))), "whole number"),
        (lambda: te.scan((), lambda: 0.0, lambda p, t: 0.0), "number of rows"),
        (lambda: te.scan((5,), lambda: 0, lambda p, t: X[t, 0]), "first row is int64, but the later ones are float32"),
        (lambda: te.scan((5,), lambda: (0, 1), lambda p, t: p[0][()]), "2 values, but the later ones have 1"),
        (lambda: te.scan((5,), lambda: 1, lambda p, t: te.sum(t, axis=te.reduce_axis(p[()]))), "cannot depend on"),
    ],
)
def test_bad_definitions(build, message):
    with pytest.raises(tw.Error, match=message):
        build()


def test_a_reducer_of_ones_own_has_no_gradient():
    total, count = reduced(summed, (0, 0))
    with pytest.raises(tw.UnsupportedError, match="'both' has no gradient, as it uses the reducer 'summed'"):
        tw.grad(te.graph([X], [total / count]), wrt=["x"])
    with pytest.raises(tw.UnsupportedError, match="has no gradient"):
        tw.grad(te.graph([X], [reduced(lambda a, b: a + b, 0, lambda i: X[i, K])]), wrt=["x"])


def test_a_position_from_a_reducer_does_not_stop_a_gradient():
    data = RNG.standard_normal((5, 4), np.float32)
    picked = ops.gather(X, 1, ops.argmax(X, keepdims=True))
    np.testing.assert_array_equal(
        tw.compile(tw.grad(te.graph([X], [picked]), wrt=["x"]))(data), np.eye(4)[data.argmax(1)]
    )


def test_the_values_of_a_reducer_are_one_stage():
    total, count = reduced(summed, (0, 0))
    s = te.Schedule(te.graph([X], [total / count]))
    assert s[total] is s[count] is s["both"]
    s[total].vectorize(K)
    data = irregular.numbers(RNG, 5, 4)
    np.testing.assert_array_equal(tw.compile(s.graph, schedule=s)(data), data.mean(1))


@pytest.mark.parametrize("bounds", [(-1, 2), (0, 9), (8, 2**40), (-(2**61), 2**61), (2, 2**63 - 1)])
def test_a_run_out_of_range_is_refused_at_once(bounds):
    x, ends = te.placeholder((8,), name="x"), te.placeholder((2,), "int64", name="ends")
    k = te.reduce_axis((ends[0], ends[1]))
    model = tw.compile(te.graph([x, ends], [te.compute((), lambda: te.sum(x[k], axis=k), name="y")]))
    data = np.arange(8, dtype=np.float32)
    with pytest.raises(tw.InputError, match="'y' reads out of range on axis 0 of 'x'"):
        model(data, np.int64(bounds))
    assert [model(data, np.int64(pair)) for pair in [(2, 5), (5, 2), (99, 99), (0, 8)]] == [9, 0, 0, 28]


def test_a_column_out_of_range():
    case = irregular.sparse_by_vector(np.random.default_rng(0))
    case.feeds[1][-1] = 30
    with pytest.raises(tw.InputError, match="axis 0 of 'v'"):
        tw.compile(case.graph)(*case.feeds)


def test_bounds_are_not_read_where_a_condition_excludes_them():
    x, starts = te.placeholder((6,), name="x"), te.placeholder((3,), "int64", name="starts")

    def element(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.where(i < 2, te.sum(x[k], axis=k), -1)

    model = tw.compile(te.graph([x, starts], [te.compute((4,), element)]), debug=True)
    assert model(np.ones(6, np.float32), np.int64([0, 2, 6])).tolist() == [2, 4, -1, -1]


def test_one_long_row_does_not_slow_the_others():
    """Padded to the longest row, this would be 4e11 steps."""
    size = 1 << 20
    case = irregular.sparse_by_vector(np.random.default_rng(0))
    values, columns, _, v = (te.placeholder(x.shape, x.dtype, x.name) for x in case.graph.inputs)
    starts = te.placeholder(("ends",), "int64", name="starts")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[k] * v[columns[k]], axis=k)

    graph = te.graph([values, columns, starts, v], [te.compute((starts.shape[0] - 1,), row)])
    feeds = np.ones(size, np.float32), np.zeros(size, np.int32), np.int64([0, *[size] * 400_000]), np.ones(30, "f")
    for schedule in (None, te.Schedule(graph)):
        assert tw.compile(graph, schedule=schedule)(*feeds)[:2].tolist() == [size, 0]
    assert (tw.compile(tw.grad(graph, wrt=["values"]))(*feeds) == 1).all()


def test_the_gradient_of_a_sparse_product():
    case = irregular.sparse_by_vector(np.random.default_rng(1))
    values, columns, _, vector = case.feeds
    by_values, by_vector = tw.compile(tw.grad(case.graph, wrt=["values", "v"]))(*case.feeds)
    np.testing.assert_array_equal(by_values, vector[columns])
    np.testing.assert_array_equal(by_vector, np.bincount(columns, values, 30))


def recurrences():
    """Each is a scan of x and w, and NumPy's function from the row before to the next."""
    x, w = te.placeholder(("t", 4), "float64", name="x"), te.placeholder((4, 4), "float64", name="w")

    def scan(update):
        return te.graph([x, w], [te.scan(x.shape, lambda j: x[0, j] * w[0, j], update)])

    return {
        "gated": (
            scan(lambda p, t, j: te.tanh(p[j]) * w[1, j] + te.sum(x[t, K] * w[K, j], axis=K)),
            lambda p, x, w: np.tanh(p) * w[1] + x @ w,
        ),
        "a matrix": (
            scan(lambda p, t, j: te.tanh(te.sum(p[K] * w[K, j], axis=K) + x[t, j])),
            lambda p, x, w: np.tanh(p @ w + x),
        ),
        "a stencil": (
            scan(lambda p, t, j: te.where(j > 0, p[j - 1], 0) * x[t, j] + p[3 - j]),
            lambda p, x, w: np.r_[0, p[:-1]] * x + p[::-1],
        ),
        "operators": (
            scan(lambda p, t, j: ops.softmax(p @ w)[j] * x[t, j]),
            lambda p, x, w: np.exp(p @ w) / np.exp(p @ w).sum() * x,
        ),
    }


@pytest.mark.parametrize("name", ["gated", "a matrix", "a stencil", "operators"])
def test_a_scan_and_its_gradient(name):
    graph, step = recurrences()[name]
    x, w = RNG.standard_normal((6, 4)), RNG.standard_normal((4, 4))

    def wanted(x, w):
        return irregular.rows_of(x[0] * w[0], lambda p, t: step(p, x[t], w), len(x))

    model = tw.compile(graph)
    np.testing.assert_allclose(model(x, w), wanted(x, w), atol=1e-12)
    assert model(x[:0], w).shape == (0, 4)
    by_x, by_w = tw.compile(tw.grad(graph, wrt=["x", "w"]))(x, w)
    dx, dw = RNG.standard_normal(x.shape) * 1e-6, RNG.standard_normal(w.shape) * 1e-6
    change = (wanted(x + dx, w + dw).sum() - wanted(x - dx, w - dw).sum()) / 2
    assert (by_x * dx).sum() + (by_w * dw).sum() == pytest.approx(change, rel=1e-6)


def test_a_ragged_reduction_of_indices():
    counts = te.placeholder((4,), "int64", name="counts")

    def element(i):
        k = te.reduce_axis(counts[i])
        return te.sum(k, axis=k), te.sum(1, axis=k), te.max(k > 2, axis=k)

    results = tw.compile(te.graph([counts], te.compute((4,), element)))(np.int64([3, 0, 7, 40]))
    assert [x.tolist() for x in results] == [[3, 0, 21, 780], [3, 0, 7, 40], [False, False, True, True]]


def test_a_scan_of_several_values():
    before, _ = te.scan((10,), lambda: (0, 1), lambda p, t: (p[1][()], p[0][()] + p[1][()]))
    assert tw.compile(te.graph([], [before]))().tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]


def test_a_scan_checks_its_reads():
    y = te.scan(X.shape, lambda j: X[0, j], lambda p, t, j: p[j] + X[t + 1, j], name="y")
    with pytest.raises(tw.InputError, match="the scan 'y' reads out of range on axis 0 of 'x'"):
        tw.compile(te.graph([X], [y]))(np.ones((5, 4), np.float32))


@pytest.mark.parametrize(
    "step",
    [
        lambda stage, t, j: stage.parallel(t),
        lambda stage, t, j: stage.vectorize(t),
        lambda stage, t, j: stage.fuse(t, j),
        lambda stage, t, j: stage.reorder(*stage.split(t, 2)[::-1]),
    ],
)
def test_the_steps_of_a_scan_stay_in_order(step):
    y = te.scan(X.shape, lambda j: X[0, j], lambda p, t, j: p[j] + X[t, j])
    s = te.Schedule(te.graph([X], [y]))
    with pytest.raises(tw.ScheduleError, match=r"in turn|ordered"):
        step(s[y], *s[y].axes)


@pytest.mark.long
@pytest.mark.parametrize("make", [irregular.argmax_of_rows, irregular.sparse_by_matrix, irregular.scattered_rows])
def test_tuning(make, tmp_path):
    case = make(np.random.default_rng(0))
    tasks = tw.tasks(case.graph, threads=2)
    result = tw.tune(tasks, trials=6, min_repeat_ms=0.1, records=tmp_path / "records.jsonl")
    assert (result.trials, result.invalid) == (6, 0)
    feeds = {value.name: x for value, x in zip(case.graph.inputs, case.feeds, strict=True)}
    irregular.assert_gives(result.compile().run(feeds), case)


def test_the_example_of_a_sparse_product():
    pytest.importorskip("scipy")
    assert runpy.run_path(str(ROOT / "examples" / "sparse_product.py"))["main"](2000) < 1e-3


def test_the_example_of_flash_attention(capsys):
    assert runpy.run_path(str(ROOT / "examples" / "flash_attention.py"))["main"](2, 1024) < 1e-4
    assert "kernel1" not in capsys.readouterr().out
