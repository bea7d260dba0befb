"""MediaPipe's custom operators: a transposed convolution, and the crops of its face mesh with attention.

A crop is a 4 x 4 matrix, whose first two rows take (x, y, z, 1) in the crop to x and y in the image.
"""

from __future__ import annotations

import struct

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.operators.convolution import transposed
from tilewright.frontends.tflite.operators.options import add_custom_options
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant
from tilewright.ir.dtypes import FLOAT32, INT64
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM
from tilewright.operators.arithmetic import atan2
from tilewright.operators.gathering import gather
from tilewright.operators.interpolation import LINEAR, Taps, blend, is_inside
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import reshape
from tilewright.operators.windows import Window

MATRIX_SHAPE = (1, 4, 4)
SHIFT_COLUMN = 3
_CONVOLUTION_OPTIONS = struct.Struct("<3i")  # the padding, and the strides along the width and the height
_SAME, _VALID = 1, 2


@handles("Convolution2DTransposeBias")
def transposed_convolution(call: TfliteCall) -> Tensor:
    x, weights, options = call.operand(0), call.operand(1), call.operator.custom_options
    if len(options) < _CONVOLUTION_OPTIONS.size or any(options[_CONVOLUTION_OPTIONS.size :]):
        raise ModelError(f"its options must be a padding and two strides, but are the bytes {list(options)}")
    padding, *strides = _CONVOLUTION_OPTIONS.unpack_from(options)
    if padding not in (_SAME, _VALID):
        raise ModelError(f"the padding cannot be {padding}")

    def window(length: Size, size: Size, stride: int) -> Window:
        cut = scalar.maximum(size - 1 - (length - 1) % stride, 0) if padding == _SAME else 0
        return Window(size, stride, before=as_size(cut // 2), after=as_size(cut - cut // 2))

    require_rank(x.tensor, "the data", 4, 4)
    windows = list(map(window, x.tensor.shape[1:3], weights.tensor.shape[1:3], strides[::-1]))
    return transposed(windows)(x, weights, call[2], call.result)


@handles("Landmarks2TransformMatrix")
def crop_around_landmarks(call: TfliteCall) -> Tensor:
    """The crop is turned so that two landmarks lie at a given angle, and is a multiple of a subset's bounding box."""
    add_custom_options(call)
    require_rank(call[0], "the landmarks", 3, 3)
    points = reshape(call[0], call[0].shape[1:])
    ends = gather(points, constant([call.option("left_rotation_idx"), call.option("right_rotation_idx")], INT64), 0)
    subset = gather(points, constant(call.option("subset_idxs"), INT64), 0)
    target = call.option("target_rotation_radians")
    angle = compute((), lambda: target - atan2(ends[1, 1] - ends[0, 1], ends[1, 0] - ends[0, 0]))[()]
    cos, sin = scalar.unary("cos", angle), scalar.unary("sin", angle)
    turn = [[cos, -sin], [sin, cos]]

    def turned(n: Expr, axis: Expr) -> Expr:
        return scalar.choose(axis, [row[0] * subset[n, 0] + row[1] * subset[n, 1] for row in turn])

    upright = compute([subset.shape[0], 2], turned)
    low, high = reduce(MINIMUM, upright, [0]), reduce(MAXIMUM, upright, [0])
    sizes = [call.option("output_width"), call.option("output_height")]
    factors = [call.option("scale_x"), call.option("scale_y")]
    steps = [(high[axis] - low[axis]) * factors[axis] / sizes[axis] for axis in range(2)]
    origin = [(low[axis] + high[axis] - steps[axis] * sizes[axis]) / 2 for axis in range(2)]
    entries = [scalar.const(row == column, FLOAT32) for row in range(4) for column in range(4)]
    for row, (a, b) in enumerate(zip(*turn, strict=True)):  # the transpose turns back
        entries[4 * row : 4 * row + 2] = a * steps[0], b * steps[1]
        entries[4 * row + SHIFT_COLUMN] = a * origin[0] + b * origin[1]
    return compute(MATRIX_SHAPE, lambda _, row, column: scalar.choose(4 * row + column, entries))


def _in_image(matrix: Tensor, axis: Size, x: Expr, y: Expr) -> Expr:
    return matrix[0, axis, 0] * x + matrix[0, axis, 1] * y + matrix[0, axis, SHIFT_COLUMN]


@handles("TransformTensorBilinear")
def sample_crop(call: TfliteCall) -> Tensor:
    """A pixel whose centre falls outside those of the image is zero."""
    add_custom_options(call)
    image, matrix, size = call[0], call[1], (call.option("output_height"), call.option("output_width"))
    require_shape(image, [1, *image.shape[1:4]], "the image")
    require_shape(matrix, MATRIX_SHAPE, "the matrix")

    def sampled(axis: int, length: Size) -> tuple[Tensor, Taps]:
        def point(i: Expr, j: Expr) -> Expr:
            return _in_image(matrix, axis, scalar.cast(j, FLOAT32) + 0.5, scalar.cast(i, FLOAT32) + 0.5) - 0.5

        points = compute(size, point)
        inside = compute(size, lambda i, j: is_inside(points[i, j], length))
        return inside, Taps.tabulate((*size, 2), length, FLOAT32, lambda i, j, tap: LINEAR.tap(points[i, j], tap))

    (has_row, rows), (has_column, columns) = sampled(1, image.shape[1]), sampled(0, image.shape[2])

    def element(_: Expr, i: Expr, j: Expr, channel: Expr) -> Expr:
        value = blend(lambda row, column: image[0, row, column, channel], [rows.at(i, j), columns.at(i, j)])
        return scalar.where(has_row[i, j] & has_column[i, j], value, 0)

    return compute((1, *size, image.shape[3]), element)


@handles("TransformLandmarks")
def landmarks_in_image(call: TfliteCall) -> Tensor:
    """A third coordinate stays as it is."""
    add_custom_options(call)
    points, matrix = call[0], call[1]
    require_shape(points, [1, *points.shape[1:3]], "the landmarks")
    require_shape(matrix, MATRIX_SHAPE, "the matrix")
    if points.shape[2] not in (2, 3):
        raise ModelError(f"a landmark must have 2 or 3 coordinates, but has {points.shape[2]}")

    def element(_: Expr, n: Expr, axis: Expr) -> Expr:
        return scalar.where(axis < 2, _in_image(matrix, axis, points[0, n, 0], points[0, n, 1]), points[0, n, axis])

    return compute(points.shape, element)
