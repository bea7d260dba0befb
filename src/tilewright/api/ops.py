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
    """Here and in `subtract`, `multiply` and `divide`, shapes broadcast, and one operand may be a number."""
    return _arithmetic("add", scalar.add, a, b)


def subtract(a: SymbolicTensor | float, b: SymbolicTensor | float) -> SymbolicTensor:
    return _arithmetic("subtract", scalar.sub, a, b)


def multiply(a: SymbolicTensor | float, b: SymbolicTensor | float) -> SymbolicTensor:
    return _arithmetic("multiply", scalar.mul, a, b)


def divide(a: SymbolicTensor | float, b: SymbolicTensor | float) -> SymbolicTensor:
    return _arithmetic("divide", scalar.div, a, b, floats=True)


def relu(x: SymbolicTensor) -> SymbolicTensor:
    return _apply("relu", elementwise.relu, x)


def gelu(x: SymbolicTensor) -> SymbolicTensor:
    return _apply("gelu", lambda t: elementwise.widened(activations.gelu, t), x, floats=True)


def sigmoid(x: SymbolicTensor) -> SymbolicTensor:
    return _apply("sigmoid", lambda t: elementwise.widened(activations.sigmoid, t), x, floats=True)


def softmax(x: SymbolicTensor, axis: int = -1) -> SymbolicTensor:
    return _apply("softmax", lambda t: normalization.softmax(t, _axes(t, axis)), x, floats=True)


def log_softmax(x: SymbolicTensor, axis: int = -1) -> SymbolicTensor:
    return _apply("log_softmax", lambda t: normalization.log_softmax(t, _axes(t, axis)), x, floats=True)


def layer_norm(
    x: SymbolicTensor,
    weight: SymbolicTensor | None = None,
    bias: SymbolicTensor | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> SymbolicTensor:
    """Normalises over `axis` and all the axes after it."""

    def build(t: graph.Tensor, scale: graph.Tensor | None, shift: graph.Tensor | None) -> graph.Tensor:
        y = normalization.standardize(t, range(normalize_axis(axis, t.rank), t.rank), eps)[0]
        return elementwise.cast(normalization.affine(y, scale, shift), t.dtype)

    return _apply("layer_norm", build, x, optional=(weight, bias), floats=True)


def matmul(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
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
    """`x` is [batch, channels, rows, columns], and `weight` is [filters, channels / groups, rows, columns]."""

    def build(data: graph.Tensor, filters: graph.Tensor, shift: graph.Tensor | None) -> graph.Tensor:
        require_rank(filters, "the weights", 4, 4)
        windows = _windows(filters.shape[2:], stride, padding, dilation)
        return convolution.conv(data, filters, shift, windows, operator.index(groups))

    return _apply("conv2d", build, x, weight, optional=(bias,))


def max_pool2d(x: SymbolicTensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> SymbolicTensor:
    """The stride is by default the window's size."""
    return _apply("max_pool2d", lambda t: pooling.max_pool(t, _pool_windows(kernel_size, stride, padding)), x)


def avg_pool2d(x: SymbolicTensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> SymbolicTensor:
    """The padding counts as zeros, as in PyTorch."""

    def build(t: graph.Tensor) -> graph.Tensor:
        return pooling.average_pool(t, _pool_windows(kernel_size, stride, padding), count_padding=True)

    return _apply("avg_pool2d", build, x, floats=True)


def reshape(x: SymbolicTensor, shape: Sequence[Size]) -> SymbolicTensor:
    """One size may be -1, for whatever the others leave."""

    def build(t: graph.Tensor) -> graph.Tensor:
        sizes = list(map(size_of, listed(shape)))
        if -1 in sizes:
            at = sizes.index(-1)
            sizes[at] = views.missing_size(t.shape, builder.checked_shape(sizes[:at] + sizes[at + 1 :]))
        return views.reshape(t, sizes)

    return _apply("reshape", build, x, uses=listed(shape))


def transpose(x: SymbolicTensor, axes: Sequence[int] | None = None) -> SymbolicTensor:
    """By default the axes are reversed."""
    return _apply("transpose", lambda t: views.transpose(t, _axes(t, axes)[:: -1 if axes is None else 1]), x)


def concat(tensors: Sequence[SymbolicTensor], axis: int = 0) -> SymbolicTensor:
    return _apply("concat", lambda *parts: joining.concat(parts, operator.index(axis)), *listed(tensors))


def pad(x: SymbolicTensor, pad_width: int | Sequence[tuple[int, int]], value: float = 0) -> SymbolicTensor:
    """`pad_width` is one amount for every side, or a pair (before, after) for each axis."""

    def build(t: graph.Tensor) -> graph.Tensor:
        widths = pad_width if isinstance(pad_width, Sequence) else [(pad_width, pad_width)] * t.rank
        if len(widths) != t.rank or not all(isinstance(pair, Sequence) for pair in widths):
            raise ModelError(f"pad_width must have a pair for each of {t.rank} axes, but is {pad_width!r}")
        return padding.pad(t, [_pair(pair, "pad_width") for pair in widths], _number(value, t))

    return _apply("pad", build, x)


def sum(x: SymbolicTensor, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Here and in `mean` and `max`, the default is every axis. The type stays that of `x`."""
    return _apply("sum", lambda t: reduction.reduce(SUM, t, _axes(t, axis), keepdims), x)


def mean(x: SymbolicTensor, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    return _apply("mean", lambda t: reduction.mean(t, _axes(t, axis), keepdims), x, floats=True)


def max(x: SymbolicTensor, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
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
    return _windows(_pair(size, "kernel_size"), size if stride is None else stride, margin, 1)
