"""Writes each sort out as routines, with as many tasks as its target needs.

A row is cut into chunks. One task finds the lowest keys of a chunk, and leaves them in order in that chunk's *slot*.
Each later pass merges neighbouring runs of slots, and still has a task for each slot: a binary search tells it where
in the two runs its part of the merged one starts. A run keeps only as many keys as are wanted in the end.

    4 chunks:  | 3 7 | 1 8 | 2 4 | 5 6 |   ->   | 1 3   7 8 | 2 4   5 6 |   ->   | 1 2   3 4   5 6   7 8 |

On a CPU there are only enough chunks to give each thread one. On a GPU a chunk is short, as it is one thread's work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import builder, control, scalar
from tilewright.ir.builder import compute, reduce, reduce_axis
from tilewright.ir.definitions import Sort
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, Size, as_size, index
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import unflatten
from tilewright.ir.reducer import MINIMUM
from tilewright.ir.routine import Array, RoutineBuilder
from tilewright.operators.sorter import Sorter
from tilewright.target import Target

GPU_CHUNK = 32  # keys, which one thread sorts in its own memory
MIN_CPU_CHUNK = 2048  # fewer keys do not repay a thread and a merge
SPARE_CANDIDATES = 16  # so that a tiny count does not sort after every find
BLOCK_LENGTH = 16  # keys that a search for the lowest can pass over at once


class _Plan(NamedTuple):
    rows: Size
    length: Size  # of a row
    wanted: Size  # how many keys of each row
    chunk: Size
    on_gpu: bool

    @property
    def chunks(self) -> Size:
        return as_size(scalar.ceildiv(self.length, self.chunk))

    @property
    def slot(self) -> Size:
        return as_size(scalar.minimum(self.wanted, self.chunk))

    @property
    def filled(self) -> Expr:
        """The keys in all the slots of a row. The last chunk may be too short to fill its own."""
        last = index(self.chunks) - 1
        return last * self.slot + scalar.minimum(self.slot, self.length - last * self.chunk)


def expand_sorts(graph: Graph, target: Target) -> Graph:
    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.definition, Sort):
            return None
        with builder.originating(*node.origins):
            return [_sorted_positions(inputs[0], node.definition.count, target)]

    if not any(isinstance(node.definition, Sort) for node in graph.nodes):
        return graph
    with builder.scope():  # whose checks are needless, as no size here is larger than the keys'
        return transform(graph, visit)


def _sorted_positions(keys: Tensor, count: Size, target: Target) -> Tensor:
    rows, length = keys.shape
    if target.gpu:
        plan = _Plan(rows, length, count, GPU_CHUNK, on_gpu=True)
    else:
        chunks = scalar.ceildiv(target.threads, scalar.maximum(rows, 1))
        plan = _Plan(rows, length, count, as_size(scalar.maximum(scalar.ceildiv(length, chunks), MIN_CPU_CHUNK)), False)
    runs = _sorted_chunks(keys, plan)
    most_chunks = index(plan.chunks).hi if target.gpu else min(index(plan.chunks).hi, target.threads)
    if isinstance(plan.chunks, int) or not target.gpu:
        for level in range(max(int(most_chunks) - 1, 0).bit_length()):
            runs = _merged(runs, index(1 << level), plan)
    else:
        runs = _merged_until_one(runs, plan)
    _, positions = runs
    return compute((rows, count), lambda row, n: positions[row, n])


def _merged_until_one(runs: Sequence[Tensor], plan: _Plan) -> Sequence[Tensor]:
    def body(iteration: Tensor, carried: list[Tensor]) -> tuple[Expr, Sequence[Tensor], list[Tensor]]:
        span = scalar.cast(scalar.const(1, INT64) << iteration[()], INDEX)
        return 2 * span < plan.chunks, _merged(carried, span, plan), []

    return control.loop(INDEX.bits, index(plan.chunks) > 1, runs, body)[0]


def _slots(r: RoutineBuilder, keys: Tensor, plan: _Plan) -> tuple[Array, Array]:
    """Returns results for the keys in the slots, and for their positions. Only the runs are ever written or read."""
    shape = (plan.rows, plan.chunks * plan.slot)
    return r.result(shape, keys.dtype), r.result(shape, INT64)


def _sorted_chunks(keys: Tensor, plan: _Plan) -> Sequence[Tensor]:
    least = None if plan.on_gpu or plan.wanted == plan.length else _block_minima(keys)
    r = RoutineBuilder()
    sorted_keys, positions = _slots(r, keys, plan)
    with r.loop(plan.rows * plan.chunks, parallel=True) as task:
        row, chunk = unflatten(task, [plan.rows, plan.chunks])
        start = chunk * plan.chunk
        end = scalar.minimum(start + plan.chunk, plan.length)
        if least is None:
            best = Sorter(
                r, as_size(plan.chunk if plan.on_gpu else scalar.minimum(plan.chunk, plan.length)), keys.dtype
            )
            with r.loop(end - start) as n:
                best.append(keys[row, start + n], start + n)
            best.sort()
        else:
            best = _lowest(r, keys, least, row, start, end, plan)
        with r.loop(scalar.minimum(plan.slot, end - start)) as n:
            sorted_keys[row, chunk * plan.slot + n] = best.key(n)
            positions[row, chunk * plan.slot + n] = best.position(n)
    return r.finish(suits_gpu=plan.on_gpu)


def _lowest(r: RoutineBuilder, keys: Tensor, least: Tensor, row: Expr, start: Expr, end: Expr, plan: _Plan) -> Sorter:
    """Collects what beats the k-th best so far; whenever the list is full, sorts it and keeps the best k.

    That takes n log k steps at worst, and just one sort if k is large. If k is small, the `least` key of each block,
    which vectors find, shows that most blocks hold nothing to collect.
    """
    capacity = as_size(scalar.minimum(index(plan.length), 2 * plan.slot + SPARE_CANDIDATES))
    best = Sorter(r, capacity, keys.dtype)
    cursor, bar = r.variable(start), r.variable(scalar.const(0, keys.dtype))
    with r.repeat_while(cursor.value < end):
        with r.repeat_while((cursor.value < end) & (best.length.value < capacity)):
            is_first_pass, block = cursor.value < start + capacity, cursor.value // BLOCK_LENGTH
            is_promising = r.let(is_first_pass | (least[row, block] < bar.value))
            with r.when(is_promising & (is_first_pass | (keys[row, cursor.value] < bar.value))):
                best.append(keys[row, cursor.value], cursor.value)
            cursor.set(scalar.where(is_promising, cursor.value + 1, (block + 1) * BLOCK_LENGTH))
        best.sort()
        best.length.set(scalar.minimum(best.length.value, plan.slot))
        bar.set(best.key(scalar.maximum(best.length.value - 1, 0)))
    return best


def _block_minima(keys: Tensor) -> Tensor:
    rows, length = keys.shape
    step = reduce_axis(BLOCK_LENGTH)

    def least(row: Expr, block: Expr) -> Expr:
        at = block * BLOCK_LENGTH + step
        return reduce(MINIMUM, scalar.where(at < length, keys[row, at], keys.dtype.highest), [step])

    return compute((rows, as_size(scalar.ceildiv(length, BLOCK_LENGTH))), least)


def _merged(runs: Sequence[Tensor], span: Expr, plan: _Plan) -> Sequence[Tensor]:
    """Merges each two neighbouring runs of `span` slots. Of equal keys, those of the first run come first."""
    keys, positions = runs
    r = RoutineBuilder()
    merged_keys, merged_positions = _slots(r, keys, plan)
    with r.loop(plan.rows * plan.chunks, parallel=True) as task:
        row, slot = unflatten(task, [plan.rows, plan.chunks])
        skipped = r.let(slot % (2 * span) * plan.slot)  # the keys of the merged run that come before this slot
        left = r.let(slot * plan.slot - skipped)
        right = r.let(left + span * plan.slot)
        longest = scalar.minimum(span * plan.slot, plan.wanted)
        left_end, right_end = (r.let(at + scalar.clamp(plan.filled - at, 0, longest)) for at in (left, right))
        kept = scalar.minimum(left_end - left + right_end - right, plan.wanted)
        with r.when(skipped < kept):
            a = r.variable(left + scalar.maximum(skipped - (right_end - right), 0))
            most = r.variable(scalar.minimum(left + skipped, left_end))
            with r.repeat_while(a.value < most.value):
                middle = r.let((a.value + most.value) // 2)
                is_skipped = r.let(keys[row, middle] <= keys[row, right + skipped - (middle - left) - 1])
                a.set(scalar.where(is_skipped, middle + 1, a.value))
                most.set(scalar.where(is_skipped, most.value, middle))
            b = r.variable(right + skipped - (a.value - left))
            with r.loop(scalar.minimum(kept - skipped, plan.slot)) as n:
                # Reading at a clamped position, and not under a condition, leaves the loop without branches.
                rival = scalar.where(b.value < right_end, b.value, left)
                in_order = keys[row, scalar.minimum(a.value, left_end - 1)] <= keys[row, rival]
                from_left = r.let((a.value < left_end) & (in_order | (b.value >= right_end)))
                source = r.let(scalar.where(from_left, a.value, b.value))
                merged_keys[row, slot * plan.slot + n] = keys[row, source]
                merged_positions[row, slot * plan.slot + n] = positions[row, source]
                a.set(a.value + scalar.cast(from_left, INDEX))
                b.set(b.value + scalar.cast(~from_left, INDEX))
    return r.finish(suits_gpu=plan.on_gpu)
