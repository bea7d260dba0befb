"""Gradients against finite differences in float64, along a random direction."""

import numpy as np
import pytest
from reference import parse
from small_network import with_weights

import tilewright as tw
from tilewright import te

STEP = 1e-6
LOOP = """n = Constant<value_int=3>()  y, s = Loop(n, , x) <body = b (int64 i, bool c, double[2,4] h)
    => (bool d, double[2,4] g, double[2,4] m) { d = Identity(c)  m = MatMul(h, w)  g = Tanh(m) }>"""
UNARY = "Exp Tanh Erf Sin Cos Tan Atan Sinh Cosh Asinh Neg Abs Relu Sigmoid Softplus Softsign Elu Selu LeakyRelu Mish"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 LogSumExp SumSquare"
# The shapes of x and w, and the nodes that make y of them.
CASES = {
    **{op: ((3, 4), (4,), f"p = Mul(x, w)  y = {op}(p)") for op in [*UNARY.split(), "Softmax", "LogSoftmax"]},
    **{op: ((3, 1, 4), (2, 1), f"y = {op}(x, w)") for op in ["Add", "Sub", "Div", "Max", "Min"]},
    **{op: ((3, 4), (4,), f"p = Mul(x, w)  y = Reduce{op}(p)") for op in REDUCTIONS.split()},
    "power": ((3, 4), (4,), "a = Abs(x)  p = Pow(a, w)  l = Log(p)  r = Sqrt(p)  y = Add(l, r)"),
    "product": ((2, 3, 4), (4, 5), "y = MatMul(x, w)"),
    "diagonal": ((4, 4), (4,), 'y = Einsum<equation="ii,i->i">(x, w)'),
    "convolution": ((2, 3, 6, 5), (4, 3, 3, 3), "y = Conv<pads=[1,1,1,1]>(x, w)"),
    "strided": ((2, 4, 8, 7), (6, 2, 3, 3), "y = Conv<strides=[2,2], pads=[1,0,1,2], group=2>(x, w)"),
    "dilated": ((1, 2, 11), (3, 2, 3), "y = Conv<strides=[2], dilations=[3]>(x, w)"),
    "sparse stride": ((1, 2, 9), (3, 2, 2), "y = Conv<strides=[3]>(x, w)"),
    "transposed": ((1, 2, 4, 4), (2, 3, 3, 3), "y = ConvTranspose<strides=[2,2]>(x, w)"),
    "pools": (
        (1, 2, 7, 7),
        (7,),
        """p = Mul(x, w)  m = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(p)
           y = AveragePool<kernel_shape=[2,2]>(m)""",
    ),
    "norm": ((3, 7), (7,), "y = LayerNormalization<stash_type=11>(x, w)"),
    "views": (
        (6, 4),
        (4, 2),
        """s = Constant<value_ints=[4,6]>()  r = Reshape(x, s)  c = Concat<axis=1>(r, w, r)  t = Transpose(c)
           a = Constant<value_ints=[11]>()  b = Constant<value_ints=[0]>()  k = Constant<value_ints=[-3]>()
           y = Slice(t, a, b, b, k)""",
    ),
    "tile": ((2, 3), (6,), "r = Constant<value_ints=[3,2]>()  t = Tile(x, r)  y = Mul(t, w)"),
    "reflect": ((5,), (9,), 'p = Constant<value_ints=[2,2]>()  t = Pad<mode="reflect">(x, p)  y = Mul(t, w)'),
    "gather": ((4, 3), (3,), "i = Constant<value_ints=[1,1,-1]>()  g = Gather(x, i)  y = Mul(g, w)"),
    **{
        f"scatter {kind}": (
            (5,),
            (3,),
            f'i = Constant<value_ints=[1,3,1]>()  y = ScatterElements<reduction="{kind}">(x, i, w)',
        )
        for kind in ("none", "add", "mul", "max")
    },
    "top": ((3, 6), (6,), "k = Constant<value_ints=[2]>()  p = Mul(x, w)  y, i = TopK(p, k)"),
    "found sizes": ((6,), (6,), "keep = Greater(x, w)  p = Mul(x, w)  y = Compress(p, keep)"),
    "branch": (
        (3,),
        (3,),
        """s = ReduceSum<keepdims=0>(x)  t = ReduceSum<keepdims=0>(w)  c = Greater(s, t)
           y = If(c) <then_branch = a () => (double[3] p) { p = Mul(x, w) },
                      else_branch = b () => (double[6] q) { e = Exp(w)  q = Concat<axis=0>(e, x) }>""",
    ),
    "scan": (
        (3, 4),
        (4,),
        """z, s = Scan<num_scan_inputs=1, body = b (double[4] h, double[4] row) => (double[4] g, double[4] m)
           { m = Mul(h, row)  g = Tanh(m) }>(w, x)  y = Mul(z, s)""",
    ),
    **{
        op: ((3, 2, 2), (1, 2 * gates, 2), f"y = {op}<hidden_size=2>(x, w, w)")
        for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    },
    "running product": ((2, 5), (5,), "a = Constant<value_int=1>()  p = Mul(x, w)  y = CumProd<reverse=1>(p, a)"),
    "determinant": ((2, 3, 3), (3,), "p = Mul(x, w)  y = Det(p)"),
    "triangle": ((3, 4), (4,), "p = Mul(x, w)  y = Trilu(p)"),
    "regions": (
        (1, 2, 6, 6),
        (6,),
        """p = Mul(x, w)  r = Constant<value=double[2,5] {0,0,0,5,4, 0,1,2,3,5}>()
           y = MaxRoiPool<pooled_shape=[2,2]>(p, r)""",
    ),
    "adaptive samples": (
        (1, 2, 6, 6),
        (2, 4),
        """c = Constant<value=double[2,4] {1,1,5,4, 1,2,3,3}>()  r = Add(c, w)  i = Constant<value_ints=[0,0]>()
           y = RoiAlign<output_height=2, output_width=2>(x, r, i)""",
    ),
    "sequences": (
        (3, 2),
        (2,),
        """s = SplitToSequence<keepdims=0>(x)  t = SequenceInsert(s, w)  i = Constant<value_int=1>()
           e = SequenceErase(t, i)  a = SequenceAt(e, i)
           c = ConcatFromSequence<axis=0, new_axis=1>(e)  y = Mul(c, a)""",
    ),
    "growing loop": (
        (2, 3),
        (3, 3),
        """n = Constant<value_int=3>()  y = Loop(n, , x) <body = b (int64 i, bool c, double[?,3] h)
           => (bool d, double[?,3] g) { d = Identity(c)  m = MatMul(h, w)  t = Tanh(m)  g = Concat<axis=0>(t, x) }>""",
    ),
    "long sequence": ((9, 1, 8), (1, 8, 8), "y = RNN<hidden_size=8>(x, w, w)"),
    "loop": ((2, 4), (4, 4), LOOP.replace("y, s =", "z, s =") + "  y = Mul(z, s)"),
}


def problem(name, sizes=list):
    x, w, body = CASES[name]
    body += "  u = Sin(y)  loss = ReduceSum<keepdims=0>(u)"
    text = f"(double{sizes(x)} x, double{list(w)} w) => (double loss) {{ {body} }}"
    rng = np.random.default_rng(0)
    feeds, direction = ({"x": rng.normal(size=x) / 2, "w": rng.normal(size=w) / 2} for _ in range(2))
    return tw.from_onnx(parse(text.replace("'", ""), 26)), feeds, direction


def assert_slopes_agree(graph, feeds, direction):
    model = tw.compile(tw.grad(graph, wrt=["x", "w"], value=True))
    ahead, behind = (
        model.run({n: x + step * direction[n] for n, x in feeds.items()})[0].sum() for step in (STEP, -STEP)
    )
    slope = sum((part * direction[name]).sum() for name, part in zip("xw", model.run(feeds)[1:], strict=True))
    np.testing.assert_allclose(slope, (ahead - behind) / (2 * STEP), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_the_first_order(name):
    assert_slopes_agree(*problem(name))


@pytest.mark.parametrize(
    "name", ["LogSoftmax", "Prod", "strided", "gather", "branch", "loop", "running product", "determinant", "scan"]
)
def test_the_second_order(name):
    graph, feeds, direction = problem(name)
    assert_slopes_agree(tw.grad(graph, wrt=["x"]), feeds, direction)


@pytest.mark.parametrize("name", ["Softmax", "product", "convolution", "strided", "pools"])
def test_dynamic_sizes(name):
    def opened(shape):
        return [
            size if axis == 1 or (name == "product" and axis == 2) else f"n{axis}" for axis, size in enumerate(shape)
        ]

    assert_slopes_agree(*problem(name, opened))


@pytest.mark.parametrize("rows", [(1, 3), (3, 1), (3, 3)])
def test_dynamic_sizes_that_may_broadcast(rows):
    graph = tw.from_onnx(parse("(double[n,4] x, double[m,4] w) => (double[] y) { p = Mul(x, w)  y = Sin(p) }"))
    rng = np.random.default_rng(0)
    feeds, direction = ({name: rng.normal(size=(n, 4)) for name, n in zip("xw", rows, strict=True)} for _ in range(2))
    assert_slopes_agree(graph, feeds, direction)
    assert "scatter" not in str(tw.grad(graph, wrt=["x", "w"]))


@pytest.mark.parametrize(
    ("nodes", "x", "want"),
    [
        ("y = Relu(x)", [0, 1, -1, 2], [0, 1, 0, 1]),
        ("y = LeakyRelu<alpha=0.25>(x)", [0, 1, -1, 2], [0.25, 1, 0.25, 1]),
        ("y = Softplus(x)", [0, 200, -200, 0], [0.5, 1, 0, 0.5]),
        ("y = Sigmoid(x)", [0, 200, -200, 0], [0.25, 0, 0, 0.25]),
        ("y = ReduceMax(x)", [3, 1, 3, 2], [0.5, 0, 0.5, 0]),
        ("y = MaxPool<kernel_shape=[2]>(x)", [3, 3, 3, 2], [1, 1, 1, 0]),
        ("y = ReduceProd(x)", [3, 0, 2, 1], [0, 6, 0, 0]),
        ("d = Cast<to=11>(x)  s = Mul(d, d)  y = Cast<to=1>(s)", [3, 0, 2, 1], [6, 0, 4, 2]),
        ("y = Floor(x)", [3, 0, 2, 1], [0, 0, 0, 0]),
    ],
)
def test_ties_and_extremes(nodes, x, want):
    graph = tw.grad(tw.from_onnx(parse(f"(float[1,1,4] x) => (float[] y) {{ {nodes} }}")), wrt="x")
    np.testing.assert_allclose(tw.compile(graph)(np.float32([[x]])), [[want]], atol=1e-7)


def test_a_weight_inside_a_loop_is_differentiated_fed_and_replaced():
    fed, feeds, _ = problem("loop")
    text = f"(double[2,4] x) => (double loss) {{ {CASES['loop'][2]}  u = Sin(y)  loss = ReduceSum<keepdims=0>(u) }}"
    stored, other = tw.from_onnx(with_weights(parse(text, 21), w=feeds["w"])), feeds | {"w": feeds["w"].T.copy()}
    assert list(stored.weights) == list(stored.simplify().weights) == ["w"]
    want, got = (tw.compile(tw.grad(graph, wrt=["w"])) for graph in (fed, stored))
    np.testing.assert_allclose(got(feeds["x"]), want(**feeds))
    np.testing.assert_allclose(got(**other), want(**other))
    x, w = (te.placeholder(value.shape, "float64", name) for name, value in feeds.items())
    np.testing.assert_allclose(tw.compile(te.graph([x, w], [stored(x, w=w)]))(**other), tw.compile(fed)(**other))


def test_a_cotangent_and_an_unused_input():
    x, unused = te.placeholder(("n", 2), name="x"), te.placeholder((3,), name="unused")
    y = te.compute((x.shape[0] * 2,), lambda i: x[i // 2, i % 2] * x[i // 2, 0], name="y")
    model = tw.compile(tw.grad(te.graph([x, unused], [y]), wrt=["x", "unused"], cotangent="v"))
    d_x, d_unused = model([[2, 3]], [1, 1, 1], [1, 10])
    assert d_x.tolist() == [[34, 20]] and d_unused.tolist() == [0, 0, 0]
    with pytest.raises(tw.InputError, match="cotangent must have size 2, not 3"):
        model([[2, 3]], [1, 1, 1], [1, 10, 100])


def test_mistakes_are_named():
    graph = tw.from_onnx(parse("(float[4] x, int64 axis) => (float[4] y) { y = Neg(x) }"))
    for options, message in [
        ({"wrt": ["z"]}, "no input or weight named 'z'"),
        ({"wrt": ["axis"]}, "'axis' is int64"),
        ({"wrt": ["x"], "of": "loss"}, "no output named 'loss'"),
        ({"wrt": []}, "one or more"),
        ({"wrt": ["x"], "cotangent": "x"}, "cotangent"),
    ]:
        with pytest.raises(tw.InputError, match=message):
            tw.grad(graph, **options)


def test_the_third_derivative_of_a_product_of_three_zeros():
    """That of x0 * x1 * x2 * x3 by x0, x1 and x2 is x3."""
    graph = tw.from_onnx(parse("(double[4] x) => (double y) { y = ReduceProd<keepdims=0>(x) }"))
    for order in range(3):
        graph = tw.grad(graph, wrt="x", cotangent=f"v{order}")
    got = tw.compile(graph)(np.array([0.0, 0, 0, 5]), np.array(1.0), *np.eye(4)[:2])
    np.testing.assert_array_equal(got, [0, 0, 5, 0])
