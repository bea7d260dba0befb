"""Random operators have TensorFlow's distributions."""

import numpy as np
import pytest

import tilewright as tw

COUNT = 4000
MAX_DISTANCE = 0.05  # between the cumulative distributions of two samples, which chance exceeds once in 10,000 times


def assert_same_distribution(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    below = [np.searchsorted(np.sort(sample), want, "right") / COUNT for sample in (got, want)]
    assert np.abs(below[0] - below[1]).max() < MAX_DISTANCE


def test_distributions_match_tensorflow(tf, graph_def):
    def draws():
        logits = [[0.0, -np.inf, 1.0, 2.0]]
        return [
            tf.random.uniform([COUNT], seed=1),
            tf.random.uniform([COUNT], -3, 4, tf.int64, seed=2),
            tf.random.normal([COUNT], seed=3),
            tf.random.truncated_normal([COUNT], seed=4),
            tf.random.categorical(logits, COUNT, tf.int32, seed=5)[0],
            tf.random.shuffle(tf.range(4 * COUNT), seed=6)[:COUNT],
        ]

    path = graph_def(lambda _: [tf.identity(y, f"y{n}") for n, y in enumerate(draws())])
    ours = tw.compile(path)()
    tf.random.set_seed(0)
    for got, want in zip(ours, (y.numpy() for y in draws()), strict=True):
        assert_same_distribution(got, want)
    tf.random.set_seed(None)
    assert np.abs(ours[3]).max() < 2 and 1 not in ours[4] and len(set(ours[5])) == COUNT


@pytest.mark.parametrize("version", [1, 2])
def test_random_crops_match_tensorflow(tf, graph_def, version):
    def crop(_):
        settings = {"image_size": [40, 60, 3], "area_range": [0.1, 0.6], "max_attempts": 3, "seed": 1, "seed2": 2}
        if version == 1:
            settings |= {"bounding_boxes": np.zeros((1, 0, 4), np.float32), "use_image_if_no_bounding_boxes": True}
            begin, size, box = tf.raw_ops.SampleDistortedBoundingBox(min_object_covered=0.4, **settings)
        else:
            settings |= {"bounding_boxes": [[[0.1, 0.1, 0.5, 0.4], [0.6, 0.7, 0.9, 1]]], "aspect_ratio_range": [0.5, 3]}
            begin, size, box = tf.raw_ops.SampleDistortedBoundingBoxV2(min_object_covered=0.6, **settings)
        return tf.concat([tf.cast(begin, tf.float32), tf.cast(size, tf.float32), tf.round(box[0, 0] * 120)], 0)

    def crops():
        return tf.map_fn(crop, tf.zeros(COUNT), parallel_iterations=1)

    ours = tw.compile(graph_def(lambda _: tf.identity(crops(), "y")), outputs=["y"])()
    for got, want in zip(ours.T, tf.function(crops, autograph=False)().numpy().T, strict=True):
        assert_same_distribution(got, want)


def test_unseeded_nodes_draw_apart(tf, graph_def):
    def build(v1):
        x = v1.placeholder(tf.float32, (8,), "x")
        tf.stack([x + draw((8,)) for draw in (tf.random.uniform, tf.random.normal) * 2], name="y")

    path = graph_def(build)
    draws = np.concatenate([tw.compile(path)(np.zeros(8, np.float32)) for _ in range(2)])
    assert len(np.unique(draws, axis=0)) == 8


def test_each_trip_draws_anew_and_a_branch_draws_once(tf, graph_def):
    def twice():
        noise = tf.random.normal([4])
        return noise, -noise

    def build(v1):
        rows = tf.map_fn(lambda x: x + tf.random.normal([4]), tf.zeros([3, 4]))
        pair = tf.cond(v1.placeholder(tf.bool, [], "p"), twice, lambda: (rows[0], rows[1]))
        tf.concat([rows, pair], 0, "y")

    tf.compat.v1.disable_control_flow_v2()
    try:
        y = tw.compile(graph_def(build), outputs=["y"])(np.True_)
    finally:
        tf.compat.v1.enable_control_flow_v2()
    assert len(np.unique(y, axis=0)) == 5
    np.testing.assert_array_equal(y[3], -y[4])
