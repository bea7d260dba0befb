"""Writes attention as one kernel over blocks of keys.

For each block `b`, with `k` running over its keys:

    highest[b, i] = max of scores[i, k]
    weights[b, i, k] = exp(scores[i, k] - highest[b, i])
    total[b, i] = sum of weights[b, i, k]
    weighted[b, i, d] = sum of weights[b, i, k] * values[k, d]

A reducer of those three values then merges the blocks, and scales each one's sums to the higher maximum. The schedule
computes each block inside that reduction's loop, so only one is ever in memory. The loop is ragged where a mask hides
whole blocks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.builder import opened, reduce, reduce_axis, total
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, DType
from tilewright.ir.expr import FALSE, ZERO, Expr, as_size, index, loads, variable, walk
from tilewright.ir.graph import Graph, Node, Origin, Tensor, reachable, transform
from tilewright.ir.indexing import typical
from tilewright.ir.reducer import CustomReducer
from tilewright.ir.reductions import is_epilogue
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.attention.masks import visible_keys
from tilewright.passes.attention.match import HIGHEST, PRODUCTS, TOTAL, WEIGHTED, Attention, attention_in
from tilewright.passes.group import as_one_kernel
from tilewright.passes.layout.arrange import in_memory_order
from tilewright.schedule.tensorization import bfloat16_tiles, repays_packing
from tilewright.target import Target

CPU_BLOCK_KEYS = 256  # so that a block's keys, values and scores stay in L2
MAX_NARROW_FEATURES = 64  # of a head for which twice as many keys fit
GPU_BLOCK_KEYS = 64
MAX_WHOLE_KEYS = 512  # with no more than this for certain, the scores of whole rows fit as well


def attend_by_blocks(graph: Graph, target: Target) -> Graph:
    readers, outputs = graph.readers(), set(graph.outputs)
    found: dict[Node, Attention] = {}
    for node in graph.nodes:
        attention = attention_in(node, readers, outputs) if _may_have_many_keys(node) else None
        if attention is not None and len(_columns(attention)) == 1:
            last, attention = _with_epilogue(node, attention, readers, outputs)
            found[last] = attention
    if not found:
        return graph
    new: dict[Tensor, Tensor] = {}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        new.update(zip(node.inputs, inputs, strict=True))
        if node not in found:
            return None
        attention = _rewritten(found[node], Rewriter(read=lambda tensor, at: scalar.load(new[tensor], at)))
        with builder.originating(*_origins(node, found[node])):
            return [_in_blocks(attention, target)]

    with builder.scope():  # whose checks are needless, as nothing here is larger than the scores were
        return transform(graph, visit)


def _may_have_many_keys(node: Node) -> bool:
    shape = node.definition.reduce_shape if isinstance(node.definition, Compute) else ()
    return len(shape) == 1 and index(shape[0]).hi > MAX_WHOLE_KEYS


def _with_epilogue(
    node: Node, attention: Attention, readers: Mapping[Tensor, Sequence[Node]], outputs: set[Tensor]
) -> tuple[Node, Attention]:
    """Takes in a step after the sum that reads nothing else, such as a cast."""
    following = readers[node.output]
    if node.output in outputs or len(following) != 1 or len(following[0].inputs) != 1:
        return node, attention
    reader, compute = following[0].definition, node.definition
    if not isinstance(reader, Compute) or not isinstance(compute, Compute):
        return node, attention
    if not is_epilogue(reader, reader.operands[0], compute):
        return node, attention
    result = Rewriter(read=lambda *_: attention.result)(opened(following[0], attention.axes))
    return following[0], replace(attention, result=result)


def _origins(last: Node, attention: Attention) -> list[Origin]:
    """Returns the origins of the nodes that the kernel replaces."""
    kept = {source.node for e in attention.formulas for source in e.sources if isinstance(source, Tensor)}
    nodes = reachable([last], lambda node: [x.node for x in node.inputs if x.node not in kept])
    return list(dict.fromkeys(origin for node in nodes for origin in node.origins))


def _rewritten(attention: Attention, change: Rewriter) -> Attention:
    query_read, key_read, value_read, score, peak, result = map(change, attention.formulas)
    return replace(
        attention,
        query_read=query_read,
        key_read=key_read,
        value_read=value_read,
        score=score,
        peak=peak,
        result=result,
    )


def _columns(attention: Attention) -> list[Expr]:
    """Returns the axes of the result that only the values have."""
    by_scores = attention.score.variables | attention.query_read.variables | attention.key_read.variables
    return [axis for axis in attention.axes if not axis.is_const and axis not in by_scores | attention.peak.variables]


def _with_heads_in_groups(attention: Attention) -> tuple[Attention, dict[Expr, Expr]]:
    """Splits an axis of heads that share keys into groups and their members, which are then rows of one product.

    It also returns each new axis in terms of the old ones.
    """
    axes: list[Expr] = []
    split: dict[Expr, Expr] = {}
    positions: dict[Expr, Expr] = {}
    for axis in (axis for axis in attention.axes if not axis.is_const):
        quotients = [e for e in walk(attention.key_read) if e.op == "floordiv" and e.args[0] is axis]
        size = as_size(quotients[0].args[1]) if quotients else 1
        if isinstance(size, int) and isinstance(axis.extent, int) and size > 1 and axis.extent % size == 0:
            group, member = variable(f"{axis.name}_group", axis.extent // size), variable(f"{axis.name}_member", size)
            split[axis] = group * size + member
            positions |= {group: axis // size, member: axis % size}
            axes += [group, member]
        else:
            positions[axis] = axis
            axes.append(axis)
    return replace(_rewritten(attention, Rewriter(split)), axes=tuple(axes)), positions


def _in_blocks(whole: Attention, target: Target) -> Tensor:
    attention, positions = _with_heads_in_groups(whole)
    (column,) = _columns(attention)
    # The result's heads and rows lie as the query's do, which is mostly how the next layer wants them.
    (query,) = loads(attention.query_read)
    outer = in_memory_order([axis for axis in attention.axes if axis is not column], query)
    stages = _Stages(attention, outer, target)
    merged = stages.merged(column)
    stages.add([*outer, column], _finished(attention, merged))
    kernel = as_one_kernel([tensor.node for tensor in stages.tensors]).output
    element = kernel[[positions[axis] for axis in (*outer, column)]]
    shape = [1 if axis is ZERO else axis.extent for axis in whole.axes]
    return builder.compute(shape, lambda *i: renaming(whole.axes, i)(element))


def _cpu_block_keys(attention: Attention) -> int:
    """Longer blocks take less merging. They are for a fixed length, as a dynamic one is often shorter than a block."""
    is_narrow = math.prod(typical(axis.extent) for axis in attention.features) <= MAX_NARROW_FEATURES
    return 2 * CPU_BLOCK_KEYS if is_narrow and isinstance(attention.key.extent, int) else CPU_BLOCK_KEYS


def _suits_tiles(attention: Attention) -> bool:
    (values,) = loads(attention.value_read)
    is_bfloat16 = attention.weight_type is values.dtype is BFLOAT16 and attention.dtype is FLOAT32
    return is_bfloat16 and repays_packing(attention.rows, [attention.key])


class _Stages:
    def __init__(self, attention: Attention, outer: Sequence[Expr], target: Target) -> None:
        self._attention, self._outer = attention, outer
        self._block_keys = GPU_BLOCK_KEYS if target.gpu else _cpu_block_keys(attention)
        self._limits = visible_keys(attention.score, attention.key)
        self._trims_blocks = target.gpu is None  # a GPU's threads take a block at once
        self._tiles = bfloat16_tiles(target) if _suits_tiles(attention) else None
        shared = attention.key_read.variables | attention.value_read.variables
        self._batch = [axis for axis in outer if axis in shared]
        # Register tiles run along the last of the rows, which should be the queries.
        rows = [axis for axis in outer if axis not in shared]
        self._rows = sorted(rows, key=lambda axis: (not isinstance(axis.extent, int), typical(axis.extent)))
        self.tensors: list[Tensor] = []

    def add(self, axes: Sequence[Expr], formula: Expr) -> Expr:
        """Adds a stage over some axes, and returns its element there."""
        self.tensors.append(builder.compute([axis.extent for axis in axes], lambda *i: renaming(axes, i)(formula)))
        return scalar.load(self.tensors[-1], axes)

    def merged(self, column: Expr) -> Expr:
        """Returns the highest score, the total of the weights and the weighted sum, as a tuple."""
        attention, dtype, key = self._attention, self._attention.dtype, self._attention.key
        by_key = [*self._batch, *self._rows, key]
        products = self.add(by_key, total(attention.query_read * attention.key_read, attention.features))
        score = Rewriter({scalar.parameter(PRODUCTS, products.dtype): products})(attention.score)
        scores = products if score is products else self.add(by_key, score)

        block = variable("block", as_size(scalar.ceildiv(key.extent, self._block_keys)))
        trimmed = as_size(scalar.minimum(key.extent, self._block_keys))
        if self._tiles:
            k = self._tiles.k
            trimmed = as_size(scalar.minimum(scalar.ceildiv(key.extent, k), self._block_keys // k) * k)
        step = reduce_axis(trimmed if self._trims_blocks else self._block_keys)
        at_step = Rewriter({key: block * self._block_keys + step})
        is_key = at_step(key) < key.extent  # the last block may be short
        is_needed = is_key
        for limit in self._limits if self._trims_blocks else ():
            is_needed &= scalar.optional(at_step(key >= limit.value if limit.is_lower else key <= limit.value))
        by_block = [*self._batch, block, *self._rows]

        maximum = CustomReducer.of("highest", scalar.const(-math.inf, dtype), _higher)
        highest = self.add(by_block, reduce(maximum, scalar.where(is_needed, at_step(scores), -math.inf), [step]))
        highest = scalar.maximum(highest, _least_finite(dtype))  # so that a hidden block gives zeros, and not NaN
        weights = self.add([*by_block, step], scalar.where(is_key, scalar.exp(at_step(scores) - highest), 0))
        weight_total = self.add(by_block, total(scalar.where(is_needed, weights, 0), [step]))
        if attention.weight_type is not dtype:
            weights = scalar.cast(self.add([*by_block, step], scalar.cast(weights, attention.weight_type)), dtype)
        if self._tiles:  # which take whole blocks, so the values are padded as the weights are
            (values,) = loads(at_step(attention.value_read))
            padded = self.add([*self._batch, block, step, column], scalar.where(is_key, values, 0))
            term = weights * scalar.cast(padded, dtype)
        else:
            term = scalar.where(is_needed, weights * at_step(attention.value_read), 0)
        weighted = self.add([*by_block, column], total(term, [step]))

        softmax = _online_softmax(dtype)
        parts = scalar.where(self._is_visible(block), scalar.packed([highest, weight_total, weighted]), softmax.initial)
        return self.add([*self._outer, column], reduce(softmax, parts, [block]))

    def _is_visible(self, block: Expr) -> Expr:
        first = block * self._block_keys
        last = first + self._block_keys - 1
        return scalar.all_of(last >= limit.value if limit.is_lower else first <= limit.value for limit in self._limits)


def _finished(attention: Attention, merged: Expr) -> Expr:
    """Returns the result, from the sums of exp(score - highest), as the model's own formula has it from its peak."""
    highest, weight_total, weighted = scalar.fields(merged)
    dtype = attention.dtype
    parameter, is_hidden = scalar.parameter(HIGHEST, dtype), scalar.eq(weight_total, 0)
    minus_infinity = scalar.const(-math.inf, dtype)
    # Mostly the peak is just the highest score, unless the whole row is hidden, and both shifts are constants.
    usual_peak = Rewriter({scalar.eq(parameter, minus_infinity): FALSE, parameter: highest})(attention.peak)
    usual_shift = scalar.const(1, dtype) if usual_peak is highest else scalar.exp(highest - usual_peak)
    hidden_shift = scalar.exp(_least_finite(dtype) - Rewriter({parameter: minus_infinity})(attention.peak))
    shift = scalar.where(is_hidden, hidden_shift, usual_shift)
    values = {
        parameter: scalar.where(is_hidden, minus_infinity, highest),
        scalar.parameter(TOTAL, dtype): weight_total * shift,
        scalar.parameter(WEIGHTED, dtype): weighted * shift,
    }
    return Rewriter(values)(attention.result)


def _online_softmax(dtype: DType) -> CustomReducer:
    def combine(a: Expr, b: Expr) -> Expr:
        (a_highest, *a_sums), (b_highest, *b_sums) = scalar.fields(a), scalar.fields(b)
        a_leads = a_highest >= b_highest
        decay = scalar.exp(-scalar.absolute(a_highest - b_highest))
        a_scale, b_scale = scalar.where(a_leads, 1, decay), scalar.where(a_leads, decay, 1)
        sums = [x * a_scale + y * b_scale for x, y in zip(a_sums, b_sums, strict=True)]
        return scalar.packed([_higher(a_highest, b_highest), *sums])

    initial = scalar.packed([scalar.const(value, dtype) for value in (_least_finite(dtype), 0, 0)])
    return CustomReducer.of("online_softmax", initial, combine)


def _least_finite(dtype: DType) -> float:
    return float(np.finfo(dtype.numpy).min)


def _higher(a: Expr, b: Expr) -> Expr:
    """One instruction, where a maximum takes four to keep a NaN. Such a score reaches the result through its weight."""
    return scalar.where(b > a, b, a)
