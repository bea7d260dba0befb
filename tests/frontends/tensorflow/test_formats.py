"""Each of TensorFlow's formats gives TensorFlow's answers, under its user's names."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw

FILES = ["saved", "model.keras", "model.h5", "frozen.pb", "frozen.pbtxt"]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", FILES)
def test_every_format_matches_tensorflow(network, name, capfd):
    model = tw.compile(tw.from_tensorflow(network.folder / name))
    assert [(value.name, value.shape[1:]) for value in model.inputs] == [("photo", (20, 18, 3))]
    assert_close(model(photo=network.x), network.y)
    assert_close(model(network.x[:1]), network.y[:1])
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("name", FILES[1:])
def test_a_file_is_known_by_its_content(network, name, tmp_path):
    shutil.copy(network.folder / name, tmp_path / "download")
    assert tw.from_tensorflow(tmp_path / "download", {"photo": (3, 20, 18, 3)}).outputs[0].shape == (3, 5)


def test_no_transpose_survives_between_convolutions(network):
    text = tw.compile(network.folder / "model.keras", {"photo": (1, 20, 18, 3)}).source("graph")
    assert len(re.findall(r"add= .*\*", text)) >= 4
    assert not re.findall(r"^ +t\d+\[.*\] = [at]\d+\[[^]]*\]  for", text, re.MULTILINE)  # a stage that only moves data


@pytest.mark.parametrize("name", ["saved", "model.keras"])
def test_weights_keep_their_names_and_layouts(network, name):
    weights = tw.from_tensorflow(network.folder / name).weights
    assert weights.keys() == {weight.path for weight in network.model.weights}
    for weight in network.model.weights:
        np.testing.assert_array_equal(weights[weight.path], weight.numpy())


def test_gradients_match_tensorflow(tf, network):
    x, weights = tf.constant(network.x), network.model.trainable_weights
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = network.model(x)
    graph = tw.from_tensorflow(network.folder / "model.keras", {"photo": x.shape.as_list()})
    gradients = tw.compile(tw.grad(graph, wrt=["photo", *(weight.path for weight in weights)]))(network.x)
    for got, want in zip(gradients, tape.gradient(y, [x, *weights]), strict=True):
        assert_close(got, want)


def test_a_keras_layer_is_an_output(keras, network):
    model = tw.compile(network.folder / "model.keras", outputs=["stem", "scores"])
    stem, scores = model(network.x)
    assert_close(stem, network.model.get_layer("stem")(network.x))
    assert_close(scores, network.y)


def test_tasks_come_from_a_path(network):
    tasks = tw.tasks(network.folder / "saved/saved_model.pb", shapes={"photo:0": (1, 20, 18, 3)})
    assert {"Conv2D", "MaxPool", "MatMul"} <= {operator for task in tasks for operator in task.operators}


def test_a_second_run_imports_no_framework(network, tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    tw.compile(network.folder / "model.keras", threads=1)
    np.save(tmp_path / "x.npy", network.x)
    script = "import sys; sys.modules['tensorflow'] = None; from tilewright.api.cli.main import main; main()"
    words = ["run", network.folder / "model.keras", "--input", "x.npy", "--output", "y.npz", "--threads"]

    def run(threads):
        return subprocess.run(
            [sys.executable, "-c", script, *words, threads], cwd=tmp_path, capture_output=True, text=True
        )

    assert (cached := run("1")).returncode == 0, cached.stderr
    assert_close(np.load(tmp_path / "y.npz")["scores"], network.y)
    assert "pip install 'tilewright[tensorflow]'" in run("2").stderr


def test_the_cache_sees_new_variables(tf, tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    module = tf.Module()
    module.w = tf.Variable([0.0, 0.0])
    serve = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(module, tmp_path, serve)
    graph = (tmp_path / "saved_model.pb").read_bytes()
    for weights in ([1, 2], [3, 4]):
        module.w.assign(weights)
        tf.saved_model.save(module, tmp_path, serve)
        (tmp_path / "saved_model.pb").write_bytes(graph)
        assert tw.compile(tmp_path)(np.ones(2, np.float32)).tolist() == weights
