"""The operators that users call, on `te` tensors, with the signatures of NumPy or PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.api.symbolic.build_context import blaming, building
from tilewright.api.symbolic.values import Size, SymbolicTensor, Value, contexts_of, lifted, listed, size_of, tensors_in
from tilewright.errors import ModelError
from tilewright.ir import builder, graph, scalar
from tilewright.ir.expr import Expr
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators import (
    activations,
    convolution,
    elementwise,
    joining,
    linalg,
    normalization,
    padding,
    pooling,
    reduction,
    views,
)
from tilewright.operators.sizes import normalize_axes, normalize_axis, require_rank
from tilewright.operators.windows import Window

Pair = int | tuple[int, int]  # for rows and columns
Axes = int | Sequence[int] | None


def add(a: SymbolicTensor | float, b: SymbolicTensor | float) -> SymbolicTensor:
    """Returns `a + b`, with shapes broadcast as in NumPy.

    Args:
        a: A tensor or a number.
        b: A tensor of the same type, or a number if `a` is a tensor.

    Example:
        >>> ops.add(te.placeholder((4, 1)), te.placeholder((3,))).shape
        (4, 3)
    """
    return _arithmetic("add", scalar.add, a, b)


def subtract(a: SymbolicTensor | float, b: SymbolicTensor | float) -> SymbolicTensor:
    """Returns `a - b`. The arguments are those of `add`."""
    return _arithmetic("subtract", scalar.sub, a, b)


def multiply(a: SymbolicTensor | float, b: SymbolicTensor | float) -> SymbolicTensor:
    """Returns `a * b`. The arguments are those of `add`."""
    return _arithmetic("multiply", scalar.mul, a, b)


def divide(a: SymbolicTensor | float, b: SymbolicTensor | float) -> SymbolicTensor:
    """Returns `a / b`. The arguments are those of `add`, but must be floats."""
    return _arithmetic("divide", scalar.div, a, b, floats=True)


def relu(x: SymbolicTensor) -> SymbolicTensor:
    """Returns `max(x, 0)` for each element."""
    return _apply("relu", elementwise.relu, x)


def gelu(x: SymbolicTensor) -> SymbolicTensor:
    """Returns `x * (1 + erf(x / sqrt(2))) / 2` for each element."""
    return _apply("gelu", lambda t: elementwise.widened(activations.gelu, t), x, floats=True)


def sigmoid(x: SymbolicTensor) -> SymbolicTensor:
    """Returns `1 / (1 + exp(-x))` for each element."""
    return _apply("sigmoid", lambda t: elementwise.widened(activations.sigmoid, t), x, floats=True)


def softmax(x: SymbolicTensor, axis: int = -1) -> SymbolicTensor:
    """Returns `exp(x)`, scaled to sum to 1 along an axis.

    Args:
        x: A tensor of floats.
        axis: The axis. A negative one counts from the end.

    Example:
        >>> probabilities = ops.softmax(te.placeholder((2, 10)))
    """
    return _apply("softmax", lambda t: normalization.softmax(t, _axes(t, axis)), x, floats=True)


def log_softmax(x: SymbolicTensor, axis: int = -1) -> SymbolicTensor:
    """Returns the logarithm of `softmax(x, axis)`, computed so that small probabilities do not underflow."""
    return _apply("log_softmax", lambda t: normalization.log_softmax(t, _axes(t, axis)), x, floats=True)


def layer_norm(
    x: SymbolicTensor,
    weight: SymbolicTensor | None = None,
    bias: SymbolicTensor | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> SymbolicTensor:
    """Normalises `x` to a mean of 0 and a variance of 1 over its last axes, and then scales and shifts it.

    Args:
        x: A tensor of floats.
        weight: What to multiply the result by.
        bias: What to add after that.
        axis: The first of the axes to normalise over.
        eps: What to add to the variance, so that it is not zero.

    Example:
        >>> ops.layer_norm(te.placeholder((2, 8)), te.placeholder((8,))).shape
        (2, 8)
    """

    def build(t: graph.Tensor, scale: graph.Tensor | None, shift: graph.Tensor | None) -> graph.Tensor:
        y = normalization.standardize(t, range(normalize_axis(axis, t.rank), t.rank), eps)[0]
        return elementwise.cast(normalization.affine(y, scale, shift), t.dtype)

    return _apply("layer_norm", build, x, optional=(weight, bias), floats=True)


def matmul(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
    """Returns the matrix product, as `numpy.matmul` does. Axes before the last two are broadcast.

    Args:
        a: A tensor of [..., M, K].
        b: A tensor of [..., K, N].

    Example:
        >>> ops.matmul(te.placeholder((5, 2, 3)), te.placeholder((3, 4))).shape
        (5, 2, 4)
    """
    return _apply("matmul", linalg.matmul, a, b)


def conv2d(
    x: SymbolicTensor,
    weight: SymbolicTensor,
    bias: SymbolicTensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> SymbolicTensor:
    """Returns a two-dimensional convolution, as PyTorch's `conv2d` does.

    Args:
        x: A tensor of [batch, channels, rows, columns].
        weight: A tensor of [filters, channels / groups, rows, columns].
        bias: A value to add for each filter.
        stride: The step between windows. Like the next two, it is one number, or a pair for rows and columns.
        padding: The number of zeros to add on each side.
        dilation: The step between the elements of a window.
        groups: The number of groups to divide the channels and the filters into.

    Example:
        >>> ops.conv2d(te.placeholder((1, 3, 32, 32)), te.placeholder((8, 3, 3, 3)), stride=2, padding=1).shape
        (1, 8, 16, 16)
    """

    def build(data: graph.Tensor, filters: graph.Tensor, shift: graph.Tensor | None) -> graph.Tensor:
        require_rank(filters, "the weights", 4, 4)
        windows = _windows(filters.shape[2:], stride, padding, dilation)
        return convolution.conv(data, filters, shift, windows, operator.index(groups))

    return _apply("conv2d", build, x, weight, optional=(bias,))


def max_pool2d(x: SymbolicTensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> SymbolicTensor:
    """Returns the greatest element of each window.

    Args:
        x: A tensor of [batch, channels, rows, columns].
        kernel_size: The size of a window. Like the next two, it is one number, or a pair for rows and columns.
        stride: The step between windows. The default is `kernel_size`.
        padding: How far the windows may reach beyond each side.

    Example:
        >>> ops.max_pool2d(te.placeholder((1, 8, 32, 32)), 2).shape
        (1, 8, 16, 16)
    """
    return _apply("max_pool2d", lambda t: pooling.max_pool(t, _pool_windows(kernel_size, stride, padding)), x)


def avg_pool2d(x: SymbolicTensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> SymbolicTensor:
    """Returns the mean of each window. The arguments are those of `max_pool2d`, and padding counts as zeros."""

    def build(t: graph.Tensor) -> graph.Tensor:
        return pooling.average_pool(t, _pool_windows(kernel_size, stride, padding), count_padding=True)

    return _apply("avg_pool2d", build, x, floats=True)


def reshape(x: SymbolicTensor, shape: Sequence[Size]) -> SymbolicTensor:
    """Returns the same elements, in row-major order, in another shape.

    Args:
        x: A tensor.
        shape: The new sizes. One may be -1, for whatever the others leave.

    Example:
        >>> ops.reshape(te.placeholder((2, 3, 4)), (2, -1)).shape
        (2, 12)
    """

    def build(t: graph.Tensor) -> graph.Tensor:
        sizes = list(map(size_of, listed(shape)))
        if -1 in sizes:
            at = sizes.index(-1)
            sizes[at] = views.missing_size(t.shape, builder.checked_shape(sizes[:at] + sizes[at + 1 :]))
        return views.reshape(t, sizes)

    return _apply("reshape", build, x, uses=listed(shape))


def transpose(x: SymbolicTensor, axes: Sequence[int] | None = None) -> SymbolicTensor:
    """Returns a tensor with its axes in another order.

    Args:
        x: A tensor.
        axes: The axis of `x` that each axis of the result is. The default reverses them.

    Example:
        >>> ops.transpose(te.placeholder((2, 3, 4)), (0, 2, 1)).shape
        (2, 4, 3)
    """

    def build(t: graph.Tensor) -> graph.Tensor:
        order = list(reversed(range(t.rank))) if axes is None else _axes(t, axes)
        return views.transpose(t, order)

    return _apply("transpose", build, x)


def concat(tensors: Sequence[SymbolicTensor], axis: int = 0) -> SymbolicTensor:
    """Joins tensors end to end.

    Args:
        tensors: Tensors of one type, whose shapes differ only along `axis`.
        axis: The axis to join along.

    Example:
        >>> ops.concat([te.placeholder((2, 3)), te.placeholder((2, 5))], axis=1).shape
        (2, 8)
    """
    return _apply("concat", lambda *parts: joining.concat(parts, operator.index(axis)), *listed(tensors))


def pad(x: SymbolicTensor, pad_width: int | Sequence[tuple[int, int]], value: float = 0) -> SymbolicTensor:
    """Surrounds a tensor with a constant.

    Args:
        x: A tensor.
        pad_width: One amount for every side, or a pair (before, after) for each axis.
        value: The constant.

    Example:
        >>> ops.pad(te.placeholder((2, 3)), [(0, 0), (1, 2)]).shape
        (2, 6)
    """

    def build(t: graph.Tensor) -> graph.Tensor:
        widths = pad_width if isinstance(pad_width, Sequence) else [(pad_width, pad_width)] * t.rank
        if len(widths) != t.rank or not all(isinstance(pair, Sequence) for pair in widths):
            raise ModelError(f"pad_width must have a pair for each of {t.rank} axes, but is {pad_width!r}")
        return padding.pad(t, [_pair(pair, "pad_width") for pair in widths], _number(value, t))

    return _apply("pad", build, x)


def sum(x: SymbolicTensor, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the sum over some axes, in the type of `x`.

    Args:
        x: A tensor.
        axis: An axis, or a list of them. The default is all.
        keepdims: Whether to keep those axes, with a size of 1.

    Example:
        >>> ops.sum(te.placeholder((2, 3)), axis=1, keepdims=True).shape
        (2, 1)
    """
    return _apply("sum", lambda t: reduction.reduce(SUM, t, _axes(t, axis), keepdims), x)


def mean(x: SymbolicTensor, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the mean of a tensor of floats over some axes. The arguments are those of `sum`."""
    return _apply("mean", lambda t: reduction.mean(t, _axes(t, axis), keepdims), x, floats=True)


def max(x: SymbolicTensor, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the greatest element over some axes. The arguments are those of `sum`."""
    return _apply("max", lambda t: reduction.reduce(MAXIMUM, t, _axes(t, axis), keepdims), x)


def _apply(
    name: str,
    build: Callable[..., graph.Tensor],
    *operands: object,
    optional: Sequence[SymbolicTensor | None] = (),
    uses: Sequence[object] = (),
    floats: bool = False,
) -> SymbolicTensor:
    """Calls `build` on the IR's tensors, which must be of one type. `uses` holds any other sizes that it takes."""
    with blaming(f"ops.{name}"):
        tensors = tensors_in([*operands, *(x for x in optional if x is not None)], "the operands")
        types = list(dict.fromkeys(x._ir.dtype for x in tensors))
        if len(types) > 1 or (floats and not types[0].is_float):
            raise ModelError(f"the operands must be {'floats ' if floats else ''}of one type, but have {types}")
        with building(graph.Origin(name, f"ops.{name}"), contexts_of([*tensors, *uses])) as context:
            result = build(*(x._ir for x in tensors[: len(operands)]), *(x and x._ir for x in optional))
    if all(result is not x._ir for x in tensors):
        context.names[result] = name
    return SymbolicTensor(result, context, name)


def _arithmetic(
    name: str, function: Callable[[Expr, Expr], Expr], a: Any, b: Any, floats: bool = False
) -> SymbolicTensor:
    def with_number(t: graph.Tensor) -> graph.Tensor:
        if isinstance(a, SymbolicTensor):
            return elementwise.elementwise(lambda v: function(v, _number(b, t)), t)
        return elementwise.elementwise(lambda v: function(_number(a, t), v), t)

    if isinstance(a, SymbolicTensor) == isinstance(b, SymbolicTensor):
        return _apply(name, lambda x, y: elementwise.elementwise(function, x, y), a, b, floats=floats)
    return _apply(name, with_number, a if isinstance(a, SymbolicTensor) else b, floats=floats)


def _number(value: Value, beside: graph.Tensor) -> Expr:
    if not (number := lifted(value, beside.dtype)).is_const:
        raise ModelError(f"a plain number is expected, not the expression {value}")
    return scalar.cast(number, beside.dtype)


def _axes(x: graph.Tensor, axis: Axes) -> list[int]:
    return normalize_axes(range(x.rank) if axis is None else map(operator.index, listed(axis)), x.rank)


def _pair(value: Pair, what: str) -> tuple[int, int]:
    numbers = list(map(operator.index, listed(value)))
    if len(numbers) not in (1, 2) or min(numbers) < 0:
        raise ModelError(f"{what} must be one or two numbers that are not negative, but is {value!r}")
    return numbers[0], numbers[-1]


def _windows(sizes: Sequence[int | Expr], stride: Pair, margin: Pair, dilation: Pair) -> list[Window]:
    margins = _pair(margin, "padding")
    return list(map(Window, sizes, _pair(stride, "stride"), _pair(dilation, "dilation"), margins, margins))


def _pool_windows(size: Pair, stride: Pair | None, margin: Pair) -> list[Window]:
    return _windows(_pair(size, "kernel_size"), size if stride is None else stride, margin, dilation=1)
