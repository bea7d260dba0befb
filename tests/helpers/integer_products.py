"""One model of many integer products, with extreme values among its data, and its exact results."""

import functools
import itertools

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

TYPES = np.uint8, np.int8


def codes(rng, dtype, *shape, limit=None):
    """Half are at an end of the range, and the first and last slices along each end axis wholly so."""
    low, high = (-limit, limit) if limit else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.where(rng.random(shape) < 0.5, rng.choice([low, high], shape), rng.integers(low, high + 1, shape))
    if len(shape) > 1 and min(shape[0], shape[-1]) > 2:
        x[0], x[..., 0], x[..., -1] = high, high, low
    return np.asarray(x, dtype)


class Products:
    def __init__(self):
        self.nodes, self.stored, self.feeds, self.results = [], {}, {}, []

    def add(self, operator, want, x, w, x_zero, w_zero, is_fed=False, **attributes):
        names = [f"{role}{len(self.nodes)}" for role in ("x", "w", "x_zero", "w_zero", "y")]
        self.feeds |= {names[0]: x, names[2]: x_zero}
        (self.feeds if is_fed else self.stored).update({names[1]: w, names[3]: w_zero})
        self.nodes.append(helper.make_node(operator, names[:4], names[4:], **attributes))
        self.results.append(want.astype(np.int32))

    def product(self, x, w, x_zero, w_zero, is_fed=False):
        want = (np.int64(x) - x_zero.reshape(-1, 1)) @ (np.int64(w) - w_zero)
        self.add("MatMulInteger", want, x, w, x_zero, w_zero, is_fed)

    def convolution(self, x, w, x_zero, w_zero, stride=1, groups=1):
        pad = w.shape[-1] // 2
        data = np.pad(np.int64(x) - x_zero, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        windows = sliding_window_view(data, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
        filters = np.split(np.int64(w) - w_zero.reshape(-1, 1, 1, 1), groups)
        parts = zip(np.split(windows, groups, 1), filters, strict=True)
        want = np.concatenate([np.einsum("nchwij,fcij->nfhw", *part) for part in parts], 1)
        self.add("ConvInteger", want, x, w, x_zero, w_zero, pads=[pad] * 4, strides=[stride] * 2, group=groups)

    def model(self):
        def described(name, x):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)

        graph = helper.make_graph(
            self.nodes,
            "products",
            list(itertools.starmap(described, self.feeds.items())),
            [described(node.output[0], y) for node, y in zip(self.nodes, self.results, strict=True)],
            [numpy_helper.from_array(x, name) for name, x in self.stored.items()],
        )
        return onnx.helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])

    def check(self, outputs):
        for node, got, want in zip(self.nodes, outputs, self.results, strict=True):
            np.testing.assert_array_equal(got, want, node.output[0], strict=True)


@functools.cache
def products():
    found, some = Products(), functools.partial(codes, np.random.default_rng(0))
    for left, right in itertools.product(TYPES, TYPES):
        found.product(some(left, 7, 37), some(right, 37, 19), some(left), some(right, 19))
    found.product(some(np.uint8, 13, 512), some(np.int8, 512, 33), np.zeros((), np.uint8), np.zeros((), np.int8))
    for limit in (64, 65):  # the largest weights that pmaddubsw can take, and the least that it cannot
        found.product(some(np.uint8, 5, 64), some(np.int8, 64, 9, limit=limit), some(np.uint8), np.zeros((), np.int8))
    found.product(some(np.int8, 1, 130), some(np.int8, 130, 17), some(np.int8), np.zeros((), np.int8))
    found.product(some(np.uint8, 9, 22), some(np.uint8, 22, 11), some(np.uint8, 9), some(np.uint8), is_fed=True)
    for channels, side, dtype in [(16, 19, np.int8), (32, 6, np.uint8), (96, 12, np.int8)]:  # Winograd's, if they fit
        x, w = some(np.uint8, 2, channels, side, side), some(dtype, 24, channels, 3, 3)
        found.convolution(x, w, np.zeros((), np.uint8), np.zeros((), dtype))
    found.convolution(some(np.int8, 2, 17, 9, 9), some(np.int8, 16, 17, 3, 3), some(np.int8), some(np.int8, 16))
    found.convolution(some(np.uint8, 2, 3, 11, 9), some(np.int8, 10, 3, 5, 5), some(np.uint8), some(np.int8), stride=2)
    for depth, groups in [(4, 2), (3, 2), (1, 8)]:
        x, w = some(np.uint8, 2, depth * groups, 5, 6), some(np.int8, 16, depth, 3, 3)
        found.convolution(x, w, some(np.uint8), some(np.int8), groups=groups)
    return found
