"""Sequences and optionals."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from tilewright.errors import ModelError
from tilewright.frontends.onnx import flow
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.interface import declared_port
from tilewright.frontends.onnx.operators.operands import single_index
from tilewright.frontends.onnx.reader import element_type
from tilewright.frontends.onnx.values import Form, Maybe, OnnxValue, only_tensors, unwrapped
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, literal
from tilewright.ir.control import Arm
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import FALSE, TRUE, ZERO, Expr, index
from tilewright.ir.graph import Tensor
from tilewright.operators import sequences
from tilewright.operators.sequences import Listed, TensorSequence
from tilewright.operators.sizes import same_size

MAX_UNROLLED = 16  # a SequenceMap over more items is a loop, if their ranks allow


def _sequence(value: OnnxValue) -> TensorSequence:
    payload = unwrapped(value)
    if isinstance(payload, Tensor):
        raise ModelError(f"a sequence was expected, but a tensor of {payload.type} was given")
    return payload


def _position(call: OnnxCall, number: int) -> Expr | None:
    position = call.optional(number)
    return None if position is None else single_index(position, "the position")


@handles("SequenceEmpty")
def sequence_empty(call: OnnxCall) -> Listed:
    return Listed((), element_type(call.attribute("dtype", onnx.TensorProto.FLOAT)))


@handles("SequenceConstruct")
def sequence_construct(call: OnnxCall) -> Listed:
    return Listed(tuple(call.tensors), call[0].dtype)


@handles("SequenceLength")
def sequence_length(call: OnnxCall) -> Tensor:
    return literal([_sequence(call.value(0)).length], ())


@handles("SequenceAt")
def sequence_at(call: OnnxCall) -> Tensor:
    return sequences.item_at(_sequence(call.value(0)), single_index(call[1], "the position"))


@handles("SequenceInsert")
def sequence_insert(call: OnnxCall) -> TensorSequence:
    return sequences.insert(_sequence(call.value(0)), call[1], _position(call, 2))


@handles("SequenceErase")
def sequence_erase(call: OnnxCall) -> TensorSequence:
    position = _position(call, 1)
    return sequences.erase(_sequence(call.value(0)), index(-1) if position is None else position)


@handles("SplitToSequence")
def split_to_sequence(call: OnnxCall) -> TensorSequence:
    x, split, axis = call[0], call.optional(1), call.attribute("axis", 0)
    if split is not None and split.rank:
        return sequences.split(x, axis, split)
    chunk = 1 if split is None else bind_size(single_index(split, "split"))
    # The schema ignores keepdims beside any split, but PyTorch exports unbind with a split of 1 and relies on it.
    if chunk == 1 and not call.attribute("keepdims", 1):
        return sequences.unstack(x, axis)
    return sequences.split_evenly(x, axis, chunk)


@handles("ConcatFromSequence")
def concat_from_sequence(call: OnnxCall) -> Tensor:
    join = sequences.stack if call.attribute("new_axis", 0) else sequences.concatenate
    return join(_sequence(call.value(0)), call.attribute("axis"))


@handles("SequenceMap")
def sequence_map(call: OnnxCall) -> list[OnnxValue]:
    body = flow.subgraph_taking(call.attribute("body"), len(call.inputs))
    length, operands = _sequence(call.value(0)).length, [unwrapped(value) for value in call.values()]
    mapped = [x for x in operands if not isinstance(x, Tensor)]
    for sequence in mapped:
        length = same_size(length, sequence.length, "the lengths of the sequences")

    def apply(position: Expr) -> list[Tensor]:
        items = [x if isinstance(x, Tensor) else sequences.item_at(x, position) for x in operands]
        return only_tensors(call.context.subgraph(body, items))

    def extended(results: flow.Values, position: Expr) -> list[OnnxValue]:
        return [sequences.insert(_sequence(s), y) for s, y in zip(results, apply(position), strict=True)]

    def step(iteration: Tensor, results: flow.Values) -> tuple[Expr, flow.Values, Sequence[Tensor]]:
        return TRUE, extended(results, scalar.cast(iteration[()], INDEX)), []

    declared = [info.type.tensor_type.elem_type for info in body.output]
    dtypes = map(element_type, declared) if all(declared) else (y.dtype for y in Arm.of(lambda: apply(ZERO)).value)
    results: list[OnnxValue] = [Listed((), dtype) for dtype in dtypes]
    mixed_ranks = any(len(sequences.by_rank(sequence.outlines)) > 1 for sequence in mapped)
    if isinstance(length, int) and (length <= MAX_UNROLLED or mixed_ranks):
        for position in range(length):
            results = extended(results, index(position))
        return results
    if not all(sequence.outlines for sequence in mapped):
        return results
    operands = [x if isinstance(x, Tensor) else sequences.pack(x) for x in operands]
    return flow.loop(length, TRUE, results, step)[0]


@handles("Optional")
def optional(call: OnnxCall) -> Maybe:
    if any(value is not None for value in call.inputs):
        return Maybe(TRUE, unwrapped(call.value(0)))
    port = declared_port("type", call.attribute("type"))
    if port.sequence:
        return Maybe(FALSE, Listed((), port.dtype))
    return Maybe(FALSE, Form(Tensor, port.dtype, (sequences.outline(port.shape or ()),)).blank())


@handles("OptionalHasElement")
def optional_has_element(call: OnnxCall) -> Tensor:
    value = next(iter(call.inputs), None)
    return compute((), lambda: value.present if isinstance(value, Maybe) else value is not None)


@handles("OptionalGetElement")
def optional_get_element(call: OnnxCall) -> OnnxValue:
    return unwrapped(call.value(0))
