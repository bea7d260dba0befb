"""Lowers branches and loops, whose bodies are nested graphs, to steps of the host program.

A loop keeps each carried value in two blocks. The body reads one and writes the other, and then they are swapped:

    count = 0; current = the initial value
    while proceed and count < limit:
        proceed, following, row = body(count, current)
        stack[count] = row
        swap current and following
        count += 1

`expiring` names the inputs of a node that no later node reads, and whose memory nothing else shares. Their blocks are
donated to the body, which may update them in place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from tilewright.codegen.host import steps
from tilewright.codegen.host.memory import Memory
from tilewright.codegen.host.program import ProgramBuilder, size_in_bytes
from tilewright.codegen.host.steps import WORD_BYTES, Step
from tilewright.ir import scalar
from tilewright.ir.definitions import Branch, Loop
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import ZERO, Expr, Shape
from tilewright.ir.graph import Graph, Node, Tensor, Type
from tilewright.ir.indexing import typical

MIN_SWAPPED_BYTES = 4096  # a smaller result of a branch is copied, which keeps it in the arena

# Lowers a graph, given the memory of its inputs and of some outputs, and returns the memory of the other outputs.
LowerRegion: TypeAlias = Callable[[Graph, Sequence[Memory], Mapping[int, Memory]], list[Memory]]


class ControlFlow:
    def __init__(self, builder: ProgramBuilder, lower_region: LowerRegion) -> None:
        self._builder = builder
        self._lower_region = lower_region

    def branch(
        self, node: Node, branch: Branch, inputs: Sequence[Memory], expiring: Collection[Tensor]
    ) -> list[Memory]:
        """Returns the memory of the results. The inputs are the condition, and then those of each arm."""
        builder = self._builder
        condition = scalar.ne(builder.read(inputs[0].place, BOOL), 0)
        operands = list(zip(node.inputs, inputs, strict=True))
        donated = {tensor for tensor, memory in operands if tensor in expiring and memory.is_block}
        results = []
        for result in branch.results:
            may_swap = donated and typical(size_in_bytes(result)) >= MIN_SWAPPED_BYTES
            results.append(builder.allocate_block(result) if may_swap else builder.allocate(result))

        def lower_arm(region: Graph, arguments: Sequence[tuple[Tensor, Memory]]) -> list[Step]:
            uses = Counter(tensor for tensor, _ in arguments)
            region_inputs = [
                memory.for_region(is_donated=tensor in donated and uses[tensor] == 1) for tensor, memory in arguments
            ]
            with builder.nested() as arm:
                self._lower_region(region, region_inputs, dict(enumerate(results)))
                builder.bind_sizes(branch.fresh, _shapes(branch.results), _shapes(region.outputs))
            return arm

        split = 1 + len(branch.then.inputs)
        then = lower_arm(branch.then, operands[1:split])
        otherwise = lower_arm(branch.otherwise, operands[split:])
        builder.emit(steps.HostIf(condition, then, otherwise))
        return results

    def loop(self, node: Node, loop: Loop, inputs: Sequence[Memory], expiring: Collection[Tensor]) -> list[Memory]:
        """Returns the memory of the results: the carried values, and then the stacked ones.

        The node's inputs are the trip limit, the first condition, the initial carried values and the captured ones.
        The body takes the trip count, the carried values and the captured ones. It gives the next condition, the next
        carried values, and a row for each stack.
        """
        builder = self._builder
        site = builder.new_site(node)
        carried_types, stack_types = loop.results[: loop.carried], loop.results[loop.carried :]
        initial_values = node.inputs[2 : 2 + loop.carried]
        initial_memory, captured_memory = inputs[2 : 2 + loop.carried], inputs[2 + loop.carried :]
        next_values, rows = loop.body.outputs[1 : 1 + loop.carried], loop.body.outputs[1 + loop.carried :]

        limit = builder.read(inputs[0].place)
        proceed = builder.read(inputs[1].place, BOOL)
        count = builder.new_variable()
        zeroed = (count, *loop.fresh)
        builder.emit(steps.Assign(zeroed, (ZERO,) * len(zeroed)))
        builder.bind_sizes(loop.fresh, _shapes(carried_types), _shapes(initial_values))

        current = list(map(builder.allocate_block, carried_types))
        following = list(map(builder.allocate_block, carried_types))
        stacks = list(map(builder.allocate_block, stack_types))
        for n, tensor in enumerate(initial_values):
            is_last_use = tensor in expiring and node.inputs.count(tensor) == 1
            builder.move(site, current[n], initial_memory[n], carried_types[n], is_last_use=is_last_use)
        for stack in stacks:
            builder.emit(steps.Reserve(site, stack.place, size=ZERO, kept=ZERO))

        count_memory = builder.plan.fixed(WORD_BYTES)
        changed = [n for n, tensor in enumerate(next_values) if tensor is not loop.body.inputs[1 + n]]
        body_inputs = [
            count_memory.for_region(),
            *(memory.for_region(is_donated=n in changed) for n, memory in enumerate(current)),
            *(memory.for_region() for memory in captured_memory),
        ]
        with builder.nested() as body:
            builder.emit(steps.Write(count_memory.place, count))
            other_outputs = self._lower_region(loop.body, body_inputs, {1 + n: following[n] for n in changed})
            builder.emit(steps.Read(proceed, other_outputs[0].place, BOOL))
            row_memory = other_outputs[len(other_outputs) - len(rows) :]
            for n, row in enumerate(rows):
                self._bind_row_shape(site, loop, stack_types[n], row, count)
                self._push_row(site, stacks[n], row_memory[n], size_in_bytes(row), count)
            builder.bind_sizes(loop.fresh, _shapes(carried_types), _shapes(next_values))
            for n in changed:
                builder.emit(steps.Swap(current[n].place, following[n].place))
            builder.emit(steps.Assign((count,), (count + 1,)))
        builder.emit(steps.HostWhile(site, scalar.ne(proceed, 0) & scalar.binary("lt", count, limit), body))

        builder.bind_sizes(loop.fresh, [stack.shape[:1] for stack in stack_types], [(count,)] * len(stacks))
        builder.release(count_memory, *following, *other_outputs)
        return current + stacks

    def _bind_row_shape(self, site: int, loop: Loop, stack: Type, row: Tensor, count: Expr) -> None:
        """The first trip settles the shape of a stack's rows, and the later ones must agree."""
        row_shape = stack.shape[1:]
        agrees = scalar.all_of(map(scalar.eq, row_shape, row.shape)) | scalar.eq(count, 0)
        self._builder.emit(steps.Require(site, agrees, "a value that a loop stacks must keep its shape"))
        self._builder.bind_sizes(loop.fresh, [row_shape], [row.shape])

    def _push_row(self, site: int, stack: Memory, row: Memory, row_bytes: Expr, count: Expr) -> None:
        filled_bytes = row_bytes * count
        self._builder.emit(steps.Reserve(site, stack.place, size=row_bytes * (count + 1), kept=filled_bytes))
        self._builder.emit(steps.Copy(stack.place, filled_bytes, row.place, row_bytes))


def _shapes(values: Sequence[Tensor | Type]) -> list[Shape]:
    return [value.shape for value in values]
