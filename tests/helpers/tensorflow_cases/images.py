"""Resizing, cropping, colours and non-maximum suppression."""

from functools import partial

import numpy as np

from tensorflow_cases.case import Fixed, case, f32, i32, normal, uniform

IMAGES = Fixed(normal(2, 6, 7, 2), (0, 1, 2))
GRIDS = ({}, {"align_corners": True}, {"half_pixel_centers": True})
BOXES = (uniform(14, 4) * 1.3 - 0.1) * f32([[1]] * 13 + [[0]])  # with corners in any order, and one with no area


def resizing(tf):
    raw = tf.raw_ops
    methods = [(f, grid) for f in (raw.ResizeNearestNeighbor, raw.ResizeBilinear, raw.ResizeBicubic) for grid in GRIDS]
    for function, grid in [*methods, (raw.ResizeArea, GRIDS[0]), (raw.ResizeArea, GRIDS[1])]:
        resize = partial(function, **grid)
        yield case(
            lambda x, resize=resize: [resize(images=x, size=size) for size in ((4, 10), (18, 1), (12, 14))], IMAGES
        )
    pixels = (uniform(1, 3, 4, 1) * 255).astype(np.uint8)
    for function in (raw.ResizeNearestNeighbor, raw.ResizeBilinear, raw.ResizeArea):
        yield case(lambda x, size, function=function: function(images=x, size=size), pixels, Fixed(i32([5, 3])))
    yield case(lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest"), IMAGES)


def filtering(tf):
    for method in ("bilinear", "bicubic", "lanczos3", "gaussian"):
        yield case(partial(tf.image.resize, size=(4, 9), method=method, antialias=True), IMAGES)
    for kernel in ("lanczos1", "lanczos5", "box", "mitchellcubic"):
        scale = partial(tf.raw_ops.ScaleAndTranslate, size=(5, 8), translation=(1.5, -2.0), kernel_type=kernel)
        yield case(lambda x, scale=scale: scale(images=x, scale=(0.5, 1.7), antialias=False), IMAGES)
        yield case(lambda x, factors, scale=scale: scale(images=x, scale=factors), IMAGES, Fixed(f32([0.45, 1.2])))
    boxes = f32([[0.1, 0.2, 0.8, 0.9], [-0.2, 0.5, 0.7, 1.3], [1, 1, 0, 0], [0, 0, 1, 1], [0.3, 0.1, 1, 1]])
    for method in ("bilinear", "nearest"):
        for size in ((4, 3), (1, 6)):
            crop = partial(tf.image.crop_and_resize, crop_size=size, method=method, extrapolation_value=9)
            yield case(crop, IMAGES, boxes, i32([0, 1, 1, 0, 1]))
    yield case(partial(tf.image.crop_and_resize, crop_size=(2, 2)), IMAGES, boxes[:0], i32([]))


def colors(tf):
    raw, pixels = tf.raw_ops, np.concatenate([uniform(1, 9, 3), f32([[[0, 0, 0], [0.4, 0.4, 0.4], [1, 1, 0]]])], 1)
    yield case(lambda x: [raw.RGBToHSV(images=x), raw.HSVToRGB(images=x[:, :-1])], pixels)
    yield case(lambda x: [raw.AdjustHue(images=x * 255, delta=delta) for delta in (-0.7, 0.25)], pixels)
    yield case(lambda x: [raw.AdjustSaturation(images=x, scale=scale) for scale in (0.4, 3.0)], pixels)
    yield case(lambda x, factor: raw.AdjustContrastv2(images=x, contrast_factor=factor), IMAGES, f32(1.7))


def suppression(tf):
    raw, scores = tf.raw_ops, np.round(uniform(14), 1)  # with ties

    def versions(boxes, scores, limit):
        given = {"boxes": boxes, "scores": scores, "max_output_size": limit, "iou_threshold": 0.1}
        later = [
            raw.NonMaxSuppressionV3(**given, score_threshold=0.3),
            raw.NonMaxSuppressionV4(**given, score_threshold=0.3, pad_to_max_output_size=True),
            raw.NonMaxSuppressionV5(**given, score_threshold=0.3, soft_nms_sigma=0.0),
        ]
        return raw.NonMaxSuppression(**given), raw.NonMaxSuppressionV2(**given), later

    def softly(boxes, scores, sigma, pad=False):
        given = {"boxes": boxes, "scores": scores, "max_output_size": 11, "iou_threshold": 0.2, "score_threshold": 0.15}
        return raw.NonMaxSuppressionV5(**given, soft_nms_sigma=sigma, pad_to_max_output_size=pad)

    yield case(versions, BOXES, scores, i32(20))
    yield case(lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 3), BOXES, scores)
    yield case(lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 3), BOXES[:0], scores[:0])
    for sigma in f32([0, 0.05, 0.5]):
        yield case(partial(softly, pad=bool(sigma > 0.1)), BOXES, uniform(14), sigma)
    combined = partial(tf.image.combined_non_max_suppression, iou_threshold=0.1, score_threshold=0.3)
    shared, own = np.stack([BOXES, BOXES[::-1]])[:, :, None], uniform(2, 14, 3, 4)
    yield case(partial(combined, max_output_size_per_class=2, max_total_size=8), shared, uniform(2, 14, 3))
    options = {"max_output_size_per_class": 9, "max_total_size": 40, "pad_per_class": True, "clip_boxes": False}
    yield case(partial(combined, **options), own * 2, uniform(2, 14, 3))


FAMILIES = [resizing, filtering, colors, suppression]
