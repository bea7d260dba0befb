"""Non-maximum suppression of overlapping boxes."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS, bind_size, compute
from tilewright.ir.dtypes import BOOL, INDEX, INT64
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.elementwise import elementwise
from tilewright.operators.selection import true_offsets
from tilewright.operators.sizes import broadcast_indices, require_rank, require_shape
from tilewright.operators.sorter import Sorter
from tilewright.operators.sorting import sort_keys
from tilewright.operators.views import unsqueeze


def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: Expr, max_overlap: Expr, min_score: Expr | None, centered: bool
) -> Tensor:
    """Rows of (image, class, box): for each image and class, the best boxes that overlap no better one too much.

    Scores are [images, classes, boxes]. A box is two opposite corners, or else a center and two extents.
    """
    require_rank(scores, "the scores", 3, 3)
    images, classes, count = scores.shape
    require_shape(boxes, [images, count, 4], "the boxes")
    most = count if limit.lo >= MAX_ELEMENTS else bind_size(scalar.clamp(limit, 0, count))
    chosen = kept_boxes(box_corners(unsqueeze(boxes, [1]), centered), scores, most, max_overlap, min_score)
    offsets = true_offsets(elementwise(lambda box: box >= 0, chosen))

    def element(n: Expr, column: Expr) -> Expr:
        at = unflatten(scalar.cast(offsets[n], INDEX), [images, classes, most])
        return scalar.choose(column, [at[0], at[1], scalar.cast(chosen[at], INDEX)])

    return compute([offsets.size, 3], element)


def box_corners(boxes: Tensor, centered: bool = False) -> Tensor:
    """The two lower coordinates of each box, then the two upper."""

    def element(*i: Expr) -> Expr:
        *box, side = i
        a, b = (scalar.cast(boxes[[*box, side % 2 + n]], boxes.dtype.working) for n in (0, 2))
        lower, upper = (a - b / 2, a + b / 2) if centered else (scalar.minimum(a, b), scalar.maximum(a, b))
        return scalar.where(side < 2, lower, upper)

    return compute(boxes.shape, element)


def kept_boxes(corners: Tensor, scores: Tensor, most: Size, max_overlap: Expr, min_score: Expr | None) -> Tensor:
    """For each image and class, the `most` boxes kept, best first, and then -1.

    Scores are [images, classes, boxes]. Corners are [images, classes, boxes, 4], or have one class that serves for all.
    """
    images, classes, count = scores.shape
    keys = sort_keys(scores, descending=True)
    r = RoutineBuilder()
    chosen = r.result([images, classes, most], INT64)
    with r.loop(images * classes, parallel=True) as task:
        image, kind = unflatten(task, [images, classes])
        (corner_class,) = broadcast_indices(corners.shape[1:2], [kind])
        candidates = Sorter(r, count, keys.dtype)
        with r.loop(count) as n, r.when(scalar.expression(min_score is None or scores[image, kind, n] > min_score)):
            candidates.append(keys[image, kind, n], n)
        candidates.sort()
        with r.loop(most) as n:
            chosen[image, kind, n] = -1
        winners = r.scratch([most, 4], corners.dtype)
        cursor, kept = r.variable(0), r.variable(0)
        with r.repeat_while((cursor.value < candidates.length.value) & (kept.value < most)):
            position = r.let(candidates.position(cursor.value))
            box = [r.let(corners[image, corner_class, position, side]) for side in range(4)]
            rival, survives = r.variable(0), r.variable(True)
            with r.repeat_while(survives.value & (rival.value < kept.value)):
                survives.set(~_overlap_exceeds(box, [winners[rival.value, side] for side in range(4)], max_overlap))
                rival.set(rival.value + 1)
            with r.when(survives.value):
                for side in range(4):
                    winners[kept.value, side] = box[side]
                chosen[image, kind, kept.value] = position
                kept.set(kept.value + 1)
            cursor.set(cursor.value + 1)
    return r.finish()[0]


def softly_kept_boxes(
    corners: Tensor,
    scores: Tensor,
    most: Size,
    sigma: Expr,
    max_overlap: Expr,
    min_score: Expr,
    *,
    is_strict: bool = False,
) -> tuple[Tensor, Tensor]:
    """Soft suppression of one list of boxes: the `most` that are kept and then -1, and their scores and then 0.

    Each box that is kept multiplies the others' scores by exp(-overlap² / (2 sigma)). Where `sigma` is not positive,
    it removes those that overlap it by more than `max_overlap` instead. If it `is_strict`, it removes those that
    overlap it by `max_overlap` or more, whatever `sigma` is.
    """
    (count,), dtype = scores.shape, corners.dtype
    sigma, min_score = scalar.cast(sigma, dtype), scalar.cast(min_score, dtype)
    r = RoutineBuilder()
    chosen, decays = r.result([most], INT64), r.result([most], dtype)
    with r.loop(most) as n:
        chosen[n], decays[n] = -1, 0
    decay, is_left = r.scratch([count], dtype), r.scratch([count], BOOL)
    with r.loop(count) as n:
        decay[n], is_left[n] = 1, scalar.cast(scores[n], dtype) > min_score
    kept, has_more = r.variable(0), r.variable(True)
    with r.repeat_while(has_more.value & (kept.value < most)):
        best, best_score = r.variable(-1), r.variable(min_score)
        with r.loop(count) as n:
            score = r.let(scalar.cast(scores[n], dtype) * decay[n])
            with r.when(is_left[n] & (score > best_score.value)):
                best.set(n)
                best_score.set(score)
        has_more.set(best.value >= 0)
        with r.when(has_more.value):
            chosen[kept.value], decays[kept.value], is_left[best.value] = best.value, decay[best.value], False
            kept.set(kept.value + 1)
            winner = [r.let(corners[best.value, side]) for side in range(4)]
            with r.loop(count) as n, r.when(is_left[n]):
                touches, share = _overlap(winner, [corners[n, side] for side in range(4)])
                overlap = r.let(scalar.where(touches, share, 0))
                decay[n] *= scalar.where(sigma > 0, scalar.exp(-0.5 / sigma * overlap * overlap), 1)
                limit = scalar.cast(max_overlap, dtype)
                is_left[n] = overlap < limit if is_strict else (sigma > 0) | (overlap <= limit)
    boxes, factors = r.finish()

    def final_score(n: Expr) -> Expr:
        decayed = scalar.cast(scores[boxes[n]], dtype) * factors[n]
        return scalar.cast(scalar.where(boxes[n] >= 0, decayed, 0), scores.dtype)

    return boxes, compute([most], final_score)


def _overlap_exceeds(a: Sequence[Expr], b: Sequence[Expr], limit: Expr) -> Expr:
    touches, share = _overlap(a, b)
    return touches & (share > scalar.cast(limit, share.dtype))


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Whether two boxes intersect, and if so, in what share of their union."""
    height, width = (scalar.minimum(a[n + 2], b[n + 2]) - scalar.maximum(a[n], b[n]) for n in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = height * width
    return (height > 0) & (width > 0), shared / (first + second - shared)
