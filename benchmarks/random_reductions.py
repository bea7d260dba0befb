"""Seeded random reductions, each a kernel of one stage, in the layouts that models give them."""

import math
import random

from tilewright.ir import scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reducer import MAXIMUM, SUM

MIN_TERMS, MAX_TERMS = 200_000, 40_000_000
MAX_ELEMENTS = 4_000_000  # of an operand
LARGE_ELEMENTS = 10_000_000  # of one that is to come from memory


def random_kernel(seed):
    """Returns a description and a kernel. The families take turns, so any run of seeds has them all."""
    rng = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    while True:
        name, compute = family(rng)
        if family is large or has_ordinary_size(compute):
            result = Buffer("t0", compute.shape, FLOAT32)
            description = f"{name} {list(compute.shape)} over {list(compute.reduce_shape)}"
            return description, Kernel(compute.operands, ((result, compute),), (result,))


def has_ordinary_size(compute):
    terms = math.prod(compute.shape + compute.reduce_shape)
    return MIN_TERMS <= terms <= MAX_TERMS and largest_tensor(compute) <= MAX_ELEMENTS


def largest_tensor(compute):
    return max(math.prod(compute.shape), *(operand.size for operand in compute.operands))


def size(rng, least, most):
    """Returns a size that is log-uniform, and as often round as not."""
    drawn = math.exp(rng.uniform(math.log(least), math.log(most)))
    step = rng.choice([1, 1, 8, 2 ** int(math.log2(drawn))])
    return max(round(drawn / step) * step, least)


def read(name, extents, indices, order, *, is_weight=False):
    """Returns a load from a new buffer, whose axes are in `order`."""
    buffer = Buffer(name, tuple(extents[n] for n in order), FLOAT32, "constant" if is_weight else "global")
    return buffer.at(*(indices[n] for n in order))


def reduction(shape, reduce_shape, body, loads, reducer=SUM):
    return Compute(tuple(load.value for load in loads), tuple(shape), body, tuple(reduce_shape), reducer)


def matmul(rng):
    short, long = size(rng, 2, 24), size(rng, 24, 8000)
    m, n = rng.choice([(short, long), (long, short), (size(rng, 24, 300), size(rng, 24, 300))])
    k = size(rng, 8, 2048)
    (i, j), (r,) = axes_of((m, n)), axes_of((k,), "r")
    left_order, right_order = rng.choice([(0, 1), (0, 1), (1, 0)]), rng.choice([(0, 1), (1, 0)])
    is_weight = rng.random() < 0.3
    a, b = read("a0", (m, k), (i, r), left_order), read("a1", (k, n), (r, j), right_order, is_weight=is_weight)
    name = f"matmul {left_order} {right_order}{' by weights' if is_weight else ''}"
    return name, reduction((m, n), (k,), a * b, (a, b))


def dense_layer(rng):
    m, n, k = size(rng, 8, 400), size(rng, 32, 1024), size(rng, 32, 1024)
    (i, j), (r,) = axes_of((m, n)), axes_of((k,), "r")
    a, b = read("a0", (m, k), (i, r), (0, 1)), read("a1", (k, n), (r, j), (0, 1), is_weight=True)
    return "dense layer", reduction((m, n), (k,), a * b, (a, b))


def matrix_vector(rng):
    batch, n, k = rng.choice([1, size(rng, 2, 64)]), size(rng, 32, 8000), size(rng, 16, 4096)
    (b, j), (r,) = axes_of((batch, n)), axes_of((k,), "r")
    order = rng.choice([(0, 1, 2), (0, 2, 1)])
    vector, matrix = read("a0", (batch, k), (b, r), (0, 1)), read("a1", (batch, k, n), (b, r, j), order)
    return f"matrix by vector {order}", reduction((batch, n), (k,), vector * matrix, (vector, matrix))


def window(rng):
    """Returns the height and width of a result, those of a window, and its stride."""
    side = rng.choice([2, 3, 3, 3, 5, 5, 7, 9])
    return size(rng, 7, 128), size(rng, 7, 200), rng.choice([side, side, side, 1]), side, rng.choice([1, 1, 1, 2])


def convolution(rng):
    height, width, rows, columns, step = window(rng)
    channels, filters = size(rng, 1, 128), size(rng, 2, 64)
    extents = (channels, height * step + rows, width * step + columns)
    input_order, result_order = rng.choice([((0, 1, 2),) * 2, ((0, 1, 2), (1, 2, 0)), ((1, 2, 0),) * 2])
    shape = [(filters, height, width)[n] for n in result_order]
    reduce_shape = [(channels, rows, columns)[n] for n in input_order]
    f, h, w = (axes_of(shape)[result_order.index(n)] for n in range(3))
    c, r, s = (axes_of(reduce_shape, "r")[input_order.index(n)] for n in range(3))
    x = read("a0", extents, (c, h * step + r, w * step + s), input_order)
    weights = read("a1", (filters, channels, rows, columns), (f, c, r, s), range(4), is_weight=True)
    name = f"convolution {input_order} to {result_order}, stride {step}"
    return name, reduction(shape, reduce_shape, x * weights, (x, weights))


def depthwise(rng):
    """A depthwise convolution or a pool, perhaps of padded data."""
    height, width, rows, columns, step = window(rng)
    channels, order = size(rng, 8, 512), rng.choice([(0, 1, 2), (1, 2, 0)])
    shape = [(channels, height, width)[n] for n in order]
    c, h, w = (axes_of(shape)[order.index(n)] for n in range(3))
    r, s = axes_of((rows, columns), "r")
    padding = rng.choice([0, 1]) if columns == 3 else 0
    extents = (channels, (height - 1) * step + rows - 2 * padding, (width - 1) * step + columns - 2 * padding)
    indices = (c, h * step + r - padding, w * step + s - padding)
    x = read("a0", extents, indices, order)
    padded = scalar.where(scalar.all_of(map(scalar.within, indices, extents)), x, 0)
    name = f"{order}, stride {step}, padding {padding}"
    if rng.random() < 0.25:
        return f"pool {name}", reduction(shape, (rows, columns), padded, (x,), rng.choice([SUM, MAXIMUM]))
    weights = read("a1", (channels, rows, columns), (c, r, s), range(3), is_weight=True)
    return f"depthwise {name}", reduction(shape, (rows, columns), padded * weights, (x, weights))


def along_an_axis(rng):
    """A sum, a maximum or a sum of squares along one of three axes."""
    shape, length = (size(rng, 2, 500), size(rng, 2, 2000)), size(rng, 4, 4000)
    order = rng.choice([(0, 1, 2), (0, 1, 2), (0, 2, 1), (2, 0, 1)])
    x = read("a0", (*shape, length), (*axes_of(shape), *axes_of((length,), "r")), order)
    name, body, reducer = rng.choice([("sum", x, SUM), ("maximum", x, MAXIMUM), ("squares", x * x, SUM)])
    return f"{name} {order}", reduction(shape, (length,), body, (x,), reducer)


def large(rng):
    """A product or a reduction that reads more than the caches hold."""
    while True:
        name, compute = rng.choice([matmul] * 10 + [matrix_vector, along_an_axis])(rng)
        if MAX_ELEMENTS < largest_tensor(compute) <= LARGE_ELEMENTS:
            return name, compute


FAMILIES = (
    matmul,
    convolution,
    depthwise,
    along_an_axis,
    matmul,
    convolution,
    depthwise,
    matrix_vector,
    dense_layer,
    large,
)
