"""Gathers, scatters, segments, selections, and sparse and ragged tensors."""

from functools import partial

import numpy as np

from tensorflow_cases.case import Fixed, case, counting, f32, i32, i64, normal

X = normal(4, 3, 2)


def gathers_and_scatters(tf):
    raw = tf.raw_ops
    yield case(
        lambda x, i: [tf.gather(x, i, axis=-2), raw.Gather(params=x, indices=i), tf.gather(x, 3)], X, i64([[2, 0, 2]])
    )
    yield case(tf.gather, X, i32([]))
    picks = i32([[1, 0], [1, 1], [0, 0], [0, 1]])
    yield case(
        lambda x, i: [raw.GatherV2(params=x, indices=i, axis=a, batch_dims=b) for a, b in ((1, 1), (2, -1))], X, picks
    )
    for indices in (i32([[3, 1], [0, 2], [3, 1]]), i64([[[1]], [[1]]]), np.zeros((0, 3), i32)):
        rows = Fixed(indices, tuple(range(indices.ndim - 1)))
        updates = normal(*indices.shape[:-1], *X.shape[indices.shape[-1] :])
        kinds = ("update", "add", "sub", "max", "min")
        yield case(tf.gather_nd, X, rows)
        yield case(lambda x, i, u: tf.scatter_nd(i, u, tf.shape(x, i.dtype)), X, rows, updates)
        yield case(
            lambda *given, kinds=kinds: [getattr(tf, f"tensor_scatter_nd_{k}")(*given) for k in kinds], X, rows, updates
        )
    yield case(tf.math.invert_permutation, i32([2, 0, 3, 1]))
    yield case(lambda i, x: tf.dynamic_stitch([i, [[1]]], [x, -x[None, :1]]), i32([3, 0, 1, 2]), X)
    yield case(lambda i, x: raw.ParallelDynamicStitch(indices=[i, 1], data=[x, x[0]]), i32([2, 0]), normal(2, 3))


def segments(tf):
    math, raw, kinds = tf.math, tf.raw_ops, ("sum", "prod", "max", "min")
    for x, ids in [(X, i32([0, 0, 2, 4])), (i32([3, -8, 5]), i64([1, 1, 2])), (normal(0, 2), i32([]))]:
        yield case(lambda x, ids: [getattr(math, f"segment_{kind}")(x, ids) for kind in (*kinds, "mean")], x, ids)
    for x, ids in [(X, i32([2, -1, 0, 2])), (i32([[3, -8], [5, 1]]), i64([[1, 3], [1, -2]])), (normal(0, 2), i32([]))]:
        yield case(lambda *given: [getattr(math, f"unsorted_segment_{kind}")(*given) for kind in kinds], x, ids, i32(4))
    for count in (None, 5):
        functions = [
            partial(getattr(tf.sparse, f"segment_{kind}"), num_segments=count) for kind in ("sum", "mean", "sqrt_n")
        ]
        yield case(lambda *given, all=functions: [f(*given) for f in all], X, i32([3, 3, 0, 1]), i32([0, 2, 2, 2]))
    values = i32([[1, 1, 7], [0, 3, 1]])
    for weights in (f32([]), normal(2, 3)):
        yield case(lambda x, w: raw.Bincount(arr=x, size=4, weights=w), values, Fixed(weights))
        yield case(lambda x, w: raw.DenseBincount(input=x, size=4, weights=w), values, Fixed(weights))
    yield case(lambda x, n: raw.DenseBincount(input=x, size=n, weights=i32([]), binary_output=True), values[0], i32(9))


def selections(tf):
    for x in (i32([[0, 2, 0], [1, 0, 3]]), f32([0, np.nan]), np.zeros((2, 0), bool)):
        yield case(tf.where, x)
    yield case(lambda x: tf.boolean_mask(x, x[:, 0, 0] > 0), X)
    ties = f32([[1, 3, 3, -np.inf, 2], [0, 0, 0, 0, 0]])
    yield case(
        lambda x, k: [tf.math.top_k(x, k), tf.math.top_k(x, 0), tf.math.top_k(x, index_type=tf.int64)], ties, i32(3)
    )
    yield case(lambda x: [tf.sort(x, 0), tf.argsort(x, direction="DESCENDING", stable=True)], ties)
    scores = f32([[1, 3, 3, 2], [5, 4, 3, 2], [0, np.nan, 1, 2], [1, 2, 3, 4], [1, 2, 3, 4]])
    yield case(lambda x, targets: [tf.math.in_top_k(targets, x, k) for k in (0, 1, 3)], scores, i32([2, 2, 3, -1, 4]))
    for x in (i64([5, -1, 5, 2, -1, 5]), f32([np.nan, 0, 2, -0.0, np.nan, 2]), i32([])):
        yield case(lambda x: [tf.unique(x, tf.int64), tf.unique_with_counts(x)], x)
    yield case(partial(tf.dynamic_partition, num_partitions=3), X, i32([[0, 2, 2], [0, 0, 0], [2, 0, 2], [2, 2, 2]]))
    yield case(lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[0, 1, 1, 2.5]), f32([[-1, 0, 1], [2, 9, np.nan]]))
    edges = i32([[0, 2, 2, 5], [1, 1, 1, 1]])
    yield case(
        lambda e, x: [tf.searchsorted(e, x), tf.searchsorted(e, x, "right", tf.int64)], edges, i32([[2, 9], [1, 0]])
    )


def sparse_tensors(tf):
    raw, coordinates = tf.raw_ops, Fixed(i64([[3, 1], [0, 2], [3, 0]]), (0,))

    def to_dense(indices, values, shape=(4, 3)):
        given = {"sparse_indices": indices, "sparse_values": values, "validate_indices": False}
        return raw.SparseToDense(output_shape=tf.constant(shape, indices.dtype), default_value=9.0, **given)

    yield case(to_dense, coordinates, normal(3))
    yield case(partial(to_dense, shape=[5]), i32([1, 4]), f32(2))
    yield case(lambda i: raw.SparseReshape(input_indices=i, input_shape=[4, 3], new_shape=[2, -1, 3]), coordinates)
    for indices in (coordinates, Fixed(np.zeros((0, 2), i64), (0,))):
        fill = partial(raw.SparseFillEmptyRows, dense_shape=[5, 3], default_value=9.0)
        yield case(lambda i, x, fill=fill: fill(indices=i, values=x), indices, normal(len(indices.array)))
    sets = i32([[3, 1, 3], [7, 8, 9]]), i32([[4, 3], [1, 1]])
    for name in ("union", "intersection", "a-b", "b-a"):
        yield case(lambda a, b, name=name: raw.DenseToDenseSetOperation(set1=a, set2=b, set_operation=name), *sets)
    for options in ({}, {"merge_repeated": True}, {"merge_repeated": True, "blank_index": 0}):
        decode = partial(raw.CTCGreedyDecoder, **options)
        yield case(lambda x, n, decode=decode: decode(inputs=x, sequence_length=n), normal(9, 3, 3), i32([9, 0, 6]))


def ragged_tensors(tf):
    raw, nested = tf.raw_ops, (i64([0, 2, 2, 4]), i64([0, 1, 1, 4, 5]), counting(5, 2))
    for given in [(i32([0, 5, 2]), i32([3, 5, -3]), i32([1, 2, -2])), (f32(0), f32([1, -1]), f32(0.3))]:
        yield case(lambda a, b, c: raw.RaggedRange(starts=a, limits=b, deltas=c, Tsplits=tf.int32), *given)
    yield case(lambda a, b, x: raw.RaggedTensorToSparse(rt_nested_splits=[a, b], rt_dense_values=x), *nested)

    def gather(outer, inner, values, indices):
        given = {"params_nested_splits": [outer, inner], "params_dense_values": values, "indices": indices}
        return raw.RaggedGather(**given, OUTPUT_RAGGED_RANK=1 + indices.shape.rank)

    for indices in (i32([2, 1, 2]), i32([[0, 2], [1, 1]]), i32([])):
        yield case(gather, *nested, indices)

    def to_dense(outer, inner, values):
        ragged = tf.RaggedTensor.from_nested_row_splits(values, [outer, inner], validate=False)
        return ragged.to_tensor(), ragged.to_tensor([8.0, 9.0], shape=[4, None, 2, 2])

    def mapped(outer, inner, values):
        ragged = tf.RaggedTensor.from_nested_row_splits(values, [outer, inner], validate=False)
        sums = tf.map_fn(tf.reduce_sum, ragged.values, fn_output_signature=tf.float32)
        changed = tf.map_fn(lambda row: row[1:] * 2, ragged.values), tf.map_fn(lambda rows: -rows, ragged)
        return sums, [(y.nested_row_splits, y.flat_values) for y in changed]

    yield case(mapped, *nested[:2], Fixed(nested[2], (0,)))
    yield case(to_dense, *nested[:2], Fixed(nested[2], (0,)))
    yield case(
        lambda x, i: tf.RaggedTensor.from_value_rowids(x, i, 5, validate=False).to_tensor(), normal(3), i64([0, 3, 3])
    )


FAMILIES = [gathers_and_scatters, segments, selections, sparse_tensors, ragged_tensors]
