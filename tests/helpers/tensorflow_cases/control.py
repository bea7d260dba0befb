"""Branches, loops, calls and lists, in the forms of TensorFlow 2 and of TensorFlow 1."""

from functools import partial

import numpy as np

from tensorflow_cases.case import Fixed, case, f32, i32, normal

X, WEIGHTS = Fixed(normal(4, 2, 3), (0, 1)), normal(3, 3)


def _branches(tf):
    def nested(x, a, b):
        def inner():
            shared = tf.tanh(x)
            return tf.cond(b, lambda: (shared * 2, shared), lambda: (x[:1], tf.constant(1.0, shape=(1, 1, 1))))

        return tf.cond(a, inner, lambda: tf.cond(a, lambda: (x, x), lambda: (-x, x + 1)))

    for flags in ((True, True), (True, False), (False, True)):
        yield case(nested, X, *flags)
    yield case(lambda p: tf.cond(p, lambda: 1, lambda: 2), False)
    # Only the arm that is taken may read out of range.
    yield case(lambda x, i: tf.cond(i < tf.shape(x)[0], lambda: tf.gather(x, i), lambda: x[0]), X, i32(7))


def _loops(tf):
    def recurrence(x):
        rows = tf.TensorArray(tf.float32, tf.shape(x)[0]).unstack(x)

        def step(t, h, outputs):
            h = tf.tanh(rows.read(t) @ WEIGHTS + tf.matmul(h, WEIGHTS, transpose_b=True))
            return t + 1, h, outputs.write(t, h)

        initial = 0, tf.zeros_like(x[0]), tf.TensorArray(tf.float32, tf.shape(x)[0])
        count, h, outputs = tf.while_loop(lambda t, *_: t < tf.shape(x)[0], step, initial)
        return count, h, outputs.stack()

    def until_large(x, limit):
        def step(t, y, seen):
            return t + 1, y * 2, seen.write(t, y)

        initial = 0, x, tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[3])
        _, y, seen = tf.while_loop(lambda _, y, __: tf.reduce_max(y) < limit, step, initial, maximum_iterations=6)
        return y, seen.stack()

    def backwards(x):
        def step(t, outputs):
            return t - 1, outputs.write(t, tf.cond(x[t, 0, 0] > 0, lambda: x[t], lambda: x[t] * 2))

        count = tf.shape(x)[0]
        return tf.while_loop(lambda t, _: t >= 0, step, (count - 1, tf.TensorArray(tf.float32, count)))[1].stack()

    def nested(x, n):
        def inner(i, y):
            return i + 1, tf.while_loop(lambda j, _: j < i, lambda j, z: (j + 1, z * 0.5 + x), (0, y))[1]

        return tf.cond(n > 0, lambda: tf.while_loop(lambda i, _: i < n, inner, (1, x))[1], lambda: -x)

    def growing(x):
        invariants = tf.TensorShape([]), tf.TensorShape([None])
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.concat([y, y + 1], 0)), (0, x), invariants)

    yield case(recurrence, X)
    for limit in f32([0, 5, 1e9]):
        yield case(until_large, Fixed(f32([1, 0.5, -2])), limit)
    yield case(backwards, X)
    for n in i32([0, 1, 4]):
        yield case(nested, X, n)
    yield case(growing, normal(2))
    yield case(partial(tf.scan, lambda total, row: total * 0.5 + row), X)
    yield case(partial(tf.map_fn, lambda rows: tf.map_fn(tf.reduce_sum, rows)), X)


def _arrays(tf):
    def written(x, i):
        array = tf.TensorArray(tf.float32, 5, clear_after_read=False, element_shape=(2, 3))
        array = array.scatter([4, 0], x[:2]).write(i, x[2]).write(1, x[3]).write(3, x[3])
        return array.read(i), array.gather([4, 4, 1]), array.size(), array.stack(), array.concat()

    yield case(written, Fixed(X.array), i32(2))


def branches(tf):
    yield from _branches(tf)
    for number in i32([-1, 0, 1, 2, 9]):
        yield case(lambda x, n: tf.switch_case(n, [lambda: x, lambda: x[1:] * 2, lambda: -x]), X, number)
    # A draw that is never used makes a node stateful, and so of another name.
    drawing = lambda x: [tf.random.normal(()), x][1]  # noqa: E731
    yield case(
        lambda x, n: tf.switch_case(n, [lambda: drawing(x), lambda: tf.cond(n > 0, lambda: drawing(-x), lambda: x)]),
        X,
        i32(1),
    )
    yield case(lambda x: tf.while_loop(lambda y: y < 9, lambda y: [drawing(y * 2)], [x]), f32(1))
    for x in (f32(0), i32(2), normal(0), np.zeros(2, f32)):
        yield case(lambda x: tf.raw_ops.ToBool(input=x), x)
    inner = tf.function(lambda x: (x + 1, tf.math.top_k(x).indices), autograph=False)
    yield case(lambda x: tf.function(lambda y: inner(inner(y)[0] * 2), autograph=False)(x), X)


def loops(tf):
    yield from _loops(tf)


def lists(tf):
    raw, kind = tf.raw_ops, {"element_dtype": tf.float32}
    yield from _arrays(tf)

    def stacked(items):
        return raw.TensorListStack(input_handle=items, element_shape=-1, **kind)

    def pushed(x):
        items = raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, **kind)
        items = raw.TensorListPushBack(input_handle=raw.TensorListPushBack(input_handle=items, tensor=x), tensor=-x)
        rest, last = raw.TensorListPopBack(input_handle=items, element_shape=-1, **kind)
        return stacked(rest), last

    def resized(x, n):
        items = raw.TensorListFromTensor(tensor=x, element_shape=[2, 3])
        shape = raw.TensorListElementShape(input_handle=items, shape_type=tf.int64)
        return (
            shape,
            raw.TensorListLength(input_handle=items),
            [stacked(raw.TensorListResize(input_handle=items, size=size)) for size in (n, 1)],
        )

    def written_in_one_arm(x, flag):
        items = raw.TensorListReserve(element_shape=[-1, 3], num_elements=2, **kind)
        items = tf.cond(flag, lambda: raw.TensorListSetItem(input_handle=items, index=0, item=x), lambda: items)
        return stacked(raw.TensorListSetItem(input_handle=items, index=1, item=-x))

    def partly_written(x, n):
        array = tf.TensorArray(tf.float32, 4).unstack(x)
        return tf.while_loop(lambda t, _: t < n, lambda t, a: (t + 1, a.write(t, -x[t])), (0, array))[1].stack()

    yield case(pushed, X)
    yield case(resized, X, i32(6))
    yield case(
        lambda x, i: stacked(raw.TensorListScatterV2(tensor=x, indices=i, element_shape=[2, 3], num_elements=-1)),
        X,
        i32([5, 0, 2, 1]),
    )
    for flag in (False, True):
        yield case(written_in_one_arm, Fixed(normal(2, 3), (0,)), flag)
    for n in i32([0, 3]):
        yield case(partly_written, X, n)


def control_flow_of_tensorflow_1(tf):
    def in_old_style(function, *inputs):
        tf.compat.v1.disable_control_flow_v2()
        try:
            return function(*inputs)
        finally:
            tf.compat.v1.enable_control_flow_v2()

    for given in (*_branches(tf), *_loops(tf), *_arrays(tf)):
        yield given._replace(function=partial(in_old_style, given.function))


FAMILIES = [branches, loops, lists, control_flow_of_tensorflow_1]
