"""Counts the n-grams of a vocabulary in rows of tokens."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.dtypes import FLOAT32, INDEX, INT64, STRING
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.routine import RoutineBuilder

Gram = tuple[int, ...]


def count_ngrams(tokens: Tensor, columns: Mapping[Gram, int], width: int, most_skipped: int) -> Tensor:
    """How often each gram occurs in each row, as [rows, width], with equal gaps of up to `most_skipped` tokens."""
    rows, length = tokens.shape
    trie, r = _Trie(columns), RoutineBuilder()
    counts = r.result((rows, width), FLOAT32)
    with r.loop(rows, parallel=True) as row:
        with r.loop(width) as column:
            counts[row, column] = 0
        with r.loop(scalar.minimum(most_skipped + 1, length)) as skipped, r.loop(length) as start:
            node, at = r.variable(0), r.variable(start)
            with r.repeat_while((node.value >= 0) & (at.value < length)):
                token = tokens[row, at.value]
                number = scalar.bitcast(token, INT64) if tokens.dtype is STRING else scalar.cast(token, INT64)
                node.set(trie.child(r, node.value, r.let(number)))
                column = r.let(scalar.where(node.value >= 0, trie.columns[node.value], -1))
                repeated = (skipped > 0) & scalar.eq(at.value, start)  # a single token is the same gram at every skip
                with r.when((column >= 0) & ~repeated):
                    counts[row, column] = counts[row, column] + 1
                at.set(at.value + skipped + 1)
    return r.finish()[0]


class _Trie:
    """The prefixes of some grams, by length and then by tokens, so that each one's children are a sorted run."""

    def __init__(self, columns: Mapping[Gram, int]) -> None:
        prefixes = {(), *(gram[:end] for gram in columns for end in range(1, len(gram) + 1))}
        nodes = sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
        numbers = {prefix: number for number, prefix in enumerate(nodes)}
        parents = [numbers[prefix[:-1]] for prefix in nodes[1:]]
        self.columns = constant([columns.get(prefix, -1) for prefix in nodes], INT64)
        self._tokens = constant([0, *(prefix[-1] for prefix in nodes[1:])], INT64)
        self._first_child = constant(1 + np.searchsorted(parents, np.arange(len(nodes) + 1)), INT64)

    def child(self, r: RoutineBuilder, node: Expr, token: Expr) -> Expr:
        """The node that a token leads to, or -1."""
        low, high = (r.variable(scalar.cast(self._first_child[node + n], INDEX)) for n in (0, 1))
        end = r.let(high.value)
        with r.repeat_while(low.value < high.value):
            middle = r.let((low.value + high.value) // 2)
            with r.when(self._tokens[middle] < token):
                low.set(middle + 1)
            with r.otherwise():
                high.set(middle)
        found = scalar.where(low.value < end, scalar.eq(self._tokens[low.value], token), False)
        return scalar.where(found, low.value, -1)
