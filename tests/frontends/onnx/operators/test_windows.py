"""Convolutions and pools."""

import numpy as np
import pytest
from operator_checks import check, check_refused
from reference import parse
from small_models import model, noise

import tilewright as tw
from tilewright.errors import Error, InputError, ModelError


@pytest.mark.parametrize(
    ("attributes", "data", "weights", "filters"),
    [
        ("strides=[8], pads=[4,4]", (2, 3, 5), (3, 2, 16), 2),
        ("strides=[3], pads=[4,1], output_padding=[2], group=2", (1, 4, 5), (4, 3, 4), 6),
        ("strides=[3,4], dilations=[2,6], pads=[1,2,0,3]", (1, 2, 3, 4), (2, 2, 4, 3), 2),
        ("strides=[3,1], dilations=[1,2], pads=[0,5,0,0]", (1, 2, 3, 4), (2, 1, 2, 3), 1),
        ('strides=[2], auto_pad="SAME_LOWER"', (1, 2, 4), (2, 2, 3), 2),
        ("strides=[2], output_shape=[8]", (1, 2, 4), (2, 2, 5), 2),
    ],
)
def test_conv_transpose(attributes, data, weights, filters):
    feeds = {"x": noise(*data), "w": noise(*weights), "b": noise(filters)}
    check(model(f"y = ConvTranspose<{attributes}>(x, w, b)", feeds), feeds)


def test_conv_transpose_of_an_empty_batch():
    feeds = {"x": noise(0, 2, 3), "w": noise(2, 1, 2)}
    check(model("y = ConvTranspose<strides=[2]>(x, w)", feeds), feeds, [noise(0, 1, 6)])


def test_deform_conv_with_groups():
    feeds = {"x": noise(2, 4, 4, 5), "w": noise(2, 2, 2, 2), "o": 2 * noise(2, 16, 2, 3), "b": noise(2)}
    feeds["m"] = noise(2, 8, 2, 3)
    node = "y = DeformConv<group=2, offset_group=2, strides=[2,1], dilations=[1,2], pads=[1,0,0,0]>(x, w, o, b, m)"
    check(model(node, feeds), feeds, opset=19)


def test_deform_conv_learns_offsets_that_start_at_zero():
    """Each point then lies on a pixel, and takes the slope towards the next one."""
    x, offsets = noise(1, 1, 4, 5), np.zeros((1, 2, 4, 5), np.float32)
    feeds = {"x": x, "w": np.ones((1, 1, 1, 1), np.float32), "o": offsets}
    source = parse(
        """(float[1,1,4,5] x, float[1,1,1,1] w, float[1,2,4,5] o) => (float y) {
            d = DeformConv(x, w, o)  y = ReduceSum<keepdims=0>(d) }""",
        opset=19,
    )
    (got,) = tw.compile(tw.grad(tw.from_onnx(source), wrt=["o"])).run(feeds)
    slopes = [np.diff(x[0, 0], axis=axis, append=0) for axis in (0, 1)]
    np.testing.assert_allclose(got[0], slopes, atol=1e-6)


def test_col2im():
    feeds = {"x": noise(1, 8, 6), "image": np.array([4, 5]), "block": np.array([2, 2])}
    check(model("y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,0,0]>(x, image, block)", feeds), feeds)


@pytest.mark.parametrize(
    "pool",
    [
        'MaxPool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER">',
        "AveragePool<kernel_shape=[2,3], strides=[2,3], pads=[1,1,1,0], ceil_mode=1>",
        "AveragePool<kernel_shape=[2,3], strides=[2,3], pads=[1,1,1,0], ceil_mode=1, count_include_pad=1>",
        "LpPool<kernel_shape=[2,2], dilations=[2,1], p=3>",
        "GlobalLpPool",
        "GlobalMaxPool",
    ],
)
def test_pool(pool):
    feeds = {"x": noise(2, 2, 5, 7)}
    check(model(f"y = {pool}(x)", feeds), feeds, opset=19)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices_take_the_first_of_equals(order):
    feeds = {"x": noise(2, 2, 4, 5).round()}
    node = f"y, i = MaxPool<kernel_shape=[2,3], strides=[2,2], pads=[1,1,0,0], ceil_mode=1, storage_order={order}>(x)"
    check(model(node, feeds, "float[] y, int64[] i"), feeds)


@pytest.mark.parametrize(
    ("node", "feeds", "error", "message"),
    [
        ("ConvTranspose(x, w)", {"x": noise(1, 2, 3), "w": noise(3, 1, 2)}, ModelError, "channels"),
        ("ConvTranspose<pads=[3,3]>(x, w)", {"x": noise(1, 1, 2), "w": noise(1, 1, 2)}, ModelError, "negative"),
        ("MaxPool<kernel_shape=[5]>(x)", {"x": noise(1, 1, 2)}, ModelError, "does not fit"),
        ("MaxUnpool<kernel_shape=[2]>(x, i)", {"x": noise(1, 1, 1), "i": np.array([[[2]]])}, InputError, "outside"),
        ("Col2Im(x, i, b)", {"x": noise(1, 2, 3), "i": np.array([9]), "b": np.array([2])}, Error, "blocks"),
        ("DeformConv(x, x, x)", {"x": noise(1, 1, 2, 2)}, ModelError, "offsets"),
    ],
)
def test_refusals(node, feeds, error, message):
    check_refused(model(f"y = {node}", feeds), feeds, error, message, opset=19)
