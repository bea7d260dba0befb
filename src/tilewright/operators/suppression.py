"""Non-maximum suppression of overlapping boxes."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS, bind_size, compute
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.elementwise import elementwise
from tilewright.operators.selection import true_offsets
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.sorter import Sorter
from tilewright.operators.sorting import sort_keys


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
    chosen = _choose(_corners(boxes, centered), scores, most, max_overlap, min_score)
    offsets = true_offsets(elementwise(lambda box: box >= 0, chosen))

    def element(n: Expr, column: Expr) -> Expr:
        at = unflatten(scalar.cast(offsets[n], INDEX), [images, classes, most])
        return scalar.choose(column, [at[0], at[1], scalar.cast(chosen[at], INDEX)])

    return compute([offsets.size, 3], element)


def _corners(boxes: Tensor, centered: bool) -> Tensor:
    """The two lower coordinates of each box, then the two upper."""

    def element(image: Expr, box: Expr, side: Expr) -> Expr:
        a, b = (scalar.cast(boxes[image, box, side % 2 + n], boxes.dtype.working) for n in (0, 2))
        lower, upper = (a - b / 2, a + b / 2) if centered else (scalar.minimum(a, b), scalar.maximum(a, b))
        return scalar.where(side < 2, lower, upper)

    return compute(boxes.shape, element)


def _choose(corners: Tensor, scores: Tensor, most: Size, max_overlap: Expr, min_score: Expr | None) -> Tensor:
    """For each image and class, the boxes kept, best first, and then -1."""
    images, classes, count = scores.shape
    keys = sort_keys(scores, descending=True)
    r = RoutineBuilder()
    chosen = r.result([images, classes, most], INT64)
    with r.loop(images * classes, parallel=True) as task:
        image, kind = unflatten(task, [images, classes])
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
            box = [r.let(corners[image, position, side]) for side in range(4)]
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


def _overlap_exceeds(a: Sequence[Expr], b: Sequence[Expr], limit: Expr) -> Expr:
    """Whether the intersection of two boxes is more than a share of their union."""
    height, width = (scalar.minimum(a[n + 2], b[n + 2]) - scalar.maximum(a[n], b[n]) for n in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (first + second - shared) > scalar.cast(limit, shared.dtype))
