"""Matrix products, and what is made of them."""

from __future__ import annotations

from tilewright.api.symbolic.tensors import Operand, SymbolicTensor, apply
from tilewright.errors import ModelError
from tilewright.ir import graph
from tilewright.operators import attention as attention_steps
from tilewright.operators import einsum as einsum_operator
from tilewright.operators import (
    linalg,
)
from tilewright.operators.sizes import require_rank


def matmul(a: Operand, b: Operand) -> SymbolicTensor:
    """Returns the matrix product, as `numpy.matmul` does. Axes before the last two are broadcast.

    Args:
        a: A tensor of [..., M, K].
        b: A tensor of [..., K, N].

    Example:
        >>> ops.matmul(te.placeholder((5, 2, 3)), te.placeholder((3, 4))).shape
        (5, 2, 4)
    """
    return apply("matmul", linalg.matmul, a, b)


def einsum(equation: str, *operands: Operand) -> SymbolicTensor:
    """Returns a sum of products, as `numpy.einsum` does.

    Args:
        equation: The axes of each operand and of the result, as letters. `...` stands for any that are broadcast.
        *operands: Tensors of one type.

    Example:
        >>> ops.einsum("bij,jk->bki", te.placeholder((5, 2, 3)), te.placeholder((3, 4))).shape
        (5, 4, 2)
    """
    if not isinstance(equation, str):
        raise ModelError(f"ops.einsum: the equation must be a string, not {type(equation).__name__}")
    return apply("einsum", lambda *tensors: einsum_operator.einsum(equation, tensors), *operands)


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> SymbolicTensor:
    """Returns scaled dot-product attention. A query whose every key is masked gives zeros.

    Args:
        query: A tensor of [batch, heads, queries, features].
        key: A tensor of [batch, key heads, keys, features]. Several heads of the query may share one of its heads.
        value: A tensor of [batch, key heads, keys, value features].
        mask: Bools that say which keys each query sees, or floats to add to the scores. It is broadcast.
        is_causal: Whether query `i` sees only the keys up to `i`.
        scale: What to multiply the scores by. The default is one over the square root of the features.

    Example:
        >>> keys = te.placeholder((1, 2, "n", 64))
        >>> ops.attention(te.placeholder((1, 8, "n", 64)), keys, keys, is_causal=True).shape
        (1, 8, n, 64)
    """

    def build(q: graph.Tensor, k: graph.Tensor, v: graph.Tensor, given: graph.Tensor | None = None) -> graph.Tensor:
        for what, tensor in (("the query", q), ("the key", k), ("the value", v)):
            require_rank(tensor, what, 4, 4)
        keys = attention_steps.for_each_head(k, q.shape[1])
        scores = attention_steps.scaled_products(q, keys, scale, is_causal)
        return attention_steps.attend(scores if given is None else attention_steps.masked(scores, given), v)

    return apply("attention", build, query, key, value, free=[] if mask is None else [mask], floats=True)
