"""Small valid models of the kinds that have broken other compilers, each with its right answer."""

import numpy as np
import onnx
from reference import parse

nan, inf = np.nan, np.inf
CASES = {}


def case(name, text, given, want, opset=18):
    CASES[name] = parse(text, opset), given, want


def typed(values, info):
    kind = info.type.tensor_type
    array = np.asarray(values, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return array.reshape([-1 if dim.dim_param else dim.dim_value for dim in kind.shape.dim])


# Rewrites that look safe
case(
    "zero padding is not MaxPool padding",
    """(float[1,1,2,2] x) => (float[1,1,3,3] y) <int64[8] p = {0,0,1,1,0,0,1,1}>
     { t = Pad(x, p)  y = MaxPool<kernel_shape=[2,2]>(t) }""",
    [[-1, -2, -3, -4]],
    [[0, 0, 0, 0, -1, 0, 0, 0, 0]],
)
case(
    "a cropping Pad before Conv",
    """(float[1,1,4,4] x) => (float[1,1,2,2] y)
     <int64[8] p = {0,0,-1,-1,0,0,0,0}, float[1,1,2,2] w = {1,1,1,1}> { t = Pad(x, p)  y = Conv(t, w) }""",
    [range(16)],
    [[30, 34, 46, 50]],
)
case(
    "a cast through an integer truncates",
    "(float[3] x) => (bool[3] y) { t = Cast<to=6>(x)  y = Cast<to=9>(t) }",
    [[-0.2, 0.7, 1.5]],
    [[0, 0, 1]],
)
case(
    "a cast through float32 rounds",
    "(double[1] x) => (double[1] y) { t = Cast<to=1>(x)  y = Cast<to=11>(t) }",
    [[2**24 + 1]],
    [[2**24]],
)
case(
    "times zero keeps NaN",
    "(float[4] x) => (float[4] y) <float z = {0}> { y = Mul(x, z) }",
    [[nan, inf, -inf, 2]],
    [[nan, nan, nan, 0]],
)
case(
    "an identity Transpose before MatMul",
    """(float[2,2] x) => (float[2,2] y) <float[2,2] w = {1,0,0,1}, float[2] b = {10,20}>
     { t = Transpose<perm=[0,1]>(x)  u = MatMul(t, w)  y = Add(u, b) }""",
    [[1, 2, 3, 4]],
    [[11, 22, 13, 24]],
)
case(
    "two Reshapes, the second with allowzero",
    """(float[0,8,2] x) => (float[0,0,4] y) <int64[3] a = {4,2,-1}, int64[3] b = {0,0,4}>
     { t = Reshape(x, a)  y = Reshape<allowzero=1>(t, b) }""",
    [[]],
    [[]],
)
case(
    "an activation whose producer has a second reader",
    """(float[1,1,2,4] x) => (float[1,1,1,2] y)
     { p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  r = Relu(p)  y = Add(p, r) }""",
    [[-4, -3, 1, 2, -2, -1, 3, 4]],
    [[-1, 8]],
)
case(
    "one weight under two batch norms",
    """(float[1,1,1,1] x) => (float[1,1,1,1] y, float[1,1,1,1] z)
     <float[1,1,1,1] w = {2}, float[1] zero = {0}, float[1] one = {1}, float[1] three = {3}, float[1] five = {5}>
     { a = Conv(x, w)  y = BatchNormalization<epsilon=0.0>(a, three, one, zero, one)
       b = Conv(x, w)  z = BatchNormalization<epsilon=0.0>(b, five, zero, zero, one) }""",
    [[1]],
    [[7], [10]],
)
case(
    "Transposes into Concat on a negative axis",
    """(float[1,2,1,2] a, float[1,2,1,2] b) => (float[1,1,2,4] y)
     { s = Transpose<perm=[0,2,3,1]>(a)  t = Transpose<perm=[0,2,3,1]>(b)  y = Concat<axis=-1>(s, t) }""",
    [[0, 1, 2, 3], [4, 5, 6, 7]],
    [[0, 2, 4, 6, 1, 3, 5, 7]],
)

# Integers
case(
    "both kinds of Mod",
    """(int64[2] a, int64[2] b, float[1] c, float[1] d) => (int64[2] y, float[1] z)
     { y = Mod(a, b)  z = Mod<fmod=1>(c, d) }""",
    [[-5, 5], [3, -3], [-5.5], [3]],
    [[1, -1], [-2.5]],
)
case(
    "Div truncates",
    "(int64[4] a, int64[4] b) => (int64[4] y) { y = Div(a, b) }",
    [[8, -8, 7, -7], [-3, 3, -2, 2]],
    [[-2, -2, -3, -3]],
)
case(
    "int64 keeps all its bits",
    "(int64[2] a, int64[2] b) => (int64[2] y) { y = Div(a, b) }",
    [[2**53 + 1, 2**40], [1, 11]],
    [[2**53 + 1, 99955602525]],
)
case(
    "int8 wraps",
    "(int8[3] a, int8[3] b) => (int8[3] y) { y = Add(a, b) }",
    [[100, 127, -128], [100, 10, -10]],
    [[-56, -119, 118]],
)
case(
    "a divided size ends a Slice",
    """(float[n] x) => (float[m] y) <int64[1] zero = {0}, int64[1] three = {3}>
     { s = Shape(x)  e = Div(s, three)  y = Slice(x, zero, e) }""",
    [range(11)],
    [[0, 1, 2]],
)

# Windows
case(
    "SAME padding with dilation",
    """(float[1,1,5] x) => (float[1,1,5] y) <float[1,1,3] w = {1,1,1}>
     { y = Conv<auto_pad="SAME_UPPER", dilations=[2]>(x, w) }""",
    [[1] * 5],
    [[2, 2, 3, 2, 2]],
)
case(
    "nearest Resize uses the given scale",
    """(float[1,1,1,3] x) => (float[1,1,1,4] y) <float[4] s = {1,1,1,1.5}>
     { y = Resize<mode="nearest">(x, , s) }""",
    [[0, 1, 2]],
    [[0, 0, 1, 2]],
)
case(
    "ceil_mode drops a window that starts in the padding",
    """(float[1,1,5] x) => (float[1,1,3] y)
     { y = AveragePool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1, count_include_pad=1>(x) }""",
    [[1] * 5],
    [[0.5, 1, 1]],
    opset=22,
)
case(
    "SAME_LOWER pooling of a symbolic width",
    """(float[1,1,w] x) => (float[1,1,v] y)
     { y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER">(x) }""",
    [[1, 2, 3, 4, 5]],
    [[1, 3, 5]],
)
case(
    "ConvTranspose with output_padding",
    """(float[1,1,2] x) => (float[1,1,4] y) <float[1,1,3] w = {1,10,100}>
     { y = ConvTranspose<strides=[2], pads=[1,1], output_padding=[1]>(x, w) }""",
    [[1, 2]],
    [[10, 102, 20, 200]],
)

# Indices and axes
case(
    "negative indices in Gather",
    "(float[5] x, int64[3] i) => (float[3] y) { y = Gather(x, i) }",
    [[1, 2, 3, 4, 5], [-1, -3, 0]],
    [[5, 3, 1]],
)
case(
    "an empty backward Slice",
    """(float[10] x) => (float[0] y) <int64[1] zero = {0}, int64[1] end = {5}, int64[1] step = {-1}>
     { y = Slice(x, zero, end, zero, step) }""",
    [range(10)],
    [[]],
)
case(
    "a negative start and the largest end",
    """(float[n] x, int64[1] start) => (float[m] y) <int64[1] end = {9223372036854775807}>
     { y = Slice(x, start, end) }""",
    [[1, 2, 3, 4, 5], [-2]],
    [[4, 5]],
)
case("reducing a scalar", "(float x) => (float y) { y = ReduceSum<keepdims=0>(x) }", [3], [3])
case(
    "an axis known only at run time",
    "(float[2,3] x, int32 axis) => (float[2,3] y) { y = CumSum(x, axis) }",
    [range(1, 7), 1],
    [[1, 3, 6, 4, 9, 15]],
)
case(
    "Softmax before opset 13 flattens",
    "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }",
    [[0] * 24],
    [[1 / 12] * 24],
    opset=11,
)
case("Relu keeps NaN", "(float[3] x) => (float[3] y) { y = Relu(x) }", [[nan, 1, -2]], [[nan, 1, 0]])

# Structure
case(
    "an input that is an output, and one value returned twice",
    """(float[2] x) => (float[2] x, float[2] a, float[2] b)
     { a = Relu(x)  b = Identity(a) }""",
    [[-1, 2]],
    [[-1, 2], [0, 2], [0, 2]],
)
case(
    "an input with a stored default",
    """(float[2] x, float[2] w = {1,2}) => (float[2] y) { t = Add(w, w)  y = Add(x, t) }""",
    [[0, 1]],
    [[2, 5]],
)
case(
    "a stored default that is overridden",
    """(float[2] x, float[2] w = {1,2}) => (float[2] y) { t = Add(w, w)  y = Add(x, t) }""",
    [[0, 1], [10, 20]],
    [[20, 41]],
)
case(
    "branches that read the outer graph",
    """(bool c, float[2] x) => (float[2] y)
     { y = If(c) <then_branch = t () => (float[2] a) { a = Add(x, x) },
                   else_branch = e () => (float[2] b) { b = Neg(x) }> }""",
    [False, [1, 2]],
    [[-1, -2]],
)
case(
    "a Loop that scans its counter",
    """(int64 n, float[2] x) => (float[2] total, int64[m] counts) <bool go = {1}, float[2] zero = {0,0}>
     { total, counts = Loop(n, go, zero) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] s, int64 j)
       { d = Identity(c)  s = Add(a, x)  j = Identity(i) }> }""",
    [3, [1, 2]],
    [[3, 6], [0, 1, 2]],
)
case(
    "names that differ only in punctuation",
    """(float[1] "a:0", float[1] "a_0", float[1] "gpu_0/a", float[1] "0") => (float[1] "out:0")
     { "out:0" = Sum("a:0", "a_0", "gpu_0/a", "0") }""",
    [[1], [2], [4], [8]],
    [[15]],
)
