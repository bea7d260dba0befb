"""Whole graphs: their depth, variables, gradients, and what the feeds must settle."""

import inspect
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


def test_nothing_recurses_on_the_depth_of_a_graph(tf, tmp_path):
    """It has as many branches of TensorFlow 1 in a row as there are frames left on the stack."""
    depth, graph = 150, tf.compat.v1.GraphDef()

    def add(name, operator, *inputs, kind=tf.float32):
        attribute = "dtype" if operator == "Placeholder" else "T"
        graph.node.add(name=name, op=operator, input=inputs).attr[attribute].type = kind.as_datatype_enum

    add("x0", "Placeholder")
    add("p", "Placeholder", kind=tf.bool)
    for n in range(depth):
        add(f"switch{n}", "Switch", f"x{n}", "p")
        add(f"neg{n}", "Neg", f"switch{n}:1")
        add(f"merge{n}", "Merge", f"switch{n}", f"neg{n}")
        add(f"x{n + 1}", "Identity", f"merge{n}")
    path = tf.io.write_graph(graph, str(tmp_path), "deep.pb", as_text=False)
    tw.from_tensorflow(path, {"x0": (2,), "p": ()}, outputs=["x1"])  # which imports the modules
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + depth)
    try:
        imported = tw.from_tensorflow(path, {"x0": (2,), "p": ()})
    finally:
        sys.setrecursionlimit(limit)
    assert str(imported).count("branch(") == depth


def test_variables_are_read_in_branches_and_loops(tf, tmp_path):
    module = tf.Module()
    module.table = tf.Variable(X, name="table")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    def serve(rows):
        arms = [lambda: module.table.gather_nd(rows[:, None]), lambda: -module.table.sparse_read(rows)]
        doubled = tf.map_fn(lambda row: module.table[row] * 2, rows, fn_output_signature=tf.float32)
        return {"y": tf.switch_case(rows[0], arms) + doubled}

    tf.saved_model.save(module, tmp_path, serve)
    graph = tw.from_tensorflow(tmp_path)
    assert list(graph.weights) == ["table"]
    model = tw.compile(graph)
    for rows in (np.int32([0, 2]), np.int32([1, 1, 0])):
        assert_close(model(rows), serve(rows)["y"])


@pytest.fixture(scope="module")
def recurrent(keras, tmp_path_factory):
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 4), name="x")
    y = keras.layers.GRU(3, return_sequences=True, go_backwards=True)(keras.layers.Masking()(x))
    model = keras.Model(x, keras.layers.LSTM(2, name="last")(y))
    model.save(path := tmp_path_factory.mktemp("recurrent") / "model.keras")
    return model, path, np.stack([X, X * [[1], [0], [2]]]).astype(np.float32)


def test_the_input_of_a_recurrent_layer_is_projected_before_the_loop(recurrent):
    text = str(tw.from_tensorflow(recurrent[1]))
    products = re.findall(r"^( +)\S.* add= .* \* ", text, re.MULTILINE)
    assert sorted(map(len, products)) == [4, 4, 8, 8] and "scatter" not in text


def test_gradients_through_recurrent_layers(tf, recurrent):
    model, path, x = recurrent
    with tf.GradientTape() as tape:
        y = model(x)
    names = [weight.path for weight in model.weights]
    gradients = tw.compile(tw.grad(tw.from_tensorflow(path, {"x": x.shape}), wrt=names))(x)
    for got, want in zip(gradients, tape.gradient(y, model.weights), strict=True):
        assert_close(got, want)


def test_a_graph_whose_control_flow_was_lowered_in_freezing(tf, recurrent, tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model, _, x = recurrent
    function = tf.function(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: model(x), lambda: x[:, 0, :2]), autograph=False)
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(tf.TensorSpec([None, None, 4])))
    graph = frozen.graph.as_graph_def()
    assert {"Switch", "Enter"} <= {node.op for node in graph.node}
    compiled = tw.compile(tf.io.write_graph(graph, str(tmp_path), "frozen.pb", as_text=False), outputs=["Identity"])
    for given in (x, -x):
        assert_close(compiled(given), function(given))


def test_gradients_of_irregular_operators(tf, graph_def):
    def function(x):
        image = tf.where(x > 0, x * tf.stop_gradient(x), tf.exp(x))[None, ::-1, :, None]
        resized = tf.image.resize(image, (2, 5))[0, ..., 0]
        crop = tf.image.crop_and_resize(image, [[0.1, 0.2, 0.9, 1.2]], [0], (2, 5))[0, ..., 0]
        rows = tf.math.unsorted_segment_sum(tf.gather(resized * crop, [1, 1, 0]), [2, -1, 0], 3)
        return tf.square(tf.scatter_nd([[0], [0], [1]], rows, [2, 5]), "y")

    graph = tw.from_tensorflow(graph_def(lambda v1: function(v1.placeholder(tf.float32, X.shape, "x"))))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        y = function(x)
    assert_close(tw.compile(tw.grad(graph, wrt=["x"]))(X), tape.gradient(y, x))


def test_an_axis_that_is_fed_and_a_squeeze_of_a_dynamic_size(tf, graph_def):
    def build(v1):
        x = v1.placeholder(tf.float32, [None, 1, 4], "x")
        tf.reduce_sum(tf.squeeze(x), v1.placeholder(tf.int32, [], "axis"))

    model = tw.compile(graph_def(build))
    for x, axis in [(X, 0), (X, 1), (X[:1], 0)]:
        assert_close(model(x[:, None], np.int32(axis)), x.squeeze().sum(axis))


def test_weights_stored_as_bytes_are_worked_out_by_tensorflow(tf, graph_def):
    def weights():
        return tf.raw_ops.Dequantize(
            input=tf.constant(np.uint8([0, 9, 255]), tf.quint8), min_range=-1, max_range=2, mode="MIN_FIRST"
        )

    model = tw.compile(graph_def(lambda v1: v1.placeholder(tf.float32, [3]) * weights()))
    assert_close(model(X[:, 0]), X[:, 0] * weights())


def test_a_dilated_convolution_is_one_operator(tf, graph_def):
    def build(v1):
        x = tf.nn.convolution(
            v1.placeholder(tf.float32, [None, None, 3]), np.stack([X, X]), padding="SAME", dilations=2
        )
        tf.nn.atrous_conv2d(x[None], X.T[None, None], 3, "VALID")

    path = graph_def(build)
    assert b"SpaceToBatchND" in Path(path).read_bytes() and "SpaceToBatchND" not in str(tw.from_tensorflow(path))


def test_the_batches_of_two_keras_inputs_differ_unless_the_model_compares_them(keras, tmp_path):
    query, item = keras.Input((4,), name="query"), keras.Input((4,), name="item")
    dense = keras.layers.Dense(2)
    keras.Model([query, item], [dense(query), dense(item)]).save(tmp_path / "towers.keras")
    keras.Model([query, item], dense(query) * dense(item)).save(tmp_path / "pairs.keras")
    batches = [
        [x.shape[0] for x in tw.from_tensorflow(tmp_path / name).inputs] for name in ("towers.keras", "pairs.keras")
    ]
    assert batches == [["batch", "batch_1"], ["batch", "batch"]]


def test_a_saved_model_is_cut_inside_a_function(tf, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(X.T)
    serve = tf.function(lambda x: tf.tanh(tf.matmul(x, module.w, name="product")), [tf.TensorSpec([None, 4])])
    tf.saved_model.save(module, tmp_path, serve)
    inner = "StatefulPartitionedCall/product"
    assert_close(tw.compile(tmp_path, outputs=[inner])(X), X @ X.T)
    assert_close(tw.compile(tw.from_tensorflow(tmp_path, inputs=[inner]))(X @ X.T), serve(X))
