"""Causal flash attention as a tensor expression: blocks of keys, merged by an online softmax.

    python examples/flash_attention.py

`ops.attention` and imported models get the same from the compiler. This spells it out, as a start for other variants.
"""

import numpy as np

import tilewright as tw
from tilewright import te

BLOCK = 256  # keys
LOWEST = -1e30  # finite, so that two empty blocks merge without a NaN


def merged(a, b):
    """Each side is a highest score, a total of weights and a weighted sum, all relative to that score."""
    highest = te.maximum(a[0], b[0])
    scale_a, scale_b = te.exp(a[0] - highest), te.exp(b[0] - highest)
    return highest, a[1] * scale_a + b[1] * scale_b, a[2] * scale_a + b[2] * scale_b


def causal_attention(heads, length, features):
    """`length` must be a multiple of the block."""
    q, k, v = (te.placeholder((heads, length, features), name=name) for name in "qkv")
    by_block = (heads, length // BLOCK, length)
    f, j = te.reduce_axis(features), te.reduce_axis(BLOCK)

    def score(h, b, i, j):
        key = b * BLOCK + j
        return te.where(key <= i, te.sum(q[h, i, f] * k[h, key, f], axis=f) / features**0.5, LOWEST)

    scores = te.compute((*by_block, BLOCK), score, name="scores")
    highest = te.compute(by_block, lambda h, b, i: te.max(scores[h, b, i, j], axis=j), name="highest")
    weights = te.compute(scores.shape, lambda h, b, i, j: te.exp(scores[h, b, i, j] - highest[h, b, i]), name="weights")
    total = te.compute(by_block, lambda h, b, i: te.sum(weights[h, b, i, j], axis=j), name="total")
    weighted = te.compute(
        (*by_block, features), lambda h, b, i, d: te.sum(weights[h, b, i, j] * v[h, b * BLOCK + j, d], axis=j)
    )

    def element(h, i, d):
        b = te.reduce_axis(i // BLOCK + 1)  # the later blocks are never computed
        parts = highest[h, b, i], total[h, b, i], weighted[h, b, i, d]
        _, all_weights, all_values = te.comm_reducer(merged, (LOWEST, 0, 0))(parts, axis=b)
        return all_values / all_weights

    return te.graph([q, k, v], [te.compute(q.shape, element, name="attention")])


def main(heads=4, length=2048, features=64):
    q, k, v = np.random.default_rng(0).standard_normal((3, heads, length, features), np.float32)
    model = tw.compile(causal_attention(heads, length, features))
    print(model.profile({"q": q, "k": k, "v": v}))
    weights = np.tril(np.exp(q @ k.transpose(0, 2, 1) / features**0.5))
    return np.abs(model(q, k, v) - weights @ v / weights.sum(-1, keepdims=True)).max()


if __name__ == "__main__":
    print(f"largest difference from NumPy: {main():.1e}")
