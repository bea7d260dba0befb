"""Non-maximum suppression, and the post-processing of SSD detectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.operators.options import add_custom_options
from tilewright.frontends.tflite.quantized import dequantized
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import FLOAT32, INDEX, INT32
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.sorting import top_k
from tilewright.operators.suppression import box_corners, kept_boxes, softly_kept_boxes
from tilewright.operators.views import Span, reshape, swap_axes, take_spans

SIDES = 4  # of a box
DEFAULT_DETECTIONS_PER_CLASS = 100


class Detections(NamedTuple):
    """Vectors with a slot for each detection that there may be."""

    boxes: Tensor  # -1 in an empty slot
    classes: Tensor
    reported_count: Tensor  # a scalar


Suppress = Callable[[Tensor, Size], Tensor]  # from scores [lists, boxes] and a limit, to the boxes kept of each list


@handles("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(call: TfliteCall) -> list[Tensor]:
    """Unlike in TensorFlow, an overlap that just reaches the threshold removes a box, in soft suppression too."""
    boxes, scores, is_soft = call[0], call[1], call.kind == "NON_MAX_SUPPRESSION_V5"
    require_rank(scores, "the scores", 1, 1)
    require_shape(boxes, [scores.size, SIDES], "the boxes")
    sigma, threshold = call.single(5) if is_soft else scalar.const(0, FLOAT32), call.single(3)
    chosen, kept_scores = softly_kept_boxes(
        box_corners(boxes), scores, call.size(2), sigma, threshold, call.single(4), is_strict=True
    )
    indices = elementwise(lambda box: scalar.cast(scalar.maximum(box, 0), INT32), chosen)
    return [indices, *([kept_scores] if is_soft else []), _filled_count(chosen)]


def _filled_count(boxes: Tensor) -> Tensor:
    return reduce(SUM, boxes, range(boxes.rank), of=lambda box: scalar.cast(box >= 0, INT32))


@handles("TFLite_Detection_PostProcess")
def detection_postprocess(call: TfliteCall) -> list[Tensor]:
    """Returns boxes, classes and scores in slots of a fixed number, where the empty ones are zero, and a count."""
    add_custom_options(call)
    call.redundant("_output_quantized", "_output_types", "_output_shapes", "_support_output_type_float_in_quantized_op")
    corners = _decoded_boxes(call)
    scores = _class_scores(call, corners.shape[0])
    max_overlap = scalar.const(call.option("nms_iou_threshold"), FLOAT32)
    # A score that equals the threshold passes, so the library gets the number just below.
    min_score = scalar.const(np.nextafter(np.float32(call.option("nms_score_threshold")), -np.inf), FLOAT32)

    def suppress(lists: Tensor, most: Size) -> Tensor:
        one_image = reshape(corners, [1, 1, *corners.shape]), reshape(lists, [1, *lists.shape])
        return reshape(kept_boxes(*one_image, most, max_overlap, min_score), [lists.shape[0], most])

    most, per_box = call.option("max_detections"), call.option("max_classes_per_detection")
    per_class = min(call.option("detections_per_class", DEFAULT_DETECTIONS_PER_CLASS), most)
    if call.option("use_regular_nms", False):
        found = _best_of_each_class(scores, suppress, per_class, most)
    else:
        found = _best_of_each_box(scores, suppress, per_box, most)

    def slots(value: Callable[..., Expr], *shape: int) -> Tensor:
        def element(_: Expr, slot: Expr, *rest: Expr) -> Expr:
            box = scalar.where(slot < found.boxes.size, scalar.cast(found.boxes[slot], INDEX), -1)
            return scalar.where(box >= 0, value(box, scalar.cast(found.classes[slot], INDEX), *rest), 0)

        return compute([1, most * per_box, *shape], element)

    return [
        slots(lambda box, _, side: corners[box, side], SIDES),
        slots(lambda _, kind: scalar.cast(kind, FLOAT32)),
        slots(lambda box, kind: scores[box, kind]),
        reshape(cast(found.reported_count, FLOAT32), [1]),
    ]


def _decoded_boxes(call: TfliteCall) -> Tensor:
    """Returns (top, left, bottom, right) of each box. An anchor is a centre and two extents, which a code adjusts."""
    codes, anchors = dequantized(call.operand(0)), dequantized(call.operand(2))
    require_rank(codes, "the box encodings", 3, 3)
    batch, count, width = codes.shape
    require(scalar.eq(batch, 1) & scalar.le(SIDES, width), "the boxes must be of one image, with four numbers each")
    require_shape(anchors, [count, SIDES], "the anchors")
    scales = [scalar.const(call.option(f"{letter}_scale"), FLOAT32) for letter in "yxhw"]

    def corner(box: Expr, side: Expr) -> Expr:
        axis, extent = side % 2, anchors[box, side % 2 + 2]
        center = codes[0, box, axis] / scalar.choose(axis, scales[:2]) * extent + anchors[box, axis]
        half = scalar.exp(codes[0, box, axis + 2] / scalar.choose(axis, scales[2:])) * 0.5 * extent
        return scalar.where(side < 2, center - half, center + half)

    return compute([count, SIDES], corner)


def _class_scores(call: TfliteCall, box_count: Size) -> Tensor:
    """Returns [boxes, classes], without the background, which is first if there is one."""
    scores, classes = dequantized(call.operand(1)), call.option("num_classes")
    require_rank(scores, "the class predictions", 3, 3)
    columns = scores.shape[2]
    require(scalar.within(columns - classes, 2), "there are {} scores for {} classes", columns, classes)
    return take_spans(reshape(scores, [box_count, columns]), {1: Span(columns - classes, classes)})


def _best_of_each_box(scores: Tensor, suppress: Suppress, per_box: int, most: int) -> Detections:
    """Fast suppression: boxes compete by their best score, whatever its class. Each then lists its best classes."""
    if per_box < 1:
        raise ModelError(f"max_classes_per_detection must be positive, but is {per_box}")
    kept = suppress(reshape(reduce(MAXIMUM, scores, [1]), [1, scores.shape[0]]), most)
    listed = scalar.minimum(per_box, scores.shape[1])
    rows = compute([most, scores.shape[1]], lambda n, kind: scalar.where(kept[0, n] >= 0, scores[kept[0, n], kind], 0))
    _, ranked = top_k(rows, listed, 1, largest=True)
    boxes = compute([most, per_box], lambda n, rank: scalar.where(rank < listed, kept[0, n], -1))
    classes = compute([most, per_box], lambda n, rank: ranked[n, scalar.minimum(rank, listed - 1)])
    return Detections(reshape(boxes, [boxes.size]), reshape(classes, [boxes.size]), _filled_count(kept))


def _best_of_each_class(scores: Tensor, suppress: Suppress, per_class: int, most: int) -> Detections:
    """Regular suppression: boxes compete within each class, and the best survivors of all classes are kept."""
    kept = suppress(swap_axes(scores, 0, 1), per_class)

    def score(kind: Expr, n: Expr) -> Expr:
        return scalar.where(kept[kind, n] >= 0, scores[kept[kind, n], kind], -math.inf)

    _, best = top_k(reshape(compute(kept.shape, score), [kept.size]), scalar.minimum(most, kept.size), 0, largest=True)
    flat = reshape(kept, [kept.size])
    boxes = elementwise(lambda position: flat[position], best)
    return Detections(boxes, elementwise(lambda position: position / per_class, best), _filled_count(boxes))
