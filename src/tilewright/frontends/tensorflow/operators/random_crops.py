"""The random crop that image classifiers are trained with. All of its attempts are made at once."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.operators.random import key_of
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM
from tilewright.operators import random
from tilewright.operators.reduction import arg_extremum, reduce_over
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import reshape

_ASPECT, _HEIGHT, _TOP, _LEFT = _DRAWS = range(4)  # what each attempt draws


@handles("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2")
def sample_crop(call: TfCall) -> list[Tensor]:
    """Gives the first attempt that covers enough of some box, or else the whole image."""
    height, width, _ = (scalar.cast(size, FLOAT32) for size in call.indices(0))
    least_share = call.scalar(2) if len(call.inputs) > 2 else call.attribute("min_object_covered")
    boxes = _boxes(call)
    crops = _attempts(call, height, width)

    def covers(at: list[Expr]) -> Expr:
        attempt, box = at
        top, left, bottom, right = (
            scalar.floor(boxes[box, side] * (width if side % 2 else height)) for side in range(4)
        )
        y, x, rows, columns = (crops[attempt, n] for n in range(4))
        shared_rows = scalar.maximum(scalar.minimum(bottom, y + rows) - scalar.maximum(top, y), 0)
        shared_columns = scalar.maximum(scalar.minimum(right, x + columns) - scalar.maximum(left, x), 0)
        area = (bottom - top) * (right - left)
        return (rows > 0) & (area >= 1) & (shared_rows * shared_columns / area >= least_share)

    succeeds = reduce_over(MAXIMUM, (crops.shape[0], boxes.shape[0]), [1], keep=False, value=covers)
    first = arg_extremum(MAXIMUM, succeeds, 0)[()]
    whole = (0, 0, height, width)
    y, x, rows, columns = (scalar.where(succeeds[first], crops[first, n], whole[n]) for n in range(4))
    zero, dtype = scalar.const(0, FLOAT32), call[0].dtype
    corners = [y / height, x / width, (y + rows) / height, (x + columns) / width]
    return [
        compute([3], lambda n: scalar.cast(scalar.choose(n, [y, x, zero]), dtype)),
        compute([3], lambda n: scalar.cast(scalar.choose(n, [rows, columns, zero - 1]), dtype)),
        compute([1, 1, 4], lambda *i: scalar.choose(i[-1], corners)),
    ]


def _boxes(call: TfCall) -> Tensor:
    require_rank(given := call[1], "the boxes", 3, 3)
    require_shape(given, (*given.shape[:2], 4), "the boxes")
    boxes = reshape(given, (count := given.shape[0] * given.shape[1], 4))
    require(scalar.lt(0, count) | call.attribute("use_image_if_no_bounding_boxes"), "there are no boxes to cover")

    def side_of(box: Expr, side: Expr) -> Expr:
        return scalar.where(box < count, boxes[box, side], scalar.cast(side >= 2, FLOAT32))

    return compute((scalar.maximum(count, 1), 4), side_of)


def _attempts(call: TfCall, height: Expr, width: Expr) -> Tensor:
    """Returns the top, left, height and width of each attempt. The height is 0 if no crop has the aspect it drew."""
    narrowest, widest = call.attribute("aspect_ratio_range")
    least_area, most_area = (height * width * share for share in call.attribute("area_range"))
    draws = random.uniform((call.attribute("max_attempts"), len(_DRAWS)), FLOAT32, key_of(call))

    def element(attempt: Expr, n: Expr) -> Expr:
        aspect = draws[attempt, _ASPECT] * (widest - narrowest) + narrowest

        def width_for(rows: Expr) -> Expr:
            return scalar.round_even(rows * aspect)

        def below(limit: Expr, draw: int) -> Expr:
            return scalar.floor(draws[attempt, draw] * limit)

        least, most = (scalar.round_even(scalar.sqrt(area / aspect)) for area in (least_area, most_area))
        most = scalar.minimum(scalar.minimum(most, scalar.floor((width + 0.5) / aspect)), height)
        least = scalar.minimum(least, most)
        rows = least + below(most - least + 1, _HEIGHT)
        rows += scalar.cast(rows * width_for(rows) < least_area, FLOAT32)  # as rounding may have left the range
        rows -= scalar.cast(rows * width_for(rows) > most_area, FLOAT32)
        columns = width_for(rows)
        has_area = (rows * columns >= least_area) & (rows * columns <= most_area)
        fits = has_area & (rows <= height) & (columns <= width) & (columns > 0)
        return scalar.choose(
            n, [below(height - rows, _TOP), below(width - columns, _LEFT), scalar.where(fits, rows, 0), columns]
        )

    return compute((draws.shape[0], 4), element)
