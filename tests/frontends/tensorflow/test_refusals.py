"""What TensorFlow would refuse is an error here too, and what is not understood is refused by name."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.frontends.interface import Request
from tilewright.frontends.opening import source_of
from tilewright.ir.interpret import Interpreter

X = np.float32([[1, 2], [3, np.nan], [5, 6]])
BAD_INDICES = {
    "gather": (lambda tf, i: tf.gather(X, i), [0, -1]),
    "gather in batches": (lambda tf, i: tf.gather(X, i, batch_dims=1), [0, 1, 2]),
    "gather_nd": (lambda tf, i: tf.gather_nd(X, i), [-1, 0]),
    "scatter_nd": (lambda tf, i: tf.scatter_nd(i, [1.0], [3]), [[-1]]),
    "subscript": (lambda tf, i: tf.constant(X)[i], 3),
    "slice": (lambda tf, i: tf.slice(X, i, [2, 2]), [2, 0]),
    "unsorted ids": (lambda tf, i: tf.math.segment_sum(X, i), [1, 0, 1]),
    "segment": (lambda tf, i: tf.math.unsorted_segment_sum(X, i, 2), [0, 2, 1]),
    "permutation": (lambda tf, i: tf.math.invert_permutation(i), [1, 1]),
    "partition": (lambda tf, i: tf.dynamic_partition(X, i, 2)[0], [0, 2, 1]),
    "box": (lambda tf, i: tf.image.crop_and_resize(X[None, ..., None], [[0, 0, 1, 1]], i, (2, 2)), [1]),
    "mirror": (lambda tf, i: tf.pad(X, i, "REFLECT"), [[0, 0], [2, 0]]),
    "splits": (lambda tf, i: tf.RaggedTensor.from_row_splits(X, i, validate=False).to_sparse().indices, [0, 4, 3]),
    "list": (lambda tf, i: tf.TensorArray(tf.float32, 2).write(i, X).stack(), 2),
    "division": (lambda tf, i: 7 // i, 0),
    "numerics": (lambda tf, i: tf.debugging.check_numerics(tf.gather(X, i), "row"), 1),
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_bad_data_is_an_error_as_in_tensorflow(tf, graph_def, name):
    function, data = BAD_INDICES[name][0], np.int32(BAD_INDICES[name][1])
    path = graph_def(lambda v1: tf.identity(function(tf, v1.placeholder(tf.int32, data.shape, "i")), "y"))
    with pytest.raises((tf.errors.OpError, ValueError)):
        tf.function(lambda i: function(tf, i), autograph=False)(tf.constant(data))
    program = source_of(path).load(Request(outputs=["y"])).program
    with pytest.raises(tw.InputError):
        Interpreter().run(program.graph, [data])


def edited(tf, path, edit):
    graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    edit({node.name: node for node in graph.node})
    path.write_bytes(graph.SerializeToString())
    return path


@pytest.fixture
def chain(tf, graph_def, tmp_path):
    graph_def(
        lambda v1: tf.cast(tf.nn.relu(tf.identity(v1.placeholder(tf.float32, [2], "x"), "a"), "b"), tf.int32, "c")
    )
    return tmp_path / "graph.pb"


@pytest.mark.parametrize(("node", "attribute"), [("a", "novel"), ("b", "novel"), ("c", "Truncate")])
def test_an_attribute_is_refused_by_name(tf, chain, node, attribute):
    with pytest.raises(tw.UnsupportedError, match=f"'{node}'.*{attribute}=True"):
        tw.from_tensorflow(edited(tf, chain, lambda nodes: setattr(nodes[node].attr[attribute], "b", True)))


@pytest.mark.parametrize(("source", "message"), [("b", "cycle through"), ("ghost", "reads 'ghost'"), ("x:3", "'x'")])
def test_a_damaged_graph(tf, chain, source, message):
    with pytest.raises(tw.Error, match=message):
        tw.from_tensorflow(edited(tf, chain, lambda nodes: nodes["a"].input.__setitem__(0, source)), outputs=["c"])


def test_one_error_lists_the_operators_of_branches_and_loops(tf, graph_def):
    def build(v1):
        x = v1.placeholder(tf.float32, [2, 2], "x")
        x = tf.cond(x[0, 0] > 0, lambda: tf.math.digamma(x), lambda: tf.linalg.cholesky(x))
        x = tf.cond(v1.placeholder_with_default(False, []), lambda: tf.math.bessel_i0e(x), lambda: x)  # never taken
        y, _ = tf.while_loop(
            lambda y, _: y[0, 0] < 9, lambda y, unused: (tf.math.lgamma(y), tf.math.zeta(y, y)), (x, x)
        )
        tf.identity(y, "y")

    with pytest.raises(tw.UnsupportedError, match=r"supported: Cholesky \S+ \S+, Digamma \S+ \S+, Lgamma \S+ \S+$"):
        tw.from_tensorflow(graph_def(build), outputs=["y"])


def test_a_complex_output_is_refused(tf, graph_def):
    with pytest.raises(tw.UnsupportedError, match=r"'y'.*complex64"):
        tw.from_tensorflow(graph_def(lambda v1: tf.signal.rfft(v1.placeholder(tf.float32, [4]), name="y")))


def test_a_letter_whose_capital_is_two_letters_is_an_error(tf, graph_def):
    model = tw.compile(graph_def(lambda v1: tf.strings.upper(v1.placeholder(tf.string, [1]), "utf-8")))
    with pytest.raises(tw.InputError, match="not just one other letter"):
        model(np.array(["Straße"]))
