import numpy as np


def test_views(net, check):
    x = net.input((2, 1, 3, 4))
    net.case("RESHAPE", x, [4, -1])
    net.case("RESHAPE", x, new_shape=[-1, 2, 2])
    net.case("RESHAPE", x, net.input([3, -1]))
    net.case("RESHAPE", net.input((1, 1)), np.int32([]))
    net.case("SQUEEZE", x)
    net.case("SQUEEZE", x, squeeze_dims=[-3, 1])
    net.case("EXPAND_DIMS", x, -1)
    net.case("TRANSPOSE", x, [3, 0, -2, 1])
    net.case("BROADCAST_TO", x, [2, 2, 5, 3, 4])
    net.case("REVERSE_V2", x, [-1])
    net.case("TILE", x, [1, 3, 2, 1])
    net.case("SPLIT", 3, x, out=[x.type] * 2, num_splits=2)
    net.case("SPLIT_V", x, [1, -1, 0], -1, out=[x.type] * 3, num_splits=3)
    net.case("UNPACK", x, out=[x.type] * 3, num=3, axis=-2)
    net.case("PACK", x, x, values_count=2, axis=-1)
    net.case("CONCATENATION", x, net.input((2, 0, 3, 4)), (2, 2, 3, 4), axis=-3)
    check(net)


def test_slices(net, check):
    x = net.input((4, 5, 6))
    net.case("SLICE", x, [1, 0, 2], [-1, 3, 0])
    net.case("SLICE", x, net.input([1, 0, 2]), net.input([2, -1, 3]))
    net.case("STRIDED_SLICE", x, [1, -1, 9], [9, -9, 0], [2, -2, -1])
    net.case("STRIDED_SLICE", x, [-1, 2], [0, 3], [1, -1], shrink_axis_mask=1, end_mask=2)
    net.case("STRIDED_SLICE", x, [0, 0, 1], [0, 0, 4], [1, 1, 2], new_axis_mask=1, ellipsis_mask=2)
    net.case("STRIDED_SLICE", x, [3, 1, 0], [1, 4, 6], [1, 1, 1], begin_mask=2)
    net.case("STRIDED_SLICE", x, [1, 1, 2], [2, 3, 2], [1, 1, 1], offset=True)
    net.case("STRIDED_SLICE", x, net.input([2, 1]), net.input([3, 4]), [1, 1], shrink_axis_mask=1)
    net.case("DYNAMIC_UPDATE_SLICE", x, (2, 5, 3), net.input([3, 1, -2]))
    check(net)


def test_padding_and_blocks(models, net, check):
    for kind in (np.float32, models.Type(np.int8, 0.1, -7)):
        x = net.input((2, 4, 6, 4), kind)
        margins = [[0, 1], [2, 0], [1, 3], [0, 0]]
        net.case("PAD", x, margins)
        net.case("PADV2", x, margins, net.stored(3, kind))
        net.case("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 1], [0, 3]])
    net.case("MIRROR_PAD", x, margins, mode="REFLECT")
    net.case("MIRROR_PAD", x, [[2, 2], [0, 4], [1, 0], [0, 0]], mode="SYMMETRIC")
    net.case("BATCH_TO_SPACE_ND", x, [1, 2], [[1, 0], [2, 3]])
    net.case("SPACE_TO_DEPTH", x, block_size=2)
    net.case("DEPTH_TO_SPACE", net.input((1, 2, 3, 8)), block_size=2)
    net.case("DILATE", net.input((2, 3)), [3, 2], 0.5)
    net.case("REVERSE_SEQUENCE", net.input((4, 3, 2)), net.input([4, 0, 2]), seq_dim=0, batch_dim=1)
    net.case("MATRIX_DIAG", net.input((2, 3)))
    net.case("MATRIX_SET_DIAG", net.input((2, 3, 4)), (2, 3))
    a, b = (net.input((9, 9), models.Type(np.uint8, *pair)) for pair in ((0.1, 100), (0.03, 7)))
    net.case("CONCATENATION", a, b, out=models.Type(np.uint8, 0.07, 90), axis=1)
    check(net)


def test_indexing(models, net, check):
    x, indices = net.input((3, 4, 5)), net.input([[2, 0], [1, 1], [0, 2]])
    net.case("GATHER", x, indices, axis=-1)
    net.case("GATHER", x, indices, axis=2, batch_dims=1)
    net.case("GATHER", x, np.int64(1))
    net.case("GATHER", net.stored(["a", "", "é"], object), indices)
    net.case("GATHER_ND", x, indices)
    net.case("EMBEDDING_LOOKUP", net.input([2, 2, 0]), x, out=np.float32)
    for scales in (0.1, [0.1, 0.2, 0.3]):
        net.case(
            "EMBEDDING_LOOKUP", net.input([2, 1]), net.stored((3, 4), models.Type(np.int8, scales)), out=np.float32
        )
    net.case("SCATTER_ND", net.input([[1], [3], [1]]), net.input((3, 2)), [4, 2], out=np.float32)
    net.case("SPARSE_TO_DENSE", indices, [3, 3], net.input((3,)), -1.0, out=np.float32)
    net.case("SPARSE_TO_DENSE", net.input([1, 3]), [5], 7, 0)
    net.case("ONE_HOT", net.input([[0, -1], [2, 3]]), 3, 5.0, -1.0, out=np.float32, axis=-1)
    net.case("ONE_HOT", indices, 3, 1, 0, axis=1)
    net.case("WHERE", net.input((3, 4), bool), out=np.int64)
    net.case("TOPK_V2", net.input([[1.0, 3.0, 3.0, -2.0], [0.0, 0.0, 5.0, 0.0]]), 3, out=[np.float32, np.int32])
    net.case("UNIQUE", net.input([4, 1, 4, 9, 1]), out=[np.int32, np.int64], idx_out_type=4)
    check(net)


def test_tensors_from_sizes(net, check):
    x = net.input((3, 5, 4), open_axes=(0, 1))
    shape = net.case("SHAPE", x, out=np.int32, out_type=2)
    batch, length, _ = net.op("UNPACK", shape, out=[np.int32] * 3, num=3)
    net.case("RESHAPE", x, net.op("PACK", net.op("MUL", batch, length), -1, values_count=2))
    net.case("RANGE", 1, net.op("FLOOR_DIV", net.op("ADD", length, 4), 2), 1)
    net.case("RANGE", net.input(2.0), -1.0, -0.7)
    net.case("FILL", shape, net.input(1.5), out=np.float32)
    net.case("RANK", x, out=np.int32)
    net.case("BROADCAST_ARGS", shape, [2, 1, 1, 4])
    check(net)


def test_operators_of_stablehlo(net, check):
    def combining(kind):
        body = net.subgraph()
        old, new = body.input(0.0), body.input(0.0)
        body.output(body.op(kind, old, new) if kind else new)
        return body.position

    x, starts = net.input((4, 5, 3)), net.input([[0, 3, 9], [1, 1, 0]])
    for kind in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        net.case(f"STABLEHLO_{kind}", x, (4, 5, 3))
    net.case(
        "STABLEHLO_PAD", x, 0.5, edge_padding_low=[1, -2, 0], edge_padding_high=[0, 2, -1], interior_padding=[0, 2, 1]
    )
    windows = {"window_dimensions": [2, 3, 1], "window_strides": [1, 2, 1], "window_dilations": [2, 1, 1]}
    windows |= {"base_dilations": [1, 2, 1], "padding": [1, 0, 0, 2, 0, 0]}
    net.case("STABLEHLO_REDUCE_WINDOW", x, -0.5, body_subgraph_index=combining("STABLEHLO_MAXIMUM"), **windows)
    axes = {"offset_dims": [1, 2], "collapsed_slice_dims": [0], "start_index_map": [1, 0], "index_vector_dim": 0}
    net.case("STABLEHLO_GATHER", x, starts, shape=(3, 2, 3), slice_sizes=[1, 2, 3], **axes)
    axes = {"update_window_dims": [1, 2], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [1, 0]}
    for kind in (None, "STABLEHLO_ADD"):
        net.case("STABLEHLO_SCATTER", x, starts, (3, 2, 3), update_computation_subgraph_index=combining(kind), **axes)
    check(net, kernels="default")
