"""Softmax and the norms."""

from __future__ import annotations

import functools
import operator

from tilewright.api.ops.arguments import axes_of
from tilewright.api.symbolic.tensors import Operand, SymbolicTensor, apply
from tilewright.ir import graph
from tilewright.operators import (
    elementwise,
    normalization,
)
from tilewright.operators.sizes import normalize_axis, require_rank


def softmax(x: Operand, axis: int = -1) -> SymbolicTensor:
    """Returns `exp(x)`, scaled to sum to 1 along an axis.

    Args:
        x: A tensor of floats.
        axis: The axis. A negative one counts from the end.

    Example:
        >>> probabilities = ops.softmax(te.placeholder((2, 10)))
    """
    return apply("softmax", lambda t: normalization.softmax(t, axes_of(t, axis)), x, floats=True)


def log_softmax(x: Operand, axis: int = -1) -> SymbolicTensor:
    """Returns the logarithm of `softmax(x, axis)`, computed so that small probabilities do not underflow."""
    return apply("log_softmax", lambda t: normalization.log_softmax(t, axes_of(t, axis)), x, floats=True)


def layer_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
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

    return apply("layer_norm", build, x, optional=(weight, bias), floats=True)


def rms_norm(x: Operand, weight: Operand, *, axis: int = -1, eps: float = 1e-5) -> SymbolicTensor:
    """Divides `x` by its root mean square over its last axes, and scales it. The arguments are as for `layer_norm`."""

    def build(t: graph.Tensor, scale: graph.Tensor) -> graph.Tensor:
        return normalization.rms_norm(t, scale, range(normalize_axis(axis, t.rank), t.rank), eps)

    return apply("rms_norm", build, x, weight, floats=True)


def group_norm(x: Operand, groups: int, weight: Operand, bias: Operand, *, eps: float = 1e-5) -> SymbolicTensor:
    """Normalises each group of channels of each example, as PyTorch's `group_norm` does.

    Args:
        x: A tensor of [batch, channels, ...].
        groups: The number of groups to divide the channels into.
        weight: What to multiply each channel of the result by.
        bias: What to add to each channel after that.
        eps: What to add to the variance, so that it is not zero.

    Example:
        >>> ops.group_norm(te.placeholder((1, 8, 5)), 2, np.ones(8, np.float32), np.zeros(8, np.float32)).shape
        (1, 8, 5)
    """

    def build(t: graph.Tensor, scale: graph.Tensor, shift: graph.Tensor) -> graph.Tensor:
        require_rank(t, "the data", 2)
        return normalization.group_norm(t, scale, shift, operator.index(groups), eps)

    return apply("group_norm", build, x, weight, bias, floats=True)


def instance_norm(x: Operand, weight: Operand, bias: Operand, *, eps: float = 1e-5) -> SymbolicTensor:
    """Returns `group_norm` with a group for each channel."""
    build = functools.partial(normalization.instance_norm, epsilon=eps)
    return apply("instance_norm", build, x, weight, bias, floats=True)


def batch_norm(
    x: Operand, mean: Operand, variance: Operand, weight: Operand, bias: Operand, *, eps: float = 1e-5
) -> SymbolicTensor:
    """Normalises each channel by a given mean and variance. The other arguments are those of `group_norm`."""
    build = functools.partial(normalization.batch_norm, epsilon=eps)
    return apply("batch_norm", build, x, weight, bias, mean, variance, floats=True)
