import numpy as np
import pytest

# Floats, the three hybrid forms, and the fully quantised ones.
SCHEMES = ["float", "hybrid", "hybrid by channel", "uint8", "int8", "int8 by channel", "int16 by channel"]


class Scheme:
    def __init__(self, models, net, name):
        self.models, self.net, self.name = models, net, name
        self.is_float = name.startswith(("float", "hybrid"))

    def data(self, scale=0.02, zero_point=-13):
        if self.is_float:
            return self.models.Type(np.float32)
        if self.name.startswith("int16"):
            return self.models.Type(np.int16, scale / 256)
        if self.name == "uint8":
            return self.models.Type(np.uint8, scale, 128 + zero_point)
        return self.models.Type(np.int8, scale, zero_point)

    def result(self):
        return self.data(0.05, 7)

    def layer(self, shape, axis):
        """Returns weights and a bias."""
        net, kind, channels = self.net, self.models.Type, shape[axis]
        if self.name == "float":
            return net.stored(shape), net.stored((channels,))
        scales = np.float32(net.rng.uniform(0.002, 0.006, channels if "channel" in self.name else 1))
        if self.name == "uint8":
            weights = net.stored(shape, kind(np.uint8, scales, 119))
        else:
            weights = net.stored(net.rng.integers(-127, 128, shape), kind(np.int8, scales, axis=axis % len(shape)))
        if self.is_float:
            return weights, net.stored((channels,))
        wide = np.int64 if self.name.startswith("int16") else np.int32
        return weights, net.stored(net.rng.integers(-9000, 9000, channels), kind(wide, scales * self.data().scale))


@pytest.fixture(params=SCHEMES)
def scheme(request, models, net):
    return Scheme(models, net, request.param)


def window(padding="SAME", strides=(1, 1), activation="NONE", **more):
    sides = dict(zip(("stride_d", "stride_h", "stride_w")[-len(strides) :], strides, strict=True))
    return {"padding": padding, "fused_activation_function": activation, **sides, **more}


def test_convolutions(scheme, net, check):
    x, result = net.input((2, 9, 8, 4), scheme.data()), scheme.result()
    net.case("CONV_2D", x, *scheme.layer((5, 3, 2, 4), 0), out=result, **window(strides=(2, 1), activation="RELU6"))
    net.case("CONV_2D", x, *scheme.layer((3, 2, 3, 4), 0), out=result, **window("VALID", dilation_w_factor=2))
    if scheme.name != "hybrid":
        net.case("CONV_2D", x, *scheme.layer((6, 1, 1, 2), 0), out=result, **window(activation="RELU"))
        options = window(strides=(2, 2), depth_multiplier=2)
        net.case("DEPTHWISE_CONV_2D", x, *scheme.layer((1, 3, 3, 8), -1), out=result, **options)
        options = window(activation="RELU_N1_TO_1", depth_multiplier=1, dilation_h_factor=2)
        net.case("DEPTHWISE_CONV_2D", x, *scheme.layer((1, 3, 2, 4), -1), out=result, **options)
    check(net)


def test_transposed_convolutions(scheme, net, check):
    x, result = net.input((2, 4, 3, 4), scheme.data()), scheme.result()
    for size, options in (((8, 5), window(strides=(2, 2))), ((10, 10), window("VALID", (2, 3), "RELU"))):
        weights, bias = scheme.layer((5, 3, 4, 4), 0)
        net.case("TRANSPOSE_CONV", [2, *size, 5], weights, x, bias, out=result, **options)
    check(net)


def test_dense_layers(scheme, net, check):
    x, result = net.input((5, 4, 12), scheme.data()), scheme.result()
    net.case("FULLY_CONNECTED", x, *scheme.layer((30, 24), 0), out=result, asymmetric_quantize_inputs=True)
    net.case("FULLY_CONNECTED", x, *scheme.layer((7, 12), 0), out=result, keep_num_dims=True)
    net.case("FULLY_CONNECTED", x, scheme.layer((9, 48), 0)[0], None, out=result, fused_activation_function="RELU")
    check(net)


def test_hybrid_layers_scale_each_row_alone(models, net, check):
    rows = net.random((4, 16)) * np.float32([[1e-3], [0], [1], [300]])
    x, weights = net.input(np.vstack([rows, abs(rows), -abs(rows)])), models.Type(np.int8, 0.01)
    for asymmetric in (False, True):
        y = net.op("FULLY_CONNECTED", x, net.stored((8, 16), weights), None, asymmetric_quantize_inputs=asymmetric)
        net.case("L2_NORMALIZATION", y)
    check(net)


def test_weights_of_four_bits(models, net, check):
    def nibbles(shape, scales):
        return net.stored_bytes(net.rng.bytes(np.prod(shape) // 2), shape, models.Type("int4", scales))

    x, result = net.input((1, 3, 3, 8), models.Type(np.int8, 0.02, 5)), models.Type(np.int8, 0.05, -3)
    bias = net.stored((4,), models.Type(np.int32, np.float32([0.05, 0.04, 0.03, 0.06]) * np.float32(0.02)))
    net.case("CONV_2D", x, nibbles((4, 2, 2, 8), [0.05, 0.04, 0.03, 0.06]), bias, out=result, **window())
    net.case("FULLY_CONNECTED", x, nibbles((6, 8), 0.05), None, out=result)
    net.case("EMBEDDING_LOOKUP", net.input([2, 0]), nibbles((3, 4), [0.1, 0.2, 0.3]), out=np.float32)
    check(net)


def test_batched_products(models, net, check):
    for kind, result in (
        (np.float32, np.float32),
        (models.Type(np.int8, 0.02, 9), models.Type(np.int8, 0.09, -5)),
        (models.Type(np.int16, 0.0001), models.Type(np.int16, 0.0007)),
    ):
        a, b = net.input((2, 1, 6, 6), kind), net.input((3, 6, 6), kind)
        net.case("BATCH_MATMUL", a, b, out=result, adj_x=True)
        net.case("BATCH_MATMUL", a, b, out=result, adj_y=True)
    weights = net.stored((8, 5), models.Type(np.int8, 0.01))
    net.case("BATCH_MATMUL", net.input((2, 3, 8)), weights, asymmetric_quantize_inputs=True)
    check(net)


def test_convolutions_of_volumes(net, check):
    x = net.input((1, 4, 5, 6, 3))
    net.case("CONV_3D", x, (2, 3, 2, 3, 4), (4,), **window(strides=(1, 2, 1), dilation_w_factor=2, activation="RELU"))
    net.case("CONV_3D", x, (2, 1, 2, 3, 4), None, **window("VALID", (2, 1, 3)))
    net.case("CONV_3D_TRANSPOSE", [1, 8, 5, 11, 2], (3, 2, 2, 2, 3), x, (2,), out=x.type, **window(strides=(2, 1, 2)))
    check(net)


@pytest.mark.parametrize("name", ["float", "uint8", "int8", "int16"])
def test_pools_and_resizing(models, net, check, name):
    x = net.input((2, 7, 6, 3), Scheme(models, net, name).data())
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D", *(["L2_POOL_2D"] if name == "float" else [])):
        net.case(kind, x, filter_height=3, filter_width=2, **window(strides=(2, 1)))
        net.case(kind, x, filter_height=2, filter_width=4, **window("VALID", (1, 3), "RELU_N1_TO_1"))
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        steps = int(name == "uint8" and kind == "RESIZE_BILINEAR")  # TFLite rounds a float32, which may be a tie
        net.case(kind, x, [14, 1], steps=steps)
        net.case(kind, x, [5, 15], align_corners=True, steps=steps)
        net.case(kind, x, [21, 4], half_pixel_centers=True, steps=steps)
    check(net)


def test_dynamic_images(models, net, check):
    for name in ("float", "int8 by channel"):
        scheme = Scheme(models, net, name)
        x, result = net.input((2, 9, 6, 4), scheme.data(), open_axes=(0, 1, 2)), scheme.result()
        y = net.op("CONV_2D", x, *scheme.layer((5, 3, 3, 4), 0), out=result, **window(strides=(2, 2)))
        net.case("AVERAGE_POOL_2D", y, filter_height=2, filter_width=2, **window(strides=(2, 2)))
        net.case("MEAN", y, [1, 2], out=scheme.data(0.03))
        size = net.op("STRIDED_SLICE", net.op("SHAPE", x, out=np.int32, out_type=2), [1], [3], [1])
        net.case("RESIZE_BILINEAR", y, size, half_pixel_centers=True)
    check(net)


def test_reductions(models, net, check):
    x, flags = net.input((3, 4, 5)), net.input((3, 4), bool)
    for kind in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
        net.case(kind, x, [0, -1, 2], keep_dims=kind == "MEAN")
    net.case("SUM", x, np.int32([]))
    net.case("SUM", net.input((0, 3)), 0)
    net.case("MEAN", net.input((6, 7), np.int32), 1)
    net.case("REDUCE_ANY", flags, 0)
    net.case("REDUCE_ALL", flags, [1], keep_dims=True)
    ties = net.input([[1, 3, 3], [2, 0, 0]])
    net.case("ARG_MAX", ties, -1, out=np.int64, output_type=4)
    net.case("ARG_MIN", ties, [1], out=np.int32, output_type=2)
    net.case("CUMSUM", x, 1)
    net.case("CUMSUM", ties, -1, exclusive=True, reverse=True)
    for name in ("uint8", "int8", "int16"):
        scheme = Scheme(models, net, name)
        q = net.input((9, 7, 7, 20), scheme.data())
        net.case("MEAN", q, [1, 2], out=scheme.data(0.003, 3), keep_dims=True)
        net.case("MEAN", q, [1])
        net.case("REDUCE_MAX", q, [0])
    check(net)


def test_segments(net, check):
    x = net.input((5, 3))
    net.case("SEGMENT_SUM", x, net.input([0, 0, 1, 2, 2]))
    for kind in ("SUM", "PROD", "MAX", "MIN"):
        net.case(f"UNSORTED_SEGMENT_{kind}", x, net.input([3, -1, 0, 3, 1]), 5)
    check(net, kernels="default")


def test_spectra(net, check):
    spectrum = net.op("RFFT2D", net.input((2, 3, 10)), [4, 8], out=np.complex64)
    for kind in ("REAL", "IMAG"):
        net.case(kind, spectrum, out=np.float32)
    spectrum = net.op("RFFT2D", net.input((3, 1, 12)), [1, 16], out=np.complex64)
    net.case("COMPLEX_ABS", net.op("RESHAPE", spectrum, [3, 9]), out=np.float32)
    check(net)
