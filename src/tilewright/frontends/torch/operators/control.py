"""Branches and loops. A number crosses into and out of a nested graph as a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from tilewright.frontends.torch.call import Operand, TorchCall, handles, number, tensor_of
from tilewright.ir import control
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import iteration


def _truth(value: Operand) -> Expr:
    return number(value[[0] * value.rank] if isinstance(value, Tensor) else value, BOOL)


def _tensors(call: TorchCall, graph: GraphModule, inputs: Sequence[Any]) -> list[Tensor]:
    return list(map(tensor_of, call.run(graph, inputs)))


@handles("higher_order::cond")
def cond(
    call: TorchCall, test: Operand, then: GraphModule, otherwise: GraphModule, inputs: Sequence[Any]
) -> Sequence[Tensor]:
    return control.branch(_truth(test), lambda: _tensors(call, then, inputs), lambda: _tensors(call, otherwise, inputs))


@handles("higher_order::while_loop")
def while_loop(
    call: TorchCall, test: GraphModule, step: GraphModule, initial: Sequence[Operand], others: Sequence[Any]
) -> list[Tensor]:
    def proceeds(carried: Sequence[Tensor]) -> Expr:
        return _truth(call.run(test, [*carried, *others])[0])

    def body(_: Tensor, carried: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        updated = _tensors(call, step, [*carried, *others])
        return proceeds(updated), updated, []

    start = list(map(tensor_of, initial))
    return control.loop(int(INT64.highest), proceeds(start), start, body)[0]


@handles("higher_order::scan")
def scan(
    call: TorchCall, step: GraphModule, initial: Sequence[Tensor], inputs: Sequence[Tensor], others: Sequence[Any]
) -> list[Tensor]:
    def body(states: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        found = _tensors(call, step, [*states, *slices, *others])
        return found[: len(states)], found[len(states) :]

    track, stacked = iteration.Track(), len(call.node.meta["val"]) - len(initial)
    finals, stacks = iteration.scan(initial, inputs, body, [track] * len(inputs), [track] * stacked)
    return [*finals, *stacks]


@handles("higher_order::map_impl")
def map_rows(call: TorchCall, step: GraphModule, inputs: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    return scan(call, step, [], inputs, others)
