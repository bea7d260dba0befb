"""Formulas, the safety of their reads, and the errors for users' mistakes."""

import functools
import math
import random
import re

import numpy as np
import pytest
from paths import ROOT

import tilewright as tw
from tilewright import te

DATA = np.arange(1, 8, dtype=np.float32)


def run(inputs, outputs, *arrays):
    return tw.compile(te.graph(inputs, outputs), threads=1, debug=True)(*arrays)


def test_the_manual():
    page = (ROOT / "docs/tensor-expressions.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 5
    exec("\n".join(examples), {})
    stage = te.Schedule(te.graph([x := te.placeholder(4)], [y := te.compute(4, lambda i: x[i])]))[y]
    assert all(hasattr(stage, step) for step in re.findall(r"^\| `(\w+)\(", page, re.MULTILINE))


def test_a_vector_loop_may_hold_a_reduction(tmp_path):
    a, b, k = te.placeholder((5, 7), name="a"), te.placeholder((7, 37), name="b"), te.reduce_axis(7)
    graph = te.graph([a, b], [c := te.compute((5, 37), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))])

    @te.template
    def tiled(knobs):
        s = te.Schedule(graph)
        s[c].vectorize(s[c].split(s[c].axes[1], knobs.choice("width", [8, 16]))[1])
        s[c].parallel(s[c].axes[0])
        return s

    x, y = (np.arange(math.prod(shape), dtype=np.float32).reshape(shape) for shape in ((5, 7), (7, 37)))
    np.testing.assert_array_equal(tw.compile(graph, schedule=tiled())(x, y), x @ y)
    result = tw.tune(tiled, records=tmp_path / "r.jsonl", trials=1, builders=1, min_repeat_ms=0.1)
    assert (result.trials, result.invalid) == (1, 0)


def test_scalar_functions():
    x = te.placeholder((7,))
    names = ["exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil", "round", "abs", "isnan"]
    outputs = [te.compute((7,), lambda i, name=name: getattr(te, name)(x[i] / 2)) for name in names]
    for name, found in zip(names, run([x], outputs, DATA), strict=True):
        np.testing.assert_allclose(found, getattr(np, name)(DATA / 2), rtol=1e-5, err_msg=name)


def test_indices_and_integers_behave_as_in_python():
    x, d = te.placeholder(("n",), name="x"), te.placeholder(("n",), "int32", name="d")
    formulas = [
        lambda i, x, d, n: x[i] * i / n + 2 ** x[i],
        lambda i, x, d, n: (i - 3) // d[i] * 100 + (i - 3) % d[i],
        lambda i, x, d, n: (i - 3) // -2 + i**2,
        lambda i, x, d, n: i / 2 + x[(i + 2) % n],
    ]
    divisors = np.int32([2, -2, 3, -3, 1, -2, 2])
    outputs = [te.compute(x.shape, lambda i, f=f: f(i, x, d, x.shape[0])) for f in formulas]
    for f, found in zip(formulas, run([x, d], outputs, DATA, divisors), strict=True):
        np.testing.assert_allclose(found, [f(i, DATA, divisors, 7) for i in range(7)], rtol=1e-6)
    with pytest.raises(tw.InputError, match="division by zero"):
        run([x, d], outputs[1:2], DATA, divisors * 0)


def test_reductions_nest_and_share_an_axis():
    x, k = te.placeholder((7,)), te.reduce_axis((2, 6))
    y = te.compute((), lambda: te.sum(x[k] - te.min(x[k], axis=k), axis=k) + te.prod(x[k], k) / te.max(x[k], [k]))
    assert run([x], [y], DATA) == 6 + 360 / 6


@pytest.mark.parametrize("size", [7, "n"])
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x, n, i, k: te.where(i > 0, x[i - 1], 0), [0, 1, 2, 3, 4, 5, 6]),
        (lambda x, n, i, k: te.where(te.equal(i, n - 1), 0, x[i + 1]), [2, 3, 4, 5, 6, 7, 0]),
        (lambda x, n, i, k: te.where((i < 1) | (2 * i > n), 0, x[2 * i - 1]), [0, 2, 4, 6, 0, 0, 0]),
        (lambda x, n, i, k: te.where(i >= 3, x[(i - 3) // 2], 0), [0, 0, 0, 1, 1, 2, 2]),
        (lambda x, n, i, k: x[te.where(i < 2, i, i - 2)], [1, 2, 1, 2, 3, 4, 5]),
        (lambda x, n, i, k: x[te.minimum(i + 2, n - 1)], [3, 4, 5, 6, 7, 7, 7]),
        (
            lambda x, n, i, k: te.sum(te.where((i + k >= 1) & (i + k <= n), x[i + k - 1], 0), k),
            [3, 6, 9, 12, 15, 18, 13],
        ),
        (lambda x, n, i, k: te.where(i + 2 < n, te.sum(x[i + k], k), -1), [6, 9, 12, 15, 18, -1, -1]),
    ],
)
def test_guarded_reads_need_no_test(size, formula, expected):
    x, k = te.placeholder((size,)), te.reduce_axis(3)
    y = te.compute(x.shape, lambda i: formula(x, x.shape[0], i, k))
    assert "out of range" not in str(te.graph([x], [y]))
    assert run([x], [y], DATA).tolist() == expected


def test_a_linear_read_is_checked_by_its_sizes():
    a, b = te.placeholder(("n",), name="a"), te.placeholder(("m",), name="b{}")
    y = te.compute(a.shape, lambda i: a[i] + b[i + 1], name="y")
    graph = te.graph([a, b], [te.compute(y.shape, lambda i: -y[i])])
    assert "fail" not in str(graph)
    model = tw.compile(graph)
    assert model(DATA[:2], DATA).tolist() == [-3, -5]
    assert model(DATA[:0], DATA[:0]).size == 0
    with pytest.raises(tw.InputError, match=r"'y'.*axis 0 of 'b\{\}': the index runs from 1 to 7, and the size is 7"):
        model(DATA, DATA)


def test_an_index_from_data_is_tested_as_it_runs():
    x, at = te.placeholder((7,), name="x"), te.placeholder((2,), "int64", name="at")
    model = tw.compile(te.graph([x, at], [te.compute((2,), lambda i: x[at[i]], name="taken")]))
    assert model(DATA, np.int64([6, 0])).tolist() == [7, 1]
    for wrong in (7, -1, 2**63 - 1):
        with pytest.raises(tw.InputError, match="the compute 'taken' reads out of range on axis 0 of 'x'"):
            model(DATA, np.int64([0, wrong]))


def test_one_guarded_read_does_not_excuse_its_twin():
    x = te.placeholder((7,))
    with pytest.raises(tw.ModelError, match="from -1 to 5"):
        te.compute((7,), lambda i: te.where(i > 0, x[i - 1], 0) + x[i - 1])
    with pytest.raises(tw.InputError, match="out of range"):
        run([x], [te.compute((7,), lambda i: te.where(i > 0, x[i - 2], 0))], DATA)


def random_index(rng, depth):
    """As Python, on the axes i and k and the size n."""
    if not depth:
        return rng.choice(["i", "i", "k", "n", "(n - 1 - i)", str(rng.randint(-2, 3))])
    a, b, c = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth)), rng.randint(2, 3)
    forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {c})", f"({a} // {c})", f"({a} % {c})", f"minimum({a}, {b})"]
    return rng.choice([*forms, f"maximum({a}, {b})", f"where({a} < {b}, {a} + 1, {b})"])


@pytest.mark.parametrize("seed", range(25))
def test_a_random_read_is_right_or_refused(seed):
    rng = random.Random(seed)
    at, other, size = random_index(rng, rng.randint(1, 2)), random_index(rng, 1), rng.choice([7, "n"])
    low, high = rng.choice([0, 0, 1, -1]), rng.choice([0, 0, 1, -1])
    inside = rng.choice([f"({at} >= {low}) & ({at} < n + {high})", f"{other} < n", f"{at} >= {low}", "i >= 0"])
    points = [{**vars(np), "i": i, "k": k, "n": 7} for i in range(7) for k in range(3)]
    reads = [int(eval(at, point)) if eval(inside, point) else None for point in points]

    def attempt():
        x, k = te.placeholder((size,)), te.reduce_axis(3)
        names = {**vars(te), "x": x, "k": k, "n": x.shape[0]}
        y = te.compute(x.shape, lambda i: eval(f"sum(where({inside}, x[{at}], 0), k)", {**names, "i": i}))
        return run([x], [y], DATA)

    if all(read is None or 0 <= read < 7 for read in reads):
        values = [0 if read is None else DATA[read] for read in reads]
        np.testing.assert_array_equal(attempt(), np.reshape(values, (7, 3)).sum(1))
    else:
        with pytest.raises(tw.Error, match="out of range on axis 0"):
            attempt()


def test_sizes_compare_only_where_the_answer_is_known():
    x = te.placeholder(("n", "m"))
    assert x.shape == te.compute(x.shape, lambda *i: x[i]).shape and x.shape[0] + 1 != x.shape[0]
    with pytest.raises(tw.ModelError, match=r"te\.equal"):
        te.where(x.shape[0] == x.shape[1], 1, 0)


def test_a_reduction_of_no_tensor_serves_as_an_index():
    x = te.placeholder((7,))
    assert run([x], [te.compute((), lambda: x[te.sum(2, te.reduce_axis(3))])], DATA) == 7


def test_the_deepest_expression_compiles():
    x = te.placeholder((130,))
    y = te.compute((4,), lambda i: sum(x[i + k] for k in range(124)))
    assert run([x], [y], np.ones(130, np.float32)).tolist() == [124] * 4


def test_a_chain_of_guarded_reads_compiles():
    x = te.placeholder((50,))
    y = te.compute((50,), lambda i: functools.reduce(lambda v, k: te.where(i >= k, v + x[i - k], v), range(40), 0.0))
    assert run([x], [y], np.ones(50, np.float32)).tolist() == [min(i + 1, 40) for i in range(50)]


def test_nested_functions_compile_up_to_the_limit():
    x, depths = te.placeholder((7,)), []
    with pytest.raises(tw.UnsupportedError, match="too deep"):
        for n in range(1, 100):
            depths.append(te.compute((7,), lambda i, n=n: functools.reduce(lambda v, _: te.tanh(v), range(n), x[i])))
    expected = functools.reduce(lambda v, _: np.tanh(v), depths, DATA)
    np.testing.assert_allclose(run([x], depths[-1:], DATA), expected, rtol=1e-5)


X, WHOLE, K = te.placeholder((4, 4), name="x"), te.placeholder((4,), "uint8", name="whole"), te.reduce_axis(4, "k")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda i: X[i], "takes 2 indices, but is given 1"),
        (lambda i: X[i, 0.5], "must be integers"),
        (lambda i: X[i, :], "cannot be sliced by an index"),
        (lambda i: X[i, 4], "out of range on axis 1 of 'x'"),
        (lambda i: X[i, i] + WHOLE[i], "float32 and uint8"),
        (lambda i: WHOLE[i] < 300, "300 is not a value of uint8"),
        (lambda i: WHOLE[i] / 2, "use // or te.cast"),
        (lambda i: X[i, K], "'k' is out of place"),
        (lambda i: te.sum(X[i, K], K) + X[K, i], "'k' is out of place"),
        (lambda i: te.sum(X[i, i], axis=i), "axes from te.reduce_axis"),
        (lambda i: te.compute((4,), lambda j: X[i, j])[i], "'i0' is out of place"),
        (lambda i: X[i, i] if i > 1 else 0, "use te.where"),
        (lambda i: te.where(i == 1, X[i, i], 0), "use te.equal"),
        (lambda i: X[i, i] != 0, "use te.equal"),
        (lambda i: te.where(X[i, i], 1, 0), "must be bool"),
        (lambda i: sum(X[i, i] for _ in range(200)), "128 operations deep"),
        (lambda i: X, "whole tensor"),
        (lambda i: None, "not NoneType"),
        (lambda i, j: X[i, j], "argument"),
    ],
)
def test_mistakes_in_a_formula(formula, message):
    with pytest.raises(tw.Error, match=f"the compute 'y': .*{message}"):
        te.compute((4,), formula, name="y")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: te.graph([], [te.compute((4,), lambda i: X[i, i])]), "'x' is needed"),
        (lambda: te.graph([X], [te.compute(("n",), lambda i: X[0, 0])]), "'n' is in no input's shape"),
        (lambda: te.graph([X, te.placeholder((), name="x")], [X]), "two inputs are named 'x'"),
        (lambda: te.graph([y := te.compute((4,), lambda i: X[i, i])], [y]), "must be placeholders"),
        (lambda: te.graph([X], []), "at least one output"),
        (lambda: te.graph([X], [X[0, 0]]), "must be te tensors"),
        (lambda: te.placeholder((-1,)), "negative"),
        (lambda: te.placeholder((2.5,)), "a size must be"),
        (lambda: te.placeholder((2,), "x"), "not an element type"),
    ],
)
def test_mistakes_in_a_graph(build, message):
    with pytest.raises(tw.ModelError, match=message):
        build()
