"""Graphs: imported, called on tensors, scheduled by hand, and with custom operators."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tilewright import ops, te

DATA = np.float32([[1, -2], [3, 4], [0, 5]])


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "acme" : 1]> main {text}')


DENSE = parse("""(float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {0, 0}>
    { p = MatMul(x, w)  y = Add(p, b) }""")
WEIGHT = np.float32([[1, 2], [3, 4]])


def test_an_imported_graph():
    graph = tw.from_onnx(DENSE)
    for form in (graph, graph.simplify()):
        assert [(value.name, value.shape) for value in form.inputs + form.outputs] == [("x", ("n", 2)), ("y", ("n", 2))]
        assert {name: x.tolist() for name, x in form.weights.items()} == {"w": WEIGHT.tolist(), "b": [0, 0]}
        assert "'w'" in str(form) and not form.weights["w"].flags.writeable
        np.testing.assert_array_equal(tw.compile(form)(DATA), DATA @ WEIGHT)


def test_simplify_merges_computes():
    x = te.placeholder((3, 2))
    graph = te.graph([x], [ops.relu(ops.add(ops.transpose(x), 1))]).simplify()
    assert str(graph).count("= compute(") == 1
    np.testing.assert_array_equal(tw.compile(graph)(DATA), np.maximum(DATA.T + 1, 0))


@pytest.mark.parametrize("rows", [3, 1, "rows"])
def test_a_graph_is_called_with_a_weight_replaced(rows):
    dense, x, b = tw.from_onnx(DENSE), te.placeholder((rows, 2), name="x"), te.placeholder(("k",), name="bias")
    graph, data = te.graph([x, b], [dense(x=dense(x, b=b))]), DATA[: 1 if rows == 1 else 3]
    assert sorted(graph.weights) == ["b", "w", "w_1"]
    model = tw.compile(graph)
    np.testing.assert_array_equal(model(data, DATA[0]), (data @ WEIGHT + DATA[0]) @ WEIGHT)
    with pytest.raises(tw.InputError, match="axis 0 of 'b' must have size 2, but has 3"):
        model(data, DATA[:, 0])


def test_sizes_found_at_run_time_travel_and_stay_apart():
    positive = tw.from_onnx(
        parse("(float[n] x) => (float[m] y) <float z = {0}> { keep = Greater(x, z)  y = Compress(x, keep) }")
    )
    x = te.placeholder((6,))
    first, second = positive(x), positive(ops.multiply(x, -1))
    count = te.compute((), lambda: te.cast(first.shape[0], "int32"))
    found = tw.compile(te.graph([x], [ops.concat([first, second]), count]))(DATA.ravel())
    assert (found[0].tolist(), found[1]) == ([1, 3, 4, 5, 2], 4)


def test_a_graph_with_a_loop_is_called():
    doubling = parse("""(float[n] x, int64 count) => (float[m] y) { y = Loop(count, "", x) <body =
        body (int64 i, bool go, float[k] v) => (bool on, float[l] w) {
            on = Identity(go)  w = Concat <axis = 0> (v, x) }> }""")
    x, count = te.placeholder((2,), name="x"), te.placeholder((), "int64", name="count")
    model = tw.compile(te.graph([x, count], [ops.relu(tw.from_onnx(doubling)(x, count))]))
    assert model(DATA[0], np.int64(2)).tolist() == [1, 0] * 3


def test_mistakes_in_a_call():
    dense, x = tw.from_onnx(DENSE), te.placeholder((3, 2))
    for call, message in [
        (lambda: dense(), "'x' is not given"),
        (lambda: dense(x, x), "takes 1 inputs"),
        (lambda: dense(x, v=x), "no input or weight named 'v'"),
        (lambda: dense(x, w=x), "axis 0 of 'w' must have size 2, but has 3"),
        (lambda: dense(te.placeholder((3, 2), "int32")), "must be float32"),
        (lambda: dense(DATA), "must be te tensors"),
    ]:
        with pytest.raises(tw.ModelError, match=message):
            call()


def test_a_graph_takes_shapes_and_outputs():
    x = te.placeholder(("n", 2), name="x")
    twice = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="twice")
    graph = te.graph([x], [ops.sum(twice)])
    model = tw.compile(graph, {"x": (3, 2)}, outputs=["twice"])
    assert model.outputs[0].shape == (3, 2)
    np.testing.assert_array_equal(model(DATA), DATA * 2)
    with pytest.raises(tw.InputError, match="must have size 2, but has 5"):
        tw.compile(graph, {"x": (3, 5)})
    with pytest.raises(tw.InputError, match="no values named 'thrice'"):
        tw.compile(graph, outputs=["thrice"])


CUSTOM = parse("(float[n, 2] x) => (float[n, 2] y, float[n] z) { a, z = acme.Shift <by = 2.0> (x)  y = Relu(a) }")


def test_a_custom_operator_is_never_taken_from_the_cache():
    for sign in (1, -1):

        def shift(x, by, sign=sign):
            return te.compute(x.shape, lambda *i: x[i] + sign * by), ops.sum(x, 1)

        y, z = tw.compile(CUSTOM, ops={"acme::Shift": shift})(DATA)
        np.testing.assert_array_equal(y, np.maximum(DATA + 2 * sign, 0))
        np.testing.assert_array_equal(z, DATA.sum(1))


def test_a_custom_operator_keeps_its_checks():
    model = tw.compile(CUSTOM, ops={"acme::Shift": lambda x, by: (x, te.compute((4,), lambda i: x[i, 0]))})
    with pytest.raises(tw.InputError, match=r"acme::Shift.*out of range"):
        model(DATA)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x), "unexpected keyword argument 'by'"),
        (lambda x, by: x, "has 1 outputs, but 2 are named"),
        (lambda x, by: (x, 1), "must be te tensors"),
        (lambda x, by: (x, te.placeholder((2,), name="p")), "placeholder 'p'"),
        (lambda x, by: (x, te.compute(("q",), lambda i: 0.0)), "size 'q'"),
    ],
)
def test_mistakes_in_a_custom_operator(function, message):
    with pytest.raises(tw.ModelError, match=f"acme::Shift.*{message}"):
        tw.compile(CUSTOM, ops={"acme::Shift": function})


@pytest.mark.parametrize("rows", [3, "n"])
def test_a_schedule_prints_as_python_whatever_the_names(rows):
    names = ["s", "for", "c", "c", "c_i0", "1\n); import os", "é", "x"]
    x = te.placeholder((rows, 2), name="x")
    chain = [x]
    for name in names:
        chain.append(te.compute(x.shape, lambda i, j: chain[-1][i, j] + 1, name=name))
    graph = te.graph([x], [chain[-1], chain[1]])
    s, again = te.Schedule(graph), te.Schedule(graph)
    assert s["for"] is s[chain[2]] and s[chain[3]] is not s[chain[4]]
    s[chain[3]].compute_inline()
    s[chain[-2]].compute_at(s["x"], s["x"].split(s["x"].axes[0], 2)[0])
    exec(str(s), {"s": again})
    assert again.steps == s.steps
    last, first = tw.compile(graph, schedule=again, debug=True)(DATA)
    np.testing.assert_array_equal([last, first], [DATA + len(names), DATA + 1])


def test_a_schedule_is_applied_as_it_stood_and_only_to_its_graph():
    x = te.placeholder((3, 2))
    graph = te.graph([x], [y := ops.relu(x)])
    s = te.Schedule(graph)
    s[y].unroll(s[y].axes[1])
    model = tw.compile(graph, schedule=s)
    s[y].parallel(s[y].axes[0])
    assert "unroll" in model.source("schedule") and "parallel" not in model.source("schedule")
    with pytest.raises(tw.ScheduleError, match="another graph"):
        tw.compile(te.graph([x], [y]), schedule=s)
    with pytest.raises(tw.ScheduleError, match="no stage 'placeholder'"):
        s[x]


def test_steps_that_add_stages_take_tensors():
    x, k = te.placeholder(("n", 2), name="the data"), te.reduce_axis("n")
    graph = te.graph([x], [y := te.compute((2,), lambda j: te.sum(x[k, j], k), name="y")])
    s = te.Schedule(graph)
    s[y].cache_read(x)
    partial = s[y].rfactor(s[y].split(s[y].reduce_axes[0], 2)[1])
    partial.parallel(partial.fuse(*partial.axes))
    s[y].cache_write()
    np.testing.assert_array_equal(tw.compile(graph, schedule=s, debug=True)(DATA), DATA.sum(0))
