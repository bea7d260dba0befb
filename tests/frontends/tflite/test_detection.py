import struct

import numpy as np
import pytest


@pytest.mark.parametrize("is_quantized", [False, True])
def test_post_processing(models, net, check, is_quantized):
    count, classes = 40, 3
    anchors = np.hstack([net.rng.uniform(0.3, 0.7, (count, 2)), net.rng.uniform(0.2, 0.4, (count, 2))])
    ranks = net.rng.permutation(count * (classes + 1)).reshape(1, count, -1)  # no two scores are equal
    if is_quantized:
        codes, scores = net.input((1, count, 6), models.Type(np.uint8, 0.02, 128)), models.Type(np.uint8, 1 / 256)
        operands = codes, net.input(ranks, scores), net.stored(anchors * 255, models.Type(np.uint8, 1 / 255))
    else:
        operands = net.input((1, count, 4)), net.input(np.float32(ranks / 256)), np.float32(anchors)
    options = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "nms_iou_threshold": 0.4}
    options |= {"out": [np.float32] * 4, "num_classes": classes, "max_detections": 5, "max_classes_per_detection": 1}
    for more in (
        {"nms_score_threshold": 0.1},
        {"nms_score_threshold": 0.0, "max_classes_per_detection": 2, "max_detections": 3},
        {"nms_score_threshold": 0.1, "use_regular_nms": True, "detections_per_class": 2},
        {"nms_score_threshold": 157 / 256, "use_regular_nms": True, "num_classes": classes + 1},
    ):
        net.case("TFLite_Detection_PostProcess", *operands, **options | more)
    check(net)


def test_non_max_suppression(net, check):
    boxes, scores = net.input(np.float32(net.rng.uniform(0, 4, (12, 4)))), net.input(net.rng.random(12, np.float32))
    net.case("NON_MAX_SUPPRESSION_V4", boxes, scores, 12, 0.2, 0.3, out=[np.int32] * 2)
    halves = net.input([[0.0, 0, 1, 1], [0, 0, 1, 2], [5, 5, 6, 6]]), net.input([0.9, 0.8, 0.3])
    net.case("NON_MAX_SUPPRESSION_V4", *halves, net.input(3), 0.5, 0.3, out=[np.int32] * 2)
    for sigma in (0.0, 0.1):
        net.case("NON_MAX_SUPPRESSION_V5", boxes, scores, 9, 0.3, 0.2, sigma, out=[np.int32, np.float32, np.int32])
    check(net)


def test_the_transposed_convolution_of_mediapipe(net, check):
    """The reference kernels lack it, but XNNPACK has it."""
    x = net.input((1, 4, 6, 3))
    for padding, size, shape in ((1, 2, (1, 8, 12, 5)), (1, 4, (1, 8, 12, 5)), (2, 3, (1, 9, 13, 5))):
        options = struct.pack("<3i", padding, 2, 2)
        net.case("Convolution2DTransposeBias", x, (5, size, size, 3), (5,), shape=shape, custom=options)
    check(net, kernels="XNNPACK")


def test_the_crops_of_mediapipe(models, net, tmp_path):
    """Only MediaPipe has kernels for them. The landmarks span a turned box of 10 x 5, around (12, 9)."""
    turn = np.float32([[0.8, 0.6], [-0.6, 0.8]])
    corners = np.float32([[-5, -2.5], [5, -2.5], [5, 2.5], [-5, 2.5]]) @ turn + np.float32([12, 9])
    landmarks = net.input(np.pad(corners, [(0, 1), (0, 1)], constant_values=99)[None])
    options = {"left_rotation_idx": 0, "right_rotation_idx": 1, "target_rotation_radians": 0.0, "scale_x": 1.0}
    size = {"output_width": 4, "output_height": 2}
    matrix = net.op("Landmarks2TransformMatrix", landmarks, subset_idxs=[0, 1, 2, 3], scale_y=1.0, **options, **size)
    net.case("TransformLandmarks", np.float32([[[0, 0, 7], [4, 0, 7], [4, 2, 7], [0, 2, 7]]]), matrix)
    centers = np.stack(np.meshgrid(np.arange(16), np.arange(20)), -1) + 0.5  # each pixel holds its own position
    net.case("TransformTensorBilinear", np.float32(centers[None]), matrix, **size)
    ((points, crop),) = models.interpreted_results(net.save(tmp_path), [list(net.feeds.values())])
    np.testing.assert_allclose(points[0], np.pad(corners, [(0, 0), (0, 1)], constant_values=7), atol=1e-4)
    samples = np.stack(np.meshgrid([-3.75, -1.25, 1.25, 3.75], [-1.25, 1.25]), -1) @ turn + [12, 9]
    np.testing.assert_allclose(crop[0], samples * (samples[..., :1] <= 15.5), atol=1e-4)
    assert not crop[0, 0, 3].any()
