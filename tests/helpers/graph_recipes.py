"""The steps by which a random graph grows. Each builds on one value, and may propose something invalid."""

import math

import numpy as np
from graph_grower import MAX_ELEMENTS, Grower, RejectedError
from onnx import helper

ONE = (1, 1)
FLOATS = ["float32"] * 6 + ["float64", "float16"]
DTYPES = [*FLOATS, "float32", "int32", "int64", "int8", "uint8", "bool"]
RECIPES = {}


def recipe(weight):
    return lambda step: RECIPES.setdefault(step, weight) and step


class RandomGraph(Grower):
    def __init__(self, rng, outer=None):
        super().__init__(rng, outer)
        self.depth = outer.depth + 1 if outer else 0
        self.reachable = outer.reachable + outer.results if outer else []

    def start(self):
        """Adds an input: of small odd sizes, or like an image, a run of tokens or a matrix."""
        pick = self.rng.choice
        small = [pick([0, *[1, 2, 3, 4, 5, 6, 7, 8, 17] * 4]) for _ in range(self.rng.randint(0, 5))]
        image = [pick([1, 1, 2]), pick([3, 8, 16, 24, 32, 35, 64]), pick([7, 14, 19, 28, 40]), pick([5, 14, 23, 32])]
        tokens = [pick([1, 2, 3]), pick([1, 13, 50, 128, 197]), pick([24, 48, 64, 100, 192])]
        matrix = [pick([1, 31, 128, 515]), pick([1, 33, 96, 257])]
        sizes = pick([small] * 5 + [image, image, tokens, matrix])
        openness = pick([0, 0, 0.5])
        shape = [(n, pick([1, n + 1, n // 2, n + 3]) if self.chance(openness) else n) for n in sizes]
        if sizes is image:
            shape[1] = fixed(sizes[1])
        self.reachable.append(self.operand(shape, pick(DTYPES) if self.chance(0.3) else "float32", fed=0.95))

    def grow(self, count):
        """Takes steps until there are `count` nodes, or it seems that there cannot be."""
        for _ in range(20 * count):
            before = len(self.nodes), len(self.results)
            if before[0] >= count:
                return
            (step,) = self.rng.choices(list(RECIPES), list(RECIPES.values()))
            known = self.reachable + self.results
            try:
                step(self, known[-1] if self.chance(0.75) else self.rng.choice(known))
                need(len(self.nodes) <= count)
            except RejectedError:
                del self.nodes[before[0] :], self.results[before[1] :]

    def chance(self, probability):
        return self.rng.random() < probability

    def axis(self, x):
        need(x.rank)
        return self.rng.randrange(-x.rank, x.rank)

    def axes(self, x):
        need(x.rank)
        chosen = self.rng.sample(range(x.rank), self.rng.randint(1, x.rank) if self.chance(0.5) else 1)
        return [axis - x.rank * self.chance(0.3) for axis in chosen]

    def operand(self, shape, dtype, scale=1.0, least=None, fed=0.3):
        """New random values, fed or stored."""
        shapes = [[size[run] for size in shape] for run in range(2)]
        need(max(map(math.prod, shapes)) <= MAX_ELEMENTS)
        numbers, kind = np.random.default_rng(self.rng.getrandbits(32)), np.dtype(dtype).kind
        is_uniform = self.chance(0.05)

        def draw(sizes):
            x = np.broadcast_to(numbers.standard_normal(() if is_uniform else sizes), sizes)
            x = x * (scale if kind == "f" else 4)
            x = np.abs(x) + (least or 0) if least or kind == "u" else x
            return np.array(x > 0 if kind == "b" else x, dtype)

        return (
            self.fed([*map(draw, shapes)])
            if shapes[0] != shapes[1] or self.chance(fed)
            else self.stored(draw(shapes[0]))
        )

    def partner(self, x, dtype=None):
        """A value that broadcasts with `x`: often one that the graph has already."""
        dtype = dtype or x.dtype
        known = [y for y in self.reachable + self.results if y.dtype == dtype and _broadcast(x, y)]
        if known and self.chance(0.5):
            return self.rng.choice(known)
        shape = [self.rng.choice([ONE, fixed(3) if size == ONE else size, size]) for size in x.shape]
        return self.operand(shape[self.rng.choice([0, self.rng.randint(0, x.rank)]) :], dtype)

    def integers(self, *runs, fed=0.1):
        """Sizes or positions, the same in each run unless two lists are given."""
        runs = [np.array(runs[0], np.int64), np.array(runs[-1], np.int64)]
        return self.fed(runs) if not np.array_equal(*runs) or self.chance(fed) else self.stored(runs[0])

    def view(self, operator, *operands, **attributes):
        return self.add(operator, *operands, exact=True, **attributes)

    def scalar(self, number, like):
        return self.stored(np.array(number, like.dtype))


def need(condition):
    if not condition:
        raise RejectedError


def fixed(*sizes):
    return (sizes[0], sizes[0]) if len(sizes) == 1 else [fixed(size) for size in sizes]


def known(size):
    need(size[0] == size[1])
    return size[0]


def need_floats(x, ranks=range(7)):
    """ONNX Runtime is unreliable where its heavier operators meet an empty tensor."""
    need(x.dtype.kind == "f" and x.rank in ranks and all(run.size for run in x.runs))


def _broadcast(x, y):
    return x.shape[x.rank - min(x.rank, y.rank) :] == y.shape[y.rank - min(x.rank, y.rank) :] and x.rank * y.rank


def _divisor(g, n):
    return g.rng.choice([d for d in range(1, n + 1) if n % d == 0] or [1])


@recipe(8)
def unary(g, x):
    exact = ["Relu", "Neg", "Abs", "Identity", "Not", *(["Floor", "Ceil", "Round", "Sign"] if x.is_exact else [])]
    smooth = ["Tanh", "Sigmoid", "Erf", "Exp", "Softplus", "LeakyRelu", "HardSwish", "Elu", "Gelu", "Sin", "Softsign"]
    operator = g.rng.choice(exact + smooth + ["Relu"] * 4)
    g.add(operator, x, exact=operator in exact)


@recipe(2)
def of_positive(g, x):
    need(x.dtype.kind == "f")
    g.add(g.rng.choice(["Sqrt", "Log", "Reciprocal"]), g.add("Add", g.view("Abs", x), g.scalar(0.5, x)))


@recipe(2)
def clip(g, x):
    g.view("Clip", x, g.scalar(0, x) if g.chance(0.8) else None, g.scalar(g.rng.choice([1, 6]), x))


@recipe(12)
def binary(g, x):
    operator = g.rng.choice(["And", "Or", "Xor"] if x.dtype == bool else ["Add", "Add", "Sub", "Mul", "Min", "Max"])
    g.add(operator, *g.rng.sample([x, g.partner(x)], 2), exact=operator in ("Min", "Max"))


@recipe(2)
def divide(g, x):
    divisor = g.operand([g.rng.choice([size, ONE]) for size in x.shape], x.dtype, least=1)
    g.add("Mod" if x.dtype.kind != "f" and g.chance(0.5) else "Div", x, divisor)


@recipe(3)
def where(g, x):
    y = g.partner(x)
    if x.is_exact and y.is_exact:
        condition = g.view(g.rng.choice(["Less", "GreaterOrEqual", "Equal"]), x, y)
    else:
        condition = g.partner(x, "bool")
    g.view("Where", condition, *g.rng.sample([x, y], 2))


@recipe(3)
def cast(g, x):
    dtype = np.dtype(g.rng.choice(DTYPES if x.is_exact else FLOATS))
    if x.dtype.kind == "f" and dtype.kind in "iu":  # which is undefined out of range
        least = 0 if dtype.kind == "u" else -127
        need(all(least <= run.min(initial=0) and run.max(initial=0) <= 127 for run in x.runs))
    # The compiler may keep half-precision values wider between nodes, as ONNX Runtime does.
    g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype), exact=dtype != np.float16)


@recipe(5)
def reshape(g, x):
    at = g.rng.randint(0, x.rank)
    span = x.shape[at : at + g.rng.randint(0, 3)]
    counts = [math.prod(size[run] for size in span) for run in range(2)]
    factor = _divisor(g, math.gcd(*counts))
    middle = g.rng.sample([fixed(factor), tuple(count // factor for count in counts)], 2)
    shape = x.shape[:at] + (middle if g.chance(0.6) else [tuple(counts)]) + x.shape[at + len(span) :]
    sizes = [0 if axis < at and a != b else a if a == b else -1 for axis, (a, b) in enumerate(shape)]
    if sizes.count(-1) > 1 or g.chance(0.05):
        g.view("Reshape", x, g.integers(*zip(*shape, strict=True)), allowzero=1)
    else:
        g.view("Reshape", x, sizes)


@recipe(2)
def reshape_by_arithmetic(g, x):
    size = g.view("Gather", g.view("Shape", x), [g.axis(x)])
    need(all(run.size for run in x.runs))
    g.view("Reshape", x, g.view("Concat", *g.rng.sample([size, [-1]], 2), axis=0))


@recipe(1)
def flatten(g, x):
    g.view("Flatten", x, axis=g.rng.randint(0, x.rank))


@recipe(6)
def transpose(g, x):
    need(x.rank > 1)
    g.view("Transpose", x, perm=g.rng.sample(range(x.rank), x.rank))


@recipe(5)
def slice_(g, x):
    axes, spans = g.axes(x), []
    for axis in axes:
        n, step = max(x.shape[axis]), g.rng.choice([1, 1, 1, 2, 3, -1, -2])
        low, high = g.rng.choice([0, 1, n // 3, -n - 2, -3]), g.rng.choice([n, n - 1, -1, 2**62, n // 2 + 1])
        spans.append((low, high, step) if step > 0 else (high, low, step))
    starts, stops, steps = map(list, zip(*spans, strict=True))
    g.view("Slice", x, g.integers(starts), g.integers(stops), axes, steps)


@recipe(4)
def concat(g, x):
    axis, parts = g.axis(x), [x]
    for _ in range(g.rng.randint(1, 3)):
        shape = x.shape
        shape[axis] = fixed(g.rng.choice([0, 1, 2, 5, 16]))
        alike = [y for y in g.reachable + g.results if (y.dtype, y.shape) == (x.dtype, x.shape)]
        parts.append(g.rng.choice(alike) if g.chance(0.6) else g.operand(shape, x.dtype))
    g.view("Concat", *g.rng.sample(parts, len(parts)), axis=axis)


@recipe(3)
def split(g, x):
    axis, count = g.axis(x), g.rng.randint(2, 3)
    if g.chance(0.4):
        g.view("Split", x, axis=axis, num_outputs=count, outputs=count)
    else:
        cuts = sorted(g.rng.randint(0, min(x.shape[axis])) for _ in range(count - 1))
        g.view("Split", x, g.integers(*(np.diff([0, *cuts, n]) for n in x.shape[axis])), axis=axis, outputs=count)


@recipe(3)
def pad(g, x):
    mode, axes = g.rng.choice(["constant", "constant", "edge", "reflect", "wrap"]), g.axes(x)
    if mode == "constant":
        pads = [g.rng.choice([0, 1, 2, 3, -(min(x.shape[axis]) > 2)]) for axis in axes * 2]
    else:
        need(all(run.size for run in x.runs))
        pads = [g.rng.randint(0, min(3, min(x.shape[axis]) - 1)) for axis in axes * 2]
    g.view("Pad", x, g.integers(pads), g.operand([], x.dtype) if g.chance(0.5) else None, axes, mode=mode)


@recipe(2)
def expand(g, x):
    if g.chance(0.3):
        g.view("Expand", x, g.view("Shape", g.partner(x)))
    else:
        sizes = [g.rng.choice([1, 2, 5]) if size == ONE else 1 for size in [ONE] * g.chance(0.5) + x.shape]
        g.view("Expand", x, g.integers(sizes))


@recipe(1)
def tile(g, x):
    need(x.rank)
    g.view("Tile", x, g.integers([g.rng.choice([1, 1, 2, 3]) for _ in x.shape]))


@recipe(3)
def gather(g, x):
    axis = g.axis(x)
    need(n := min(x.shape[axis]))
    operator, shape = "Gather", g.rng.choice([(), (1,), (5,), (2, 3), (0,), (n,)])
    if g.chance(0.25):
        operator, shape = "GatherElements", [min(size) for size in x.shape]
    positions = np.random.default_rng(g.rng.getrandbits(32)).integers(-n, n, shape)
    g.view(operator, x, g.integers(positions, fed=0.5), axis=axis)


@recipe(3)
def squeeze(g, x):
    ones = [axis for axis, size in enumerate(x.shape) if size == ONE]
    if g.chance(0.2):
        g.view("Squeeze", x)
    elif ones and g.chance(0.7):
        g.view("Squeeze", x, [g.rng.choice(ones)])
    else:
        g.view("Unsqueeze", x, [g.rng.randint(-x.rank - 1, x.rank)])


@recipe(6)
def reduce(g, x):
    operator = g.rng.choice(["Sum", "Sum", "Max", "Min", *(["Mean", "L1", "L2", "LogSumExp"] * (x.dtype.kind == "f"))])
    axes = g.axes(x)
    if not all(run.size for run in x.runs):  # where ONNX Runtime ignores negative axes
        operator, axes = "Sum", [axis % x.rank for axis in axes]
    need(x.dtype.itemsize > 1 or operator != "Sum")
    g.add(f"Reduce{operator}", x, axes, keepdims=int(g.chance(0.6)), exact=operator in ("Max", "Min"))


@recipe(1)
def select(g, x):
    need(x.is_exact and all(run.size for run in x.runs))
    axis = g.axis(x)
    if g.chance(0.5):
        g.view(g.rng.choice(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=int(g.chance(0.5)))
    else:
        g.view("TopK", x, g.integers([g.rng.randint(1, min(x.shape[axis]))]), axis=axis, outputs=2)


@recipe(1)
def compress(g, x):
    axis = g.axis(x)
    g.view("Compress", x, g.operand([x.shape[axis]], "bool", fed=0.8), axis=axis)


@recipe(1)
def cumulative_sum(g, x):
    g.add("CumSum", x, g.stored(np.int64(g.axis(x))), reverse=int(g.chance(0.3)), exclusive=int(g.chance(0.3)))


@recipe(7)
def matmul(g, x):
    need(x.rank and all(run.size for run in x.runs))
    other, is_left = fixed(g.rng.choice([1, 3, 8, 17, 48, 64, 100])), x.rank == 1 or g.chance(0.8)
    inner = x.shape[-1 if is_left else -2]
    batch = [g.rng.choice([size, size, ONE]) for size in x.shape[:-2]] if g.chance(0.3) else []
    shape = [inner] if g.chance(0.05) else batch + ([inner, other] if is_left else [other, inner])
    w = g.operand(shape, x.dtype, max(inner) ** -0.5)
    y = g.add("MatMul", *((x, w) if is_left else (w, x)))
    if g.chance(0.5):
        g.add(g.rng.choice(["Add", "Add", "Mul"]), y, g.operand(y.shape[-1:], x.dtype, fed=0.1))


@recipe(2)
def gemm(g, x):
    need_floats(x, [2])
    flip_x, flip_w, columns = int(g.chance(0.3)), int(g.chance(0.5)), fixed(g.rng.choice([1, 10, 65]))
    inner = x.shape[1 - flip_x]
    w = g.operand([columns, inner] if flip_w else [inner, columns], x.dtype, max(inner) ** -0.5)
    bias = g.operand(g.rng.choice([[], [columns], [x.shape[flip_x], ONE]]), x.dtype)
    g.add(
        "Gemm", x, w, bias, transA=flip_x, transB=flip_w, alpha=g.rng.choice([1.0, 0.5]), beta=g.rng.choice([1.0, 2.0])
    )


@recipe(3)
def softmax(g, x):
    need_floats(x)
    g.add(g.rng.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=g.rng.choice([-1, g.axis(x)]))


@recipe(3)
def layer_norm(g, x):
    need_floats(x)
    axis = g.rng.choice([-1, -1, g.axis(x)])
    if g.chance(0.6):
        scale, shift = (g.operand(x.shape[axis:], x.dtype) for _ in range(2))
        g.add("LayerNormalization", x, scale, shift, axis=axis, epsilon=0.01)
    else:
        centred = g.add("Sub", x, g.add("ReduceMean", x, [axis]))
        variance = g.add("ReduceMean", g.add("Pow", centred, g.scalar(2, x)), [axis])
        g.add("Div", centred, g.add("Sqrt", g.add("Add", variance, g.scalar(0.01, x))))


@recipe(1)
def instance_norm(g, x):
    need_floats(x, [3, 4, 5])
    g.add("InstanceNormalization", x, *(g.operand([x.shape[1]], x.dtype) for _ in range(2)), epsilon=0.01)


@recipe(1)
def batch_norm(g, x):
    need_floats(x, [2, 3, 4, 5])
    g.add("BatchNormalization", x, *(g.operand([x.shape[1]], x.dtype, least=n, fed=0.03) for n in (0, 0, 0, 0.5)))


def _window(g, x, most_dilation=2):
    """Attributes of a window that fits in the padded data."""
    kernel = [g.rng.choice([1, 2, 3, 3, 5]) for _ in x.shape[2:]]
    strides, dilations = (
        [g.rng.choice([1, 1, 1, most]) for _ in kernel] for most in (g.rng.randint(2, 3), most_dilation)
    )
    pads = [g.rng.choice([0, k // 2, k // 2, k - 1]) for k in kernel * 2]
    for n, size in enumerate(x.shape[2:]):
        need(min(size) > (kernel[n] - 1) * dilations[n] - pads[n] - pads[n + len(kernel)])
        need(min(size) >= dilations[n])  # or some window may hold nothing but padding
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


@recipe(4)
def pool(g, x):
    need_floats(x, [3, 4, 5])
    if g.chance(0.2):
        g.add(g.rng.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    elif g.chance(0.5):
        g.view("MaxPool", x, **_window(g, x), ceil_mode=int(g.chance(0.2)))
    else:
        g.add("AveragePool", x, **_window(g, x), count_include_pad=int(g.chance(0.5)))


def _convolve(g, x, filters, group=1, operator="Conv", **window):
    channels, kernel = known(x.shape[1]), window["kernel_shape"]
    leading = (filters, channels // group) if operator == "Conv" else (channels, filters // group)
    w = g.operand(fixed(*leading, *kernel), x.dtype, (channels // group * math.prod(kernel)) ** -0.5, fed=0.1)
    y = g.add(operator, x, w, g.operand([fixed(filters)], x.dtype) if g.chance(0.6) else None, group=group, **window)
    if g.chance(0.4):
        batch_norm(g, y)
    if g.chance(0.4):
        g.view("Relu", g.results[-1])
    return g.results[-1]


@recipe(8)
def convolution(g, x):
    need_floats(x, [3, 4, 5])
    channels = known(x.shape[1])
    group = g.rng.choice([1, 1, channels, _divisor(g, channels)])
    filters = group * g.rng.choice([1, 5, 16, 24, 40] if group == 1 else [1, 1, 2, 3])
    _convolve(g, x, filters, group, g.rng.choice(["Conv"] * 4 + ["ConvTranspose"]), **_window(g, x))


@recipe(7)
def winograd_convolution(g, x):
    need_floats(x, [4])
    need(known(x.shape[1]) >= 16)
    pads = g.rng.choice([[1] * 4, [1] * 4, [0] * 4, [0, 2, 1, 0]])
    _convolve(g, x, g.rng.choice([16, 19, 32, 64, known(x.shape[1])]), kernel_shape=[3, 3], pads=pads)


@recipe(3)
def inverted_residual(g, x):
    need_floats(x, [4])
    wide, stride = g.rng.choice([24, 50, 96]), g.rng.choice([1, 1, 2])
    y = _convolve(g, x, wide, kernel_shape=[1, 1])
    y = _convolve(g, y, wide, wide, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)
    y = _convolve(g, y, known(x.shape[1]), kernel_shape=[1, 1])
    if stride == 1:
        g.add("Add", x, y)


@recipe(4)
def attention(g, x):
    need_floats(x, [3])
    width = known(x.shape[2])
    heads = _divisor(g, math.gcd(width, 12))

    def project(order):
        y = g.add("MatMul", x, g.operand(fixed(width, width), x.dtype, width**-0.5, fed=0)) if g.chance(0.6) else x
        return g.view("Transpose", g.view("Reshape", y, [0, 0, heads, -1]), perm=order)

    scores = g.add("MatMul", project([0, 2, 1, 3]), project([0, 2, 3, 1]))
    scores = g.add("Div", scores, g.scalar((width / heads) ** 0.5, x))
    if g.chance(0.5):
        scores = g.add("Add", scores, g.operand([x.shape[0], ONE, ONE, x.shape[1]], x.dtype, fed=1))
    mixed = g.add("MatMul", g.add("Softmax", scores), project([0, 2, 1, 3]))
    g.view("Reshape", g.view("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])


def _inner(g, x):
    """A nested graph that has grown from `x`."""
    need(g.depth < 2)
    inner = RandomGraph(g.rng, g)
    inner.reachable.append(x)
    inner.grow(g.rng.randint(1, 4))
    return inner


def _roughness(*graphs):
    return 2e-3 if any(y.dtype == np.float16 for graph in graphs for y in graph.results) else 1e-5


@recipe(1)
def branch(g, x):
    arms = [_inner(g, x) for _ in range(2)]
    then, otherwise = (
        arm.subgraph([], [y for y in [x, *arm.results] if (y.dtype, y.rank) == (x.dtype, x.rank)][-1:]) for arm in arms
    )
    condition = g.fed(g.rng.sample([np.array(True), np.array(False)], 2))
    g.add("If", condition, then_branch=then, else_branch=otherwise, roughness=_roughness(*arms))


@recipe(1)
def loop(g, x):
    need_floats(x)
    iteration, proceed = (g.declare([np.array(first)] * 2) for first in (0, True))
    carried = g.declare(x.runs, x.disturbed, is_exact=False)
    inner = _inner(g, carried)
    stacked = (inner.results or [carried])[-1]
    updated = [y for y in [carried, *inner.results] if (y.dtype, y.shape) == (x.dtype, x.shape)][-1]
    count = inner.add("Cast", iteration, to=helper.np_dtype_to_tensor_dtype(x.dtype))
    body = inner.subgraph([iteration, proceed, carried], [proceed, inner.add("Sub", updated, count), stacked])
    body.input[0].CopyFrom(iteration.info([]))
    body.input[1].CopyFrom(proceed.info([]))
    trips = g.integers(g.rng.randint(1, 3), g.rng.randint(1, 3))
    g.add("Loop", trips, g.stored(np.array(True)), x, body=body, outputs=2, roughness=_roughness(inner))
