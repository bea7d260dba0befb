"""Signatures, cuts and Keras models, and what is refused."""

import shutil

import numpy as np
import pytest

import tilewright as tw

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


@pytest.fixture(scope="module")
def two_signatures(tf, tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("signatures"), tf.Module()
    module.w = tf.Variable(X.T, name="w")
    rows = tf.TensorSpec([None, 4])

    @tf.function(input_signature=[rows, tf.TensorSpec([None, 4], name="Also")])
    def compare(z, a):
        return {"gap": z - 2 * a, "both": tf.concat([z, a], 1) * 3}

    @tf.function(input_signature=[rows])
    def project(x):
        return {"y": tf.cond(tf.reduce_sum(x) > 0, lambda: x @ module.w, lambda: tf.tanh(x @ module.w))}

    tf.saved_model.save(module, folder, {"compare": compare, "project": project})
    return folder


def test_a_signature_is_chosen(two_signatures):
    with pytest.raises(tw.InputError, match=r"\['compare', 'project'\]"):
        tw.from_tensorflow(two_signatures)
    compare = tw.compile(tw.from_tensorflow(two_signatures, signature="compare", outputs=["gap", "both"]))
    gap, both = compare(z=X, Also=X[::-1])
    assert_close(gap, X - 2 * X[::-1])
    assert_close(both, np.hstack([X, X[::-1]]) * 3)
    project = tw.compile(tw.from_tensorflow(two_signatures, signature="project"))
    assert_close(project(x=abs(X)), abs(X) @ X.T)
    assert_close(project(x=-abs(X)), np.tanh(-abs(X) @ X.T))


def test_a_saved_model_of_tensorflow_1(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, a = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.float32, [None, 3])
        y = x @ v1.get_variable("w", initializer=X.T, use_resource=False) - a
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"rows": x, "offset": a}, {"z": y, "twice": 2 * y})
    model = tw.compile(tmp_path / "old", outputs=["z", "twice"])
    z, twice = model(rows=X, offset=X[:, :3])
    assert_close(z, X @ X.T - X[:, :3])
    assert_close(twice, 2 * z)


def test_a_graph_is_cut_past_operators_that_are_missing(tf, graph_def):
    def build(v1):
        raw = v1.placeholder(tf.float32, [4, 4], "raw")
        middle = tf.identity(tf.math.digamma(tf.linalg.cholesky(raw)), "middle")
        tf.math.lgamma(tf.nn.relu(middle - X[0], "features"), "final")

    path = graph_def(build)
    with pytest.raises(tw.UnsupportedError, match=r"graph\.pb: .*Cholesky.*Digamma.*Lgamma \(node 'final'\)"):
        tw.from_tensorflow(path)
    model = tw.compile(tw.from_tensorflow(path, inputs=["middle:0"], outputs=["features"]))
    assert_close(model(middle=X.T @ X), np.maximum(X.T @ X - X[0], 0))
    with pytest.raises(tw.InputError, match=r"depend on \['raw'\]"):
        tw.from_tensorflow(path, inputs=["final"], outputs=["features"])
    with pytest.raises(tw.InputError, match="no tensor named 'ghost'"):
        tw.from_tensorflow(path, outputs=["ghost"])


def test_an_input_of_unknown_rank_needs_a_shape(tf, graph_def):
    path = graph_def(lambda v1: tf.nn.softmax(v1.placeholder(tf.float32, name="x")))
    with pytest.raises(tw.InputError, match="no shape for its input 'x'"):
        tw.compile(path)
    assert_close(tw.compile(path, {"x": ("n", 4)})(X), tf.nn.softmax(X))


def test_a_placeholder_with_a_default_is_an_input_only_if_named(tf, graph_def):
    def build(v1):
        tf.multiply(v1.placeholder(tf.float32, [3, 4], "x"), v1.placeholder_with_default(2.0, [], "gain"))

    path = graph_def(build)
    assert_close(tw.compile(path)(X), 2 * X)
    assert_close(tw.compile(tw.from_tensorflow(path, inputs=["gain", "x"]))(np.float32(3), X), 3 * X)


def test_a_keras_model_for_text(keras, tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    words, extra = keras.Input((None,), dtype="int32", name="words"), keras.Input((4,), name="extra")
    y = layers.Embedding(11, 8)(words)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(2, 4)(y, y, use_causal_mask=True))
    state = layers.LSTM(4)(layers.Dropout(0.5)(layers.Conv1D(6, 2, activation="gelu")(y)))
    original = keras.Model({"words": words, "extra": extra}, {"state": state, "mixed": state * extra})
    original.save(tmp_path / "text.keras")
    model = tw.compile(tmp_path / "text.keras")
    feeds = {"words": np.random.default_rng(0).integers(0, 11, (3, 6), np.int32), "extra": X}
    want = original(feeds)
    assert {value.name for value in model.outputs} == want.keys()
    for value, got in zip(model.outputs, model.run(feeds), strict=True):
        assert_close(got, want[value.name])


def test_sizes_stay_symbols_through_int32_arithmetic(tf, tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None, None, 4])])
    def serve(x):
        batch, length, _ = tf.unstack(tf.shape(x))
        positions = tf.cast(tf.range(length), tf.float32)[:, None]
        return {"rows": tf.reshape(x + positions, [batch * length, 4]), "size": tf.shape(x)[1] * 2 + 1}

    tf.saved_model.save(tf.Module(), tmp_path, serve)
    model, x = tw.compile(tmp_path, {"x": ("n", "m", 4)}), np.stack([X, -X])
    assert model.outputs[0].shape in [("n * m", 4), ("m * n", 4)]
    rows, size = model(x)
    assert_close(rows, serve(x)["rows"])
    assert size == 7 and size.dtype == np.int32


def test_a_grouped_convolution_which_keras_leaves_to_xla(keras, tmp_path):
    keras.utils.set_random_seed(0)
    original, x = keras.Sequential([keras.Input((3, 4)), keras.layers.Conv1D(6, 2, groups=2)]), X[None]
    original.save(tmp_path / "grouped.keras")
    assert_close(tw.compile(tmp_path / "grouped.keras")(x), original(x))


def test_a_layer_that_gives_two_outputs_takes_no_other_layers_name(keras, tmp_path):
    keras.utils.set_random_seed(0)
    x, shared, other = keras.Input((4,)), keras.layers.Dense(4, name="dense"), keras.layers.Dense(2, name="dense_1")
    original = keras.Model(x, [y := shared(x), shared(y), other(x)])
    original.save(tmp_path / "shared.keras")
    model = tw.compile(tmp_path / "shared.keras")
    assert [value.name for value in model.outputs] == ["dense", "dense_2", "dense_1"]
    for got, want in zip(model(X), original(X), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", ["lambda.keras", "lambda.h5"])
def test_python_code_in_a_keras_file_is_not_run(keras, tmp_path, name):
    x = keras.Input((4,))
    keras.Model(x, keras.layers.Lambda(lambda x: x + 1)(x)).save(tmp_path / name)
    with pytest.raises(tw.ModelError, match=r"safe mode.*model\.export"):
        tw.from_tensorflow(tmp_path / name)


def test_a_model_with_custom_layers_is_never_cached(keras, tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)

    class Scale(keras.layers.Layer):
        factor = 2

        def call(self, x):
            return x * self.factor

    keras.Sequential([keras.Input((4,)), Scale()]).save(tmp_path / "custom.keras")
    with keras.saving.custom_object_scope({"Scale": Scale}):
        for Scale.factor in (2, 3):
            assert_close(tw.compile(tmp_path / "custom.keras")(X), X * Scale.factor)


def test_a_model_that_keeps_state_is_refused(tf, tmp_path):
    module = tf.Module()
    module.total = tf.Variable(0.0)
    tf.saved_model.save(module, tmp_path, tf.function(lambda x: module.total.assign_add(x) + 0, [tf.TensorSpec([])]))
    with pytest.raises(tw.UnsupportedError, match="AssignAddVariableOp"):
        tw.compile(tmp_path)


def test_weights_alone_are_explained(tf, network, tmp_path):
    network.model.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(tw.ModelError, match=r"m\.weights\.h5 is .*Keras weights file.*load_weights"):
        tw.compile(tmp_path / "m.weights.h5")
    prefix = tf.train.Checkpoint(w=tf.Variable(1.0)).save(tmp_path / "run/ckpt")
    for path in (prefix, f"{prefix}.index", f"{prefix}.data-00000-of-00001", tmp_path / "run"):
        with pytest.raises(tw.ModelError, match=r"TensorFlow checkpoint.*SavedModel"):
            tw.compile(path)


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "frozen.pb", "saved/saved_model.pb"])
def test_a_file_cut_short(network, tmp_path, name):
    path = shutil.copytree(network.folder, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(tw.ModelError, match=path.name):
        tw.from_tensorflow(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"photo": (1, 3, 20, 18)}}, "was saved with the shape"),
        ({"shapes": {"image": (1, 20, 18, 3)}}, r"inputs are \['photo'\]"),
        ({"signature": "serve"}, "no signatures"),
        ({"inputs": [0]}, "list of names"),
    ],
)
def test_a_wrong_option(network, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.from_tensorflow(network.folder / "frozen.pb", **options)
