"""Small ONNX models of one operator each, in shapes that the zoo lacks, with seeded weights and feeds."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

FOLDER = tempfile.TemporaryDirectory()
OPSET = 21


def operator(kind, *fed, stored=(), **attributes):
    """Returns a function that builds the model. An operand is a shape of random floats, or else an array."""

    def build():
        rng = np.random.default_rng(0)
        feeds = {f"x{n}": rng.standard_normal(shape, np.float32) for n, shape in enumerate(fed)}
        arrays = [rng.standard_normal(w, np.float32) / 10 if isinstance(w, tuple) else w for w in stored]
        weights = [onnx.numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(arrays)]
        node = onnx.helper.make_node(kind, [*feeds, *(weight.name for weight in weights)], ["y"], **attributes)
        inputs = [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in feeds.items()
        ]
        graph = onnx.helper.make_graph([node], kind, inputs, [onnx.helper.make_empty_tensor_value_info("y")], weights)
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
        return onnx.shape_inference.infer_shapes(model), feeds

    return build


def convolution(image, filters, window, dilation=1, groups=1):
    """A convolution whose result is as large as its image."""
    weights = (filters, image[1] // groups, *window)
    pads = [dilation * (size // 2) for size in window] * 2
    return operator("Conv", image, stored=[weights], pads=pads, dilations=[dilation] * len(window), group=groups)


MODELS = {
    "conv-1d": convolution((1, 32, 16000), 32, [7]),
    "conv-3d": convolution((1, 16, 16, 28, 28), 16, [3, 3, 3]),
    "conv-dilated": convolution((1, 96, 33, 33), 96, [3, 3], dilation=6),
    "conv-grouped": convolution((1, 128, 56, 56), 128, [3, 3], groups=32),
    "conv-to-3-channels": convolution((1, 32, 96, 96), 3, [9, 9]),
    "conv-from-3-channels": convolution((1, 3, 512, 512), 8, [3, 3]),
    "depthwise-7x7": convolution((1, 96, 56, 56), 96, [7, 7], groups=96),
    "conv-transposed": operator(
        "ConvTranspose", (1, 128, 32, 32), stored=[(128, 64, 4, 4)], strides=[2, 2], pads=[1] * 4
    ),
    "max-pool-13x13": operator("MaxPool", (1, 256, 20, 20), kernel_shape=[13, 13], pads=[6] * 4),
    "matmul-1000": operator("MatMul", (1000, 1000), (1000, 1000)),
    "matmul-narrow": operator("MatMul", (16384, 64), (64, 4)),
    "matrix-by-vector": operator("MatMul", (2048, 2048), (2048,)),
    "vector-by-matrix": operator("MatMul", (1, 2048), (2048, 2048)),
    "rows-by-transpose": operator("Gemm", (4, 384), (10000, 384), transB=1),
    "sum-first-axis": operator("ReduceSum", (128, 128, 128), stored=[np.array([0])]),
    "sum-middle-axis": operator("ReduceSum", (128, 128, 128), stored=[np.array([1])]),
    "softmax-channels": operator("Softmax", (1, 21, 256, 256), axis=1),
    "layer-norm": operator("LayerNormalization", (1024, 1000), stored=[(1000,), (1000,)]),
    "argmax": operator("ArgMax", (64, 32000), axis=1),
    "cumsum": operator("CumSum", (1024, 1024), stored=[np.array(1)]),
    "grid-sample": operator("GridSample", (1, 16, 96, 96), (1, 96, 96, 2)),
    "transpose": operator("Transpose", (1024, 1024)),
}
ON_REQUEST = {}


def load(name):
    """A model's path and feeds."""
    model, feeds = MODELS[name]()
    onnx.save(model, path := Path(FOLDER.name) / f"{name}.onnx")
    return path, feeds
