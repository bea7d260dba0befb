from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture(scope="session")
def tf():
    """Imported only by the processes that run these tests, as it takes seconds."""
    return pytest.importorskip("tensorflow", reason="needs the extra `tensorflow`")


@pytest.fixture(scope="session")
def keras(tf):
    return pytest.importorskip("keras")


@pytest.fixture(scope="session")
def network(tf, keras, tmp_path_factory):
    """A small convolutional network, as the real frameworks write it in every format."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    layers, generator = keras.layers, np.random.default_rng(0)
    photo = keras.Input((20, 18, 3), name="photo")
    y = layers.Conv2D(8, 3, 2, "same", activation="relu6", name="stem")(photo)
    y = layers.Add()(
        [y, layers.DepthwiseConv2D(3, padding="same", name="depth")(layers.BatchNormalization(name="norm")(y))]
    )
    y = layers.Conv2D(16, 3, activation="tanh", name="wide")(layers.ZeroPadding2D(((0, 1), (1, 0)))(y))
    model = keras.Model(photo, layers.Dense(5, name="scores")(layers.Flatten()(layers.MaxPool2D(3, 2, "same")(y))))
    for weight in model.weights:
        if weight.ndim == 1:
            weight.assign(generator.uniform(0.2, 1, weight.shape))

    folder = tmp_path_factory.mktemp("tensorflow")
    model.save(folder / "model.keras")
    model.save(folder / "model.h5")
    model.export(folder / "saved", verbose=False)
    function = tf.function(model).get_concrete_function(tf.TensorSpec(photo.shape, name="photo"))
    frozen = convert_variables_to_constants_v2(function).graph.as_graph_def()
    tf.io.write_graph(frozen, str(folder), "frozen.pb", as_text=False)
    tf.io.write_graph(frozen, str(folder), "frozen.pbtxt")
    x = generator.standard_normal((2, 20, 18, 3), np.float32)
    return SimpleNamespace(model=model, folder=folder, x=x, y=model(x).numpy())


@pytest.fixture
def graph_def(tf, tmp_path):
    """Writes the graph that a function of `tf.compat.v1` builds, and returns its path."""

    def write(build):
        with tf.Graph().as_default() as graph:
            build(tf.compat.v1)
        return tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)

    return write
