"""Arithmetic, reductions, complex numbers and text."""

import itertools
from functools import partial

import numpy as np

from tensorflow_cases.case import SPECIAL, Fixed, case, f32, i32, i64, normal

ROWS, COLUMNS = SPECIAL[:, None], SPECIAL[None, :]
DIVIDENDS, DIVISORS = i32([[-7], [-6], [0], [5], [7], [2**31 - 1]]), i32([-3, -1, 2, 7])


def functions_of_one_value(tf):
    raw = tf.raw_ops
    names = (
        "Sqrt Rsqrt Exp Expm1 Log Log1p Erf Erfc Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Square "
        "Reciprocal Inv Neg Abs Sign Floor Ceil Round Rint Sigmoid IsNan IsInf IsFinite"
    )
    yield case(lambda x: [getattr(raw, name)(x=x) for name in names.split()], SPECIAL)
    yield case(lambda x: tf.math.log(tf.math.erfc(x)), np.float32([1, 3, 5, 8]))
    activations = (raw.Relu, raw.Relu6, raw.Elu, raw.Selu, raw.Softplus, raw.Softsign, raw.LeakyRelu)
    yield case(lambda x: [function(features=x) for function in activations], SPECIAL[:-1])
    yield case(lambda x: [tf.nn.leaky_relu(x, alpha) for alpha in (-0.5, 1.5)], SPECIAL)
    yield case(lambda x: [-x, abs(x), tf.sign(x), tf.square(x), raw.Round(x=x), ~x, tf.nn.relu(x)], DIVIDENDS)
    yield case(lambda x: [tf.sigmoid(x), x * x], np.float16([-3, 0.1, 300]))
    yield case(lambda x: [tf.exp(x), tf.tanh(x)], np.float64([-3, 1e-12, 300]))
    yield case(lambda x: tf.debugging.check_numerics(tf.exp(x), "bad"), normal(2, 0))
    yield case(lambda x: [tf.cast(x, kind) for kind in (tf.int32, tf.int8, tf.bool, tf.float16)], SPECIAL[1:-2])
    yield case(lambda x: [tf.cast(x, kind) for kind in (tf.uint8, tf.float32, tf.bool, tf.int64)], DIVIDENDS)
    yield case(lambda x: tf.cast(tf.cast(x, tf.bfloat16), tf.float32), normal(5))
    yield case(lambda x: [tf.bitcast(x, tf.int32), tf.bitcast(tf.bitcast(x, tf.uint8), tf.uint32)], normal(2, 3))


def functions_of_several_values(tf):
    raw = tf.raw_ops
    names = "Add AddV2 Sub Mul Div RealDiv SquaredDifference Minimum Maximum Pow Atan2 MulNoNan Xdivy Xlogy Xlog1py"
    comparisons = "Less LessEqual Greater GreaterEqual Equal NotEqual ApproximateEqual"
    square = np.broadcast_arrays(ROWS, COLUMNS)
    yield case(lambda a, b: [getattr(raw, name)(x=a, y=b) for name in f"{names} {comparisons}".split()], *square)
    divisions = (raw.Div, raw.TruncateDiv, raw.FloorDiv, raw.Mod, raw.TruncateMod, raw.FloorMod)
    yield case(lambda a, b: [function(x=a, y=b) for function in divisions], DIVIDENDS, DIVISORS)
    reals = f32([[-7.5], [-6], [0], [1], [5.25]]), f32([-3, 0, 0.1, 2])
    yield case(lambda a, b: [function(x=a, y=b) for function in (*divisions, raw.DivNoNan)], *reals)
    yield case(lambda a, b: [a // b, a % b], np.uint8([[0], [7], [255]]), np.uint8([1, 2, 200]))
    yield case(tf.pow, i32([[-3], [0], [2], [7]]), i32([0, 1, 5, 13]))
    bits = (raw.BitwiseAnd, raw.BitwiseOr, raw.BitwiseXor, raw.LeftShift, raw.RightShift)
    yield case(lambda a, b: [function(x=a, y=b) for function in bits], DIVIDENDS, i32([-1, 0, 3, 31, 40]))
    yield case(lambda a, b: [a & b, a | b, ~a, tf.equal(a, b)], [[True], [False]], [True, False])
    unequal = Fixed(normal(2)), Fixed(normal(3))
    yield case(lambda a, b: [f(x=a, y=b, incompatible_shape_error=False) for f in (raw.Equal, raw.NotEqual)], *unequal)
    yield case(lambda a, b: raw.ApproximateEqual(x=a, y=b, tolerance=0.7), normal(9), normal(9, seed=1))
    yield case(lambda x, low: raw.ClipByValue(t=x, clip_value_min=low, clip_value_max=2.0), SPECIAL, f32(-1))
    yield case(lambda x: tf.add_n([x * n for n in range(11)]), normal(2, 3))
    yield case(
        lambda x: [tf.where(x > 0, tf.math.log(x), 0.0), tf.where(tf.not_equal(x, 0), 1 / x, x[:, None])], SPECIAL
    )
    for condition in ([True, False], True, [[True, False, True], [False, False, True]]):
        yield case(lambda c, x: raw.Select(condition=c, x=x, y=x * np.nan), condition, normal(2, 3))
    yield case(
        lambda x, b: [tf.nn.bias_add(x, b, layout) for layout in ("NHWC", "NCHW")], normal(2, 3, 4, 3), normal(3)
    )
    yield case(lambda x, b: raw.BiasAddV1(value=x, bias=b), normal(0, 3), normal(3))


def reductions(tf):
    reducers = (
        tf.reduce_sum,
        tf.reduce_prod,
        tf.reduce_max,
        tf.reduce_min,
        tf.reduce_mean,
        tf.math.reduce_euclidean_norm,
    )
    awkward = f32([[1, np.nan, 3], [-np.inf, 2, 2], [4, 5, 5]])
    for x, axes, keep in [
        (normal(2, 3, 4), [-1, 0], True),
        (normal(2, 3), [], False),
        (awkward, 1, False),
        (normal(2, 0), 1, False),
        (i32([[-7, 2], [3, 4]]), 1, False),
    ]:
        yield case(lambda x, axes=axes, keep=keep: [reducer(x, axes, keep) for reducer in reducers], x)
    for x in (normal(3, 2) > 0, np.zeros((2, 0), bool)):
        yield case(lambda x: [tf.reduce_any(x, 1), tf.reduce_all(x, -1, keepdims=True)], x)
    for x in (awkward, i32([[3, 1, 3], [0, 0, 2]])):
        yield case(lambda x: [tf.argmax(x, -1), tf.argmin(x, 0, tf.int32), tf.argmin(x, 1)], x)
    for exclusive, reverse in itertools.product((False, True), repeat=2):
        yield case(partial(tf.cumsum, axis=-2, exclusive=exclusive, reverse=reverse), normal(2, 4, 3))
        yield case(partial(tf.math.cumprod, exclusive=exclusive, reverse=reverse), i32([2, -3, 0, 5]))
    yield case(tf.cumsum, normal(0, 2))
    yield case(tf.nn.l2_loss, normal(2, 3))


def complex_numbers(tf):
    def of_complex(function):
        def apply(real, imaginary):
            results = tf.nest.flatten(function(tf.complex(real, imaginary)))
            return [[tf.math.real(z), tf.math.imag(z)] if z.dtype.is_complex else z for z in results]

        return apply

    parts, signal = (normal(2, 6), normal(2, 6, seed=1)), tf.signal
    yield case(of_complex(lambda z: [z * z[0] + z, -z - 2j, z / z[1], tf.exp(z), tf.math.conj(z)]), *parts)
    yield case(of_complex(lambda z: [abs(z), tf.math.angle(z)]), f32([0, -1, 3e30, 0]), f32([0, 0, -4e30, -2]))
    yield case(of_complex(lambda z: [tf.cast(z, tf.complex128), tf.raw_ops.Cast(x=z, DstT=tf.float32)]), *parts)
    yield case(of_complex(lambda z: tf.raw_ops.Cast(x=abs(z), DstT=tf.complex64) * z), *parts)

    def moved(z):
        return [
            *(tf.reshape(z, [-1]), tf.squeeze(tf.expand_dims(z, 0), 0), tf.transpose(z), tf.broadcast_to(z, (3, 2, 6))),
            *(tf.concat([z, z], 0), tf.unstack(tf.stack([z, -z]), 2), tf.split(z, 2, 1), tf.split(z, [1, -1], 1)),
            *(tf.slice(z, [0, 1], [1, 2]), tf.reverse(z, [1]), tf.pad(z, [[0, 1], [1, 0]]), tf.tile(z, [2, 1])),
            *(tf.pad(z, [[0, 1], [1, 0]], constant_values=2j), tf.roll(z, 1, 1), tf.gather(z, [1, 1])),
            *(tf.fill([2], z[0, 0]), tf.raw_ops.ZerosLike(x=z), tf.where(abs(z) > 1, z, 1j), tf.shape(z)),
            *(tf.ensure_shape(z, (2, None)), tf.reduce_sum(z, 0), tf.reduce_mean(z, 1)),
        ]

    yield case(of_complex(moved), *parts)
    transforms = (signal.fft, signal.ifft, signal.fft2d, signal.ifft2d, signal.fft3d, signal.ifft3d)
    cube = Fixed(normal(2, 3, 2, 5), (0,)), Fixed(normal(2, 3, 2, 5, seed=1), (0,))
    yield case(of_complex(lambda z: [transform(z) for transform in transforms]), *cube)
    yield case(
        of_complex(lambda z: [signal.irfft(z), signal.irfft(z, [5]), signal.irfft2d(z), signal.irfft3d(z)]), *cube
    )
    forward = (
        signal.rfft,
        partial(signal.rfft, fft_length=[8]),
        partial(signal.rfft2d, fft_length=[3, 4]),
        signal.rfft3d,
    )
    yield case(of_complex(lambda z: [transform(tf.math.real(z)) for transform in forward]), *cube)
    yield case(lambda x: abs(signal.stft(x, 12, 5, pad_end=True)), normal(2, 40))


def strings(tf):
    words, raw = np.array([["Tea", ""], ["ÉCOLE x", "tea"]], object), tf.raw_ops
    yield case(
        lambda x: [tf.strings.lower(x), tf.strings.upper(x), x + "!", tf.equal(x, "tea"), tf.not_equal(x, x[0])], words
    )
    yield case(lambda x: [tf.strings.join([x, "b", x], separator) for separator in ("", ", ")], words)
    yield case(lambda x: [tf.strings.regex_full_match(x, "[Tt].*"), tf.gather(x, [1, 1]), tf.zeros_like(x)], words)
    yield case(lambda x: [tf.strings.lower(x, "utf-8"), tf.strings.upper(x + "é", "utf-8")], words)
    yield case(tf.strings.lower, np.array([], object))
    yield case(lambda x: [raw.AsString(input=x), raw.AsString(input=x > 0)], i64([-5, 0, 2**40]))
    yield case(
        lambda x: [tf.strings.to_number(x, kind) for kind in (tf.float32, tf.int32)], np.array(["-3", "12"], object)
    )


FAMILIES = [functions_of_one_value, functions_of_several_values, reductions, complex_numbers, strings]
