"""The operator library. The names here work on `te` tensors; the modules beneath are private.

In those, an operator is a function that builds nodes, and running it infers the shapes.
"""

from tilewright.ops.public import (
    add,
    avg_pool2d,
    concat,
    conv2d,
    divide,
    gelu,
    layer_norm,
    log_softmax,
    matmul,
    max,
    max_pool2d,
    mean,
    multiply,
    pad,
    relu,
    reshape,
    sigmoid,
    softmax,
    subtract,
    sum,
    transpose,
)

__all__ = [
    "add",
    "avg_pool2d",
    "concat",
    "conv2d",
    "divide",
    "gelu",
    "layer_norm",
    "log_softmax",
    "matmul",
    "max",
    "max_pool2d",
    "mean",
    "multiply",
    "pad",
    "relu",
    "reshape",
    "sigmoid",
    "softmax",
    "subtract",
    "sum",
    "transpose",
]
