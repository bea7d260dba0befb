"""Operators that make tensors, or only move their elements."""

import itertools
from functools import partial

import numpy as np

from tensorflow_cases.case import Fixed, case, counting, f32, i32, i64

X = counting(2, 3, 4)


def creation(tf):
    raw = tf.raw_ops
    yield case(lambda x: [tf.shape(x), tf.shape(x, tf.int64), tf.size(x), raw.Rank(input=x), tf.shape_n([x, x[0]])], X)
    yield case(lambda x: [raw.ZerosLike(x=x), raw.OnesLike(x=x > 0), tf.fill(tf.shape(x)[1:], x[1, 1, 1])], X)
    yield case(
        lambda shape: [tf.fill(shape, 2), raw.Empty(shape=shape, dtype=tf.float32, init=True)], Fixed(i32([2, 0]))
    )
    yield case(lambda a, b: tf.broadcast_dynamic_shape(tf.shape(a), tf.shape(b)), counting(3, 1), counting(2, 1, 4))

    def sizes(x):
        shape = tf.shape(x)
        half = tf.cast(tf.cast(shape, tf.float32) * 0.5, tf.int32)
        return [shape // 2, -shape // 3, (1 - shape) % 3, 12 // shape, tf.reduce_prod(shape), shape > 2, tf.zeros(half)]

    yield case(sizes, X)
    yield case(lambda x: tf.range(tf.shape(x)[2], 0, -3), X)
    for ends in (i32([7, -2, -4]), i64([3, 3, 1]), f32([0, 0.3, 0.1]), f32([1, -1, -0.3])):
        yield case(tf.range, *ends)
    for count in (1, 4):
        yield case(lambda start, num: raw.LinSpace(start=start, stop=2.0, num=num), f32(-1), i32(count))
    yield case(lambda i: [tf.one_hot(i, 3), tf.one_hot(i, 4, 5, -1, axis=1)], i32([[0, -1], [3, -4]]))
    yield case(lambda i, depth: tf.one_hot(i, depth, True, False, axis=0), np.uint8([0, 255, 1]), i32(2))


def views(tf):
    raw = tf.raw_ops
    yield case(lambda x: [tf.reshape(x, [-1, 2]), tf.reshape(x, [tf.shape(x)[0], -1]), tf.transpose(x, [2, 0, 1])], X)
    yield case(lambda x: [tf.reshape(x, [3, 0]), tf.reshape(x, [-1, 5])], counting(0, 2))
    yield case(tf.reshape, X, Fixed(i64([4, -1])))
    yield case(
        lambda x: [tf.squeeze(x), tf.squeeze(x, [-2, 2]), tf.expand_dims(x, -1)], Fixed(counting(1, 2, 1, 3), (1,))
    )
    yield case(lambda x: [tf.broadcast_to(x, (2, 3, 4)), raw.ConjugateTranspose(x=x, perm=[1, 0])], counting(3, 1))
    yield case(lambda x: [tf.stop_gradient(x), raw.PreventGradient(input=x), tf.ensure_shape(x, (None, 3, 4))], X)
    yield case(lambda x: [raw.Snapshot(input=x), tf.identity_n([x, -x])], X)
    yield case(lambda x, y: [tf.concat([x, y, x], -2), raw.Concat(concat_dim=1, values=[y, x])], X, counting(2, 0, 4))
    yield case(
        lambda x: [tf.stack([x, -x], -1), tf.unstack(x, 3, -2), tf.split(x, 2, -1), tf.split(x, [1, -1, 0], 1)], X
    )
    yield case(lambda x, lengths: tf.split(x, lengths, 2), X, Fixed(i32([-1, 3])))
    yield case(lambda x: [tf.slice(x, [1, 0, 4], [1, -1, -1]), tf.slice(x, [0, 1, 1], [-1, 2, 2])], X)
    yield case(tf.slice, X, Fixed(i32([0, 1, 2])), Fixed(i32([1, -1, 2])))
    yield case(lambda x: [tf.reverse(x, [0, -1]), tf.reverse(x, tf.zeros([0], tf.int32))], X)


def subscripts(tf):
    s = np.s_
    yield case(
        lambda x: [x[key] for key in (s[-1], s[..., 1], s[None, 1, ..., None, ::-2], s[:, None, -3, 1:], s[...])], X
    )
    ends = (None, -9, -2, 0, 3, 9)
    keys = [slice(*key) for key in itertools.product(ends, ends, (2, -1))]
    yield case(lambda x: tf.concat([x[key] for key in keys[::2]], 0), counting(5))
    yield case(lambda x: [x[key] for key in keys[1::6]], counting(5))
    yield case(lambda x: tf.concat([x[key] for key in keys[1::2]], 0), Fixed(counting(5)))
    yield case(lambda x: [x[::-1], x[1:], x[-2::-1]], counting(0))
    for start, stop, step in i32([[-1, 0, -2], [1, 9, 2], [-9, -9, -1]]):
        yield case(lambda x, a, b, c: x[c // 2, :, a:b:c], X, start, stop, step)

    def assigned(x, values):
        masks = {"begin_mask": 2, "end_mask": 2, "shrink_axis_mask": 1}
        return tf.raw_ops.TensorStridedSliceUpdate(
            input=x, begin=[1, 0], end=[2, 0], strides=[1, -2], value=values, **masks
        )

    yield case(assigned, X, -counting(2, 4))


def rearrangements(tf):
    margins = [[0, 1], [2, 0], [1, 3]]
    yield case(lambda x: [tf.pad(x, margins, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")], X)
    yield case(lambda x, m: [tf.pad(x, m, constant_values=x[1, 0, 0]), tf.pad(x, m, "REFLECT")], X, Fixed(i32(margins)))
    yield case(lambda x: [tf.pad(x, [[3, 3]], "SYMMETRIC"), tf.pad(x[:0], [[1, 1]])], counting(3))
    yield case(lambda x: [tf.tile(x, [2, 1, 3]), tf.tile(x, [1, 0, 2])], X)
    yield case(lambda x, shift: [tf.roll(x, [1, -7, 2], [2, 1, -1]), tf.roll(x, shift, 1)], X, i32(-4))
    yield case(lambda x: tf.roll(x, 1, 1), counting(2, 0))
    yield case(partial(tf.reverse_sequence, seq_axis=2, batch_axis=1), X, i32([0, 4, 2]))
    for function in (tf.nn.depth_to_space, tf.nn.space_to_depth):

        def transposed(x, function=function):
            return tf.transpose(function(tf.transpose(x, [0, 2, 3, 1]), 2), [0, 3, 1, 2])

        yield case(partial(function, block_size=2), counting(2, 2, 4, 8))
        yield case(partial(function, block_size=2, data_format="NCHW"), counting(1, 8, 2, 4), reference=transposed)
    yield case(lambda x: tf.space_to_batch(x, [2, 3], [[1, 0], [0, 2]]), counting(2, 3, 4, 2))
    yield case(lambda x, margins: tf.space_to_batch(x, [2], margins), X, Fixed(i32([[2, 1]])))
    yield case(lambda x: tf.batch_to_space(x, [2, 3], [[1, 0], [0, 2]]), counting(12, 2, 2, 1))
    yield case(lambda x, crops: tf.batch_to_space(x, [2], crops), X, Fixed(i32([[2, 1]])))


def diagonals(tf):
    raw, linalg = tf.raw_ops, tf.linalg
    yield case(lambda x: [linalg.band_part(x, *ends) for ends in ((-1, 0), (1, -1), (0, 2))], X)
    yield case(lambda x: [raw.Diag(diagonal=x[0]), raw.DiagPart(input=x[0, :, 1:])], X)
    yield case(linalg.band_part, X, i32(1), i32(-1))
    yield case(lambda x: [raw.MatrixDiagPart(input=x), raw.MatrixDiag(diagonal=x)], X)
    yield case(lambda x: raw.MatrixSetDiag(input=x, diagonal=-x[..., 0]), X)

    def unshaped(band):
        """TensorFlow's shape inference, but not its kernel, refuses to set several diagonals."""
        return tf.compat.v1.placeholder_with_default(band, None)

    def second_version(x):
        band = raw.MatrixDiagPartV2(input=x, k=(-1, 2), padding_value=9.0)
        matrix = raw.MatrixDiagV2(diagonal=band, k=(-1, 2), num_rows=-1, num_cols=-1, padding_value=7.0)
        return band, matrix, raw.MatrixSetDiagV2(input=x, diagonal=unshaped(-band), k=(-1, 2))

    def third_version(x, k, align):
        band = linalg.diag_part(x, k=k, padding_value=9, align=align)
        matrices = [
            linalg.diag(unshaped(band), k=k, align=align, **sizes) for sizes in ({}, {"num_rows": 3, "num_cols": 4})
        ]
        return band, matrices, linalg.set_diag(x, unshaped(-band), k=k, align=align)

    yield case(lambda x: linalg.diag(linalg.diag_part(x, k=(-1, 1)), k=(-1, 1), padding_value=7), X)
    yield case(second_version, X)
    for k, align in [(-1, "RIGHT_LEFT"), ((-2, 3), "RIGHT_LEFT"), ((-1, 2), "LEFT_RIGHT"), ((1, 3), "RIGHT_RIGHT")]:
        yield case(partial(third_version, k=k, align=align), X)


FAMILIES = [creation, views, subscripts, rearrangements, diagonals]
