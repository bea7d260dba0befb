"""Whole models, as TensorFlow's converter writes them."""

import re

import numpy as np
import pytest

import tilewright as tw

IMAGES = np.random.default_rng(0).standard_normal((4, 1, 20, 18, 3), np.float32)


def classifier(tf, is_hard):
    """Has MobileNetV3's blocks, and one of attention."""
    rng = np.random.default_rng(1)

    def weights(*shape):
        return np.float32(rng.standard_normal(shape) / np.sqrt(np.prod(shape[:-1])))

    def forward(image):
        x = tf.nn.relu6(tf.nn.conv2d(image, weights(3, 3, 3, 16), 2, "SAME") + weights(16))
        for _ in range(2):
            y = tf.nn.conv2d(x, weights(1, 1, 16, 64), 1, "SAME") + weights(64)
            y = y * tf.nn.relu6(y + 3) * (1 / 6) if is_hard else tf.nn.swish(y)
            y = tf.nn.relu(tf.nn.depthwise_conv2d(y, weights(3, 3, 64, 1) * 8, [1] * 4, "SAME") + weights(64))
            y *= tf.sigmoid(tf.nn.conv2d(tf.reduce_mean(y, (1, 2), keepdims=True), weights(1, 1, 64, 64), 1, "SAME"))
            x += tf.nn.conv2d(y, weights(1, 1, 64, 16), 1, "SAME")
        tokens = tf.reshape(tf.nn.avg_pool2d(x, 2, 2, "SAME"), (1, -1, 16))
        tokens = tf.nn.softmax(tf.matmul(tokens, tokens, transpose_b=True) / 4) @ tokens
        return tf.reshape(tokens, (1, -1)) @ weights(400, 50) + weights(50)

    return tf.function(forward, autograph=False).get_concrete_function(tf.TensorSpec(IMAGES.shape[1:], name="image"))


@pytest.mark.parametrize(
    "scheme", ["int8", *(pytest.param(name, marks=pytest.mark.long) for name in ("float16", "hybrid", "int16"))]
)
def test_a_classifier(models, tmp_path, scheme):
    lite = models.tf.lite
    converter = lite.TFLiteConverter.from_concrete_functions([classifier(models.tf, is_hard=scheme != "int16")])
    converter.optimizations = [lite.Optimize.DEFAULT]
    if scheme == "float16":
        converter.target_spec.supported_types = [models.tf.float16]
    if scheme == "int16":
        converter.target_spec.supported_ops = [lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
    if is_integer := scheme.startswith("int"):
        converter.representative_dataset = lambda: ([image] for image in IMAGES)
    (path := tmp_path / "model.tflite").write_bytes(content := converter.convert())
    model = tw.compile(path)
    # One rounding of a hybrid layer's data may go either way. Floats that come from integers are exact.
    tolerance = 0 if is_integer else 2e-3 if scheme == "hybrid" else 1e-5
    for image, (want,) in zip(IMAGES, models.reference_results(content, [[image] for image in IMAGES]), strict=True):
        assert models.difference(model(image=image), want, tolerance=tolerance) is None
    if scheme == "float16":
        assert not re.findall(r"^ +t\d+\[.*\] = [at]\d+\[[^]]*\]  for", model.source("graph"), re.MULTILINE)  # a copy


@pytest.mark.long
def test_flex_operators(models, tmp_path):
    """The interpreter has no kernels for them, so TensorFlow gives the answer."""
    tf = models.tf

    @tf.function(input_signature=[tf.TensorSpec([None, 8], name="x")], autograph=False)
    def forward(x):
        def step(n, state, rows):
            state = tf.math.erf(state + x[n])
            return n + 1, state, rows.write(n, state)

        start = 0, tf.zeros(8), tf.TensorArray(tf.float32, tf.shape(x)[0])
        rows = tf.while_loop(lambda n, *_: n < tf.shape(x)[0], step, start)[2].stack()
        return tf.roll(rows, 1, 0) + tf.signal.irfft(tf.math.conj(tf.signal.rfft(x, [8])), [8])

    converter = tf.lite.TFLiteConverter.from_concrete_functions([forward.get_concrete_function()])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    converter._experimental_lower_tensor_list_ops = False
    (path := tmp_path / "model.tflite").write_bytes(content := converter.convert())
    assert b"FlexErf" in content and b"FlexTensorListSetItem" in content
    x = IMAGES.reshape(-1, 8)[:5]
    assert models.difference(tw.compile(path)(x), forward(x).numpy()) is None
