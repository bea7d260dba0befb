"""Products, convolutions, pools, norms, recurrent cells and fake quantisation."""

import itertools
from functools import partial

import numpy as np

from tensorflow_cases.case import Fixed, case, f32, i32, normal, uniform

IMAGES, VOLUMES = Fixed(normal(2, 7, 6, 4), (0, 1, 2)), Fixed(normal(1, 4, 5, 3, 2), (0, 1, 2, 3))
PADDINGS = ("SAME", "VALID", [[0, 0], [2, 1], [0, 1], [0, 0]])


def channels_first(tf, function):
    """Returns a case for a function of images and a data format. On a CPU, TensorFlow may have only NHWC."""
    return case(
        lambda x: function(tf.transpose(x, [0, 3, 1, 2]), data_format="NCHW"),
        IMAGES,
        reference=lambda x: tf.transpose(function(x, data_format="NHWC"), [0, 3, 1, 2]),
    )


def internal_operator(name, inputs, **attributes):
    """Adds a node that only TensorFlow's optimiser writes, and that has no function in Python."""
    from tensorflow.python.framework import op_def_library, op_def_registry

    inferred = ("num_host_args", "TArgs")
    defaults = {
        attribute.name: None
        for attribute in op_def_registry.get(name).attr
        if attribute.HasField("default_value") and attribute.name not in inferred
    }
    return op_def_library.apply_op(name, **inputs, **(defaults | attributes))


def products(tf):
    raw = tf.raw_ops
    for flags in itertools.product((False, True), repeat=2):
        yield case(lambda a, b, f=flags: tf.matmul(a, b, *f), normal(3, 3), normal(3, 3, seed=1))
        yield case(
            lambda a, b, f=flags: raw.BatchMatMulV2(x=a, y=b, adj_x=f[0], adj_y=f[1]),
            normal(2, 1, 3, 3),
            normal(4, 3, 3),
        )
    yield case(tf.linalg.cross, normal(2, 3), normal(2, 3, seed=1))
    yield case(tf.matmul, normal(2, 0), normal(0, 3))
    yield case(lambda a, b: raw.BatchMatMul(x=a, y=b), i32([[[1, -2]]]), i32([[[3], [4]]]))
    yield case(lambda a, b: raw.BatchMatMulV3(x=a, y=b, Tout=tf.int32), np.int8([[100, -128]]), np.int8([[99], [-128]]))
    yield case(partial(tf.einsum, "...ik,jk->j...i"), normal(2, 3, 4), normal(5, 4))
    yield case(
        lambda x: [tf.einsum("iij->j", x), tf.einsum("iij->ji", x), tf.linalg.det(tf.transpose(x))], normal(3, 3, 2)
    )
    for operators in (["BiasAdd"], ["BiasAdd", "Relu6"], ["BiasAdd", "LeakyRelu"]):

        def fused(x, operators=operators):
            common = {"fused_ops": operators, "leakyrelu_alpha": 0.3}
            rows = {"a": x[0, 0], "b": normal(3, 4), "args": [tf.constant(normal(3))]}
            images = {"input": x, "filter": normal(2, 2, 4, 3), "args": [tf.constant(normal(3))], "host_args": []}
            return [
                internal_operator("_FusedMatMul", rows, transpose_b=True, **common),
                internal_operator("_FusedConv2D", images, num_args=1, strides=[1, 2, 1, 1], padding="SAME", **common),
            ]

        def apart(x, activation=operators[-1]):
            after = {"BiasAdd": tf.identity, "Relu6": tf.nn.relu6, "LeakyRelu": partial(tf.nn.leaky_relu, alpha=0.3)}
            both = [x[0, 0] @ normal(3, 4).T, tf.nn.conv2d(x, normal(2, 2, 4, 3), [2, 1], "SAME")]
            return [after[activation](y + normal(3)) for y in both]

        yield case(fused, IMAGES, reference=apart)


def convolutions(tf):
    raw, nn, weights = tf.raw_ops, tf.nn, normal(3, 2, 4, 6)
    for padding in PADDINGS:
        yield case(partial(nn.conv2d, filters=weights, strides=[2, 3], padding=padding), IMAGES)
        yield case(partial(nn.conv2d, filters=weights, strides=1, padding=padding, dilations=[2, 3]), IMAGES)
        yield case(
            partial(nn.depthwise_conv2d, filter=normal(3, 2, 4, 2), strides=[1, 2, 2, 1], padding=padding), IMAGES
        )
    yield case(partial(nn.conv2d, strides=1, padding="SAME"), IMAGES, Fixed(normal(2, 2, 2, 6)))  # in two groups
    yield case(partial(nn.conv2d, filters=weights[..., :4], strides=1, padding="SAME"), Fixed(normal(0, 3, 3, 4), (0,)))
    yield channels_first(tf, partial(nn.conv2d, filters=weights, strides=[2, 1], padding="SAME"))
    yield channels_first(tf, partial(nn.depthwise_conv2d, filter=weights, strides=[1] * 4, padding="VALID"))
    yield case(partial(nn.depthwise_conv2d, filter=weights, strides=[1] * 4, padding="SAME", dilations=[2, 3]), IMAGES)
    yield case(partial(nn.convolution, filters=weights, padding="VALID", dilations=2), Fixed(IMAGES.array))
    yield case(lambda x: nn.convolution(x[0], weights[0], padding="SAME", dilations=3), IMAGES)
    yield case(partial(nn.conv3d, filters=normal(2, 3, 1, 2, 3), strides=[1, 2, 1, 2, 1], padding="SAME"), VOLUMES)
    general = partial(raw.Conv, strides=[1, 2, 1, 1], padding="SAME")
    yield case(lambda x: general(input=tf.stack([x, -x]), filter=weights, batch_dims=2), IMAGES)
    halves = weights[:, :, :2]
    yield case(
        lambda x: general(input=x, filter=halves, groups=2),
        IMAGES,
        reference=lambda x: nn.conv2d(x, halves, [2, 1], "SAME"),
    )

    def dilated_depthwise(x):
        return raw.DepthwiseConv2dNative(
            input=x, filter=weights, strides=[1] * 4, padding="SAME", dilations=[1, 2, 3, 1]
        )

    yield case(
        dilated_depthwise, IMAGES, reference=lambda x: nn.depthwise_conv2d(x, weights, [1] * 4, "SAME", None, [2, 3])
    )


def transposed_convolutions(tf):
    raw, nn, weights = tf.raw_ops, tf.nn, normal(3, 2, 3, 4)
    for padding, lengths in zip(PADDINGS, [(13, 18), (16, 17), (12, 16)], strict=True):
        shape = [2, *lengths, 3]
        yield case(
            partial(nn.conv2d_transpose, filters=weights, output_shape=shape, strides=[2, 3], padding=padding), IMAGES
        )
    yield case(
        lambda x: nn.conv2d_transpose(x, normal(4, 4, 3, 4), tf.shape(x) * [1, 2, 2, 0] + [0, 0, 0, 3], 2), IMAGES
    )
    backward = partial(raw.Conv2DBackpropInput, filter=weights, strides=[1, 2, 2, 1], padding="SAME")
    yield case(lambda x, sizes: backward(input_sizes=sizes, out_backprop=x), IMAGES, Fixed(i32([14, 11])))

    def dilated(x, data_format):
        shape = [2, 11, 8, 3] if data_format == "NHWC" else [2, 3, 11, 8]
        return nn.conv2d_transpose(x, weights, shape, 1, "VALID", data_format, dilations=2)

    yield channels_first(tf, dilated)
    yield case(lambda x: nn.conv3d_transpose(x, normal(2, 3, 1, 3, 2), [1, 8, 5, 5, 3], [2, 1, 2]), VOLUMES)
    depthwise = partial(raw.DepthwiseConv2dNativeBackpropInput, filter=normal(3, 2, 2, 2), strides=[1, 2, 2, 1])
    yield case(lambda x: depthwise(input_sizes=[2, 14, 11, 2], out_backprop=x, padding="SAME"), IMAGES)


def pools(tf):
    raw, nn = tf.raw_ops, tf.nn
    for padding in PADDINGS:
        yield case(partial(nn.max_pool2d, ksize=[3, 2], strides=[2, 1], padding=padding), IMAGES)
    for padding in PADDINGS[:2]:
        yield case(partial(nn.avg_pool2d, ksize=[4, 2], strides=[2, 3], padding=padding), IMAGES)
        yield case(
            lambda x, p=padding: [f(x, [3, 2, 2], [1, 2, 2], p) for f in (nn.max_pool3d, nn.avg_pool3d)], VOLUMES
        )
        window = {"strides": [1, 2, 1, 1], "rates": [1, 1, 2, 1], "padding": padding}
        yield case(
            lambda x, w, window=window: raw.Dilation2D(input=x, filter=w, **window), IMAGES, Fixed(normal(3, 2, 4))
        )
        yield case(partial(tf.image.extract_patches, sizes=[1, 2, 3, 1], **window), IMAGES)
    yield case(lambda x: tf.extract_volume_patches(x, [1, 2, 3, 1, 1], [1, 1, 2, 2, 1], "SAME"), VOLUMES)
    for function in (nn.max_pool2d, nn.avg_pool2d):
        yield channels_first(tf, partial(function, ksize=[3, 2], strides=[2, 1], padding="SAME"))
    yield case(lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1, 3, 1, 1], padding="SAME"), IMAGES)
    yield case(lambda x: raw.MaxPool(input=x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"), IMAGES)
    for counts_batch in (False, True):
        with_positions = partial(nn.max_pool_with_argmax, ksize=3, strides=2, padding="SAME")
        yield case(partial(with_positions, include_batch_in_index=counts_batch), np.round(IMAGES.array))


def norms(tf):
    raw, nn = tf.raw_ops, tf.nn
    logits = f32([[1, 2, -np.inf], [300, -300, 0], [np.nan] * 3])
    yield case(lambda x: [nn.softmax(x), nn.log_softmax(x), nn.softmax(x[:0])], logits)
    stored = {"scale": normal(4), "offset": normal(4, seed=1), "mean": normal(4, seed=2), "variance": uniform(4)}
    for function in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3):
        yield case(lambda x, f=function: f(x=x, is_training=False, epsilon=0.1, **stored)[:3], IMAGES)
    for share in (1.0, 0.25):
        yield case(lambda x, share=share: raw.FusedBatchNormV3(x=x, exponential_avg_factor=share, **stored)[:3], IMAGES)
    yield channels_first(tf, lambda x, data_format: raw.FusedBatchNormV3(x=x, data_format=data_format, **stored)[0])
    yield case(lambda x: [nn.lrn(x), nn.lrn(x, 1, 2.0, 0.3, 0.75)], IMAGES)
    yield case(lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y), normal(2, 3), uniform(2, 3))
    yield case(lambda x, y: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=y), normal(2, 3), i32([2, 0]))


def recurrent_cells(tf):
    raw, states = tf.raw_ops, (Fixed(normal(2, 3) * 3, (0,)), Fixed(normal(2, 3, seed=1), (0,)))
    stored = {
        "w": normal(7, 12),
        "b": normal(12),
        **{name: normal(3, seed=n) for n, name in enumerate(("wci", "wcf", "wco"))},
    }
    for options in ({}, {"use_peephole": True, "cell_clip": 0.8}):
        given = stored | options

        def whole(x, c, h, given=given):
            return [f(seq_len_max=4, x=x, cs_prev=c, h_prev=h, **given) for f in (raw.BlockLSTM, raw.BlockLSTMV2)]

        yield case(
            lambda x, c, h, g=given: raw.LSTMBlockCell(x=x, cs_prev=c, h_prev=h, forget_bias=0.5, **g),
            normal(2, 4),
            *states,
        )
        yield case(whole, normal(4, 2, 4), *states)
    yield case(
        lambda n, x, c, h: raw.BlockLSTM(seq_len_max=n, x=x, cs_prev=c, h_prev=h, **stored).h,
        np.int64(2),
        normal(4, 2, 4),
        *states,
    )
    gru = {"w_ru": normal(7, 6), "w_c": normal(7, 3), "b_ru": normal(6), "b_c": normal(3)}
    yield case(lambda x, h: raw.GRUBlockCell(x=x, h_prev=h, **gru), normal(2, 4), states[1])


def fake_quantization(tf):
    raw, module, x = tf.raw_ops, tf.quantization, normal(30, 3) * 2
    halves = f32(np.arange(-8, 9) / 2)
    for options in ({}, {"num_bits": 3, "narrow_range": True}, {"num_bits": 12}):
        yield case(partial(module.fake_quant_with_min_max_args, min=-1.3, max=2.1, **options), x)
        yield case(
            partial(module.fake_quant_with_min_max_vars_per_channel, **options),
            x,
            Fixed(f32([-1, 0.5, -3])),
            Fixed(f32([2, 3, -1])),
        )
    for ends in f32([[-3, 4], [0, 0]]):
        yield case(partial(module.fake_quant_with_min_max_vars, num_bits=3), halves, *ends)
    for options in ({}, {"signed_input": False, "num_bits": 4}, {"narrow_range": True}, {"num_bits": 11}):
        for given in (False, True):
            quantize = partial(raw.QuantizeAndDequantizeV2, input_min=-1.5, input_max=1.2, range_given=given, **options)
            yield case(lambda x, quantize=quantize: quantize(input=x), x)
    for mode in ("HALF_UP", "HALF_TO_EVEN"):
        quantize = partial(raw.QuantizeAndDequantizeV4, input_min=-4.0, input_max=3.0, num_bits=3, range_given=True)
        yield case(lambda x, quantize=quantize, mode=mode: quantize(input=x, round_mode=mode), halves)
    for given in (False, True):
        quantize = partial(
            raw.QuantizeAndDequantizeV3, input_min=[-1.0, -2, 0], input_max=[2.0, 1, 3], num_bits=5, axis=1
        )
        yield case(lambda x, quantize=quantize, given=given: quantize(input=x, range_given=given), x)


FAMILIES = [products, convolutions, transposed_convolutions, pools, norms, recurrent_cells, fake_quantization]
