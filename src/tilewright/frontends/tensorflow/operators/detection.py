"""Non-maximum suppression."""

from __future__ import annotations

import math

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, require
from tilewright.ir.dtypes import FLOAT32, INDEX, INT32
from tilewright.ir.expr import TRUE, Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.reducer import SUM
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.sorting import top_k
from tilewright.operators.suppression import box_corners, kept_boxes, softly_kept_boxes
from tilewright.operators.views import reshape, swap_axes, unsqueeze


@handles("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in range(2, 6)))
def suppress(call: TfCall) -> list[Tensor]:
    """Gives the boxes that are kept, in version 5 their scores, and from version 4 their number."""
    boxes, scores, limit = call[0], call[1], call.size(2)
    require_rank(scores, "the scores", 1, 1)
    require_shape(boxes, (scores.size, 4), "the boxes")
    most = as_size(scalar.minimum(limit, scores.size))
    max_overlap = call.scalar(3) if len(call.inputs) > 3 else scalar.const(call.attribute("iou_threshold"), FLOAT32)
    min_score = scalar.cast(call.scalar(4) if len(call.inputs) > 4 else -math.inf, scores.dtype)
    sigma = call.scalar(5) if len(call.inputs) > 5 else scalar.const(0, FLOAT32)
    if (sigma <= 0) is TRUE:
        corners, class_scores = unsqueeze(box_corners(boxes), [0, 1]), unsqueeze(scores, [0, 1])
        kept = reshape(kept_boxes(corners, class_scores, most, max_overlap, min_score), [most])
        kept_scores = compute([most], lambda n: scalar.where(kept[n] >= 0, scores[kept[n]], 0))
    else:
        kept, kept_scores = softly_kept_boxes(box_corners(boxes), scores, most, sigma, max_overlap, min_score)
    count = reduce(SUM, kept, [0], of=lambda box: scalar.cast(box >= 0, INT32))
    length = limit if call.attribute("pad_to_max_output_size", False) else bind_size(count[()])
    positions = compute([length], lambda n: scalar.where(n < most, scalar.cast(scalar.maximum(kept[n], 0), INT32), 0))
    if call.operator == "NonMaxSuppressionV5":
        return [positions, compute([length], lambda n: scalar.where(n < most, kept_scores[n], 0)), count]
    return [positions, count] if call.operator == "NonMaxSuppressionV4" else [positions]


@handles("CombinedNonMaxSuppression")
def suppress_by_class(call: TfCall) -> list[Tensor]:
    """Gives the boxes, scores, classes and number of each image's best detections, of all that its classes keep."""
    require_rank(call[0], "the boxes", 4, 4)
    require_rank(call[1], "the scores", 3, 3)
    boxes, scores = swap_axes(call[0], 1, 2), swap_axes(call[1], 1, 2)
    (images, classes, count), box_classes = scores.shape, boxes.shape[1]
    require_shape(call[0], (images, count, box_classes, 4), "the boxes")
    message = "there are boxes for {} classes, and scores for {}"
    require(scalar.eq(box_classes, 1) | scalar.eq(box_classes, classes), message, box_classes, classes)
    per_class, length = call.size(2), call.size(3)
    if call.attribute("pad_per_class"):
        length = as_size(scalar.minimum(length, per_class * classes))
    most = as_size(scalar.minimum(per_class, count))
    kept = kept_boxes(box_corners(boxes), scores, most, call.scalar(4), call.scalar(5))
    best_classes, best_boxes = _best_of_all_classes(kept, scores, length)
    clips = call.attribute("clip_boxes")

    def side_of(image: Expr, n: Expr, side: Expr) -> Expr:
        kind = scalar.where(scalar.eq(box_classes, 1), 0, best_classes[image, n])
        value = boxes[image, kind, best_boxes[image, n], side]
        return scalar.where(best_boxes[image, n] >= 0, scalar.clamp(value, 0, 1) if clips else value, 0)

    def score_of(image: Expr, n: Expr) -> Expr:
        return scalar.where(best_boxes[image, n] >= 0, scores[image, best_classes[image, n], best_boxes[image, n]], 0)

    def class_of(image: Expr, n: Expr) -> Expr:
        return scalar.where(best_boxes[image, n] >= 0, scalar.cast(best_classes[image, n], FLOAT32), 0)

    counts = reduce(SUM, best_boxes, [1], of=lambda box: scalar.cast(box >= 0, INT32))
    return [
        compute((images, length, 4), side_of),
        compute((images, length), score_of),
        compute((images, length), class_of),
        counts,
    ]


def _best_of_all_classes(kept: Tensor, scores: Tensor, length: Size) -> tuple[Tensor, Tensor]:
    """Returns the class and the box of each image's best detections. After the last, the box is -1."""
    images, classes, most = kept.shape

    def score(image: Expr, kind: Expr, n: Expr) -> Expr:
        return scalar.where(kept[image, kind, n] >= 0, scores[image, kind, kept[image, kind, n]], -math.inf)

    found = as_size(scalar.minimum(length, classes * most))
    _, order = top_k(reshape(compute(kept.shape, score), (images, classes * most)), found, 1, largest=True)

    def place(image: Expr, n: Expr) -> list[Expr]:
        return unflatten(scalar.cast(order[image, n], INDEX), (classes, most))

    return (
        compute((images, length), lambda image, n: scalar.where(n < found, place(image, n)[0], 0)),
        compute((images, length), lambda image, n: scalar.where(n < found, kept[[image, *place(image, n)]], -1)),
    )
