"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx import flow
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import per_axis, single_index
from tilewright.frontends.onnx.values import OnnxValue, only_tensors
from tilewright.frontends.operands import known_value, single
from tilewright.ir import control, scalar
from tilewright.ir.builder import MAX_RANK, bind_size, compute, require
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import ONE, TRUE, Expr, Size, symbols_in
from tilewright.ir.graph import Input, Tensor, reachable
from tilewright.ir.program import NeedsFeeds
from tilewright.operators.creation import full
from tilewright.operators.iteration import Track, scan
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import slice_at

UNLIMITED = int(INT64.highest)


@handles("If")
def if_(call: OnnxCall) -> list[OnnxValue]:
    condition = _condition(call[0])
    then, otherwise = (
        partial(call.context.subgraph, flow.subgraph_taking(call.attribute(name), 0), [])
        for name in ("then_branch", "else_branch")
    )
    return list(flow.branch(condition, then, otherwise, lambda: _decided(call, condition)))


def _decided(call: OnnxCall, condition: Expr) -> bool:
    """The condition of branches that differ in rank. If inputs decide it, the model is specialised on them."""
    dynamic_sizes = call.context.dynamic_sizes
    if not condition.sources:
        if all(size.name in dynamic_sizes for size in symbols_in([condition])):
            raise NeedsFeeds(sizes=[dynamic_sizes[size.name] for size in symbols_in([condition])])
        if condition.op == "eq" and ONE in condition.args:
            return True  # torch.squeeze on a size that depends on data: its author expects the axis to go
    nodes = reachable([call[0].node], lambda node: [t.node for t in node.inputs])
    if not all(_is_setting(node.output) for node in nodes if isinstance(node.definition, Input)):
        raise UnsupportedError("the branches give tensors of different ranks, and data decides between them")
    return bool(known_value(call[0]).item())


def _is_setting(x: Tensor) -> bool:
    """Whether an input looks like a flag or a shape, which takes few values over many runs."""
    return not x.dtype.is_float and x.rank <= 1 and isinstance(x.size, int) and x.size <= MAX_RANK


@handles("Loop")
def loop(call: OnnxCall) -> list[OnnxValue]:
    count, condition, initial = call.optional(0), call.optional(1), call.values(2)
    body = flow.subgraph_taking(call.attribute("body"), 2 + len(initial))
    _require_outputs(body, 1 + len(initial))

    def step(iteration: Tensor, carried: flow.Values) -> tuple[Expr, flow.Values, Sequence[Tensor]]:
        # Older exporters declare these two as vectors of one element.
        shapes = ([1] * len(info.type.tensor_type.shape.dim) for info in body.input)
        head = list(map(full, shapes, (iteration[()], TRUE)))
        proceed, *outputs = call.context.subgraph(body, [*head, *carried])
        counted = count is not None and condition is None
        return TRUE if counted else _condition(proceed), outputs[: len(carried)], only_tensors(outputs[len(carried) :])

    limit = UNLIMITED if count is None else single_index(count, "the trip count")
    finals, stacks = flow.loop(limit, TRUE if condition is None else _condition(condition), initial, step)
    return [*finals, *stacks]


@handles("Scan")
def scan_(call: OnnxCall) -> list[Tensor]:
    operands = call.tensors if call.opset >= 9 else [call[n] for n in range(1, len(call.inputs))]
    body = flow.subgraph_taking(call.attribute("body"), len(operands))
    scanned = call.attribute("num_scan_inputs")
    if not 0 < scanned <= len(operands):
        raise ModelError(f"num_scan_inputs must be from 1 to {len(operands)}, but is {scanned}")
    states = len(operands) - scanned
    _require_outputs(body, states)

    def step(carried: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        outputs = only_tensors(call.context.subgraph(body, [*carried, *slices]))
        return outputs[:states], outputs[states:]

    def tracks(axes: str, directions: str, count: int) -> list[Track]:
        return list(map(Track, per_axis(call, axes, count, 0), map(bool, per_axis(call, directions, count, 0))))

    reading = tracks("scan_input_axes", "scan_input_directions" if call.opset >= 9 else "directions", scanned)
    writing = tracks("scan_output_axes", "scan_output_directions", len(body.output) - states)

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        finals, stacks = scan(operands[:states], operands[states:], step, reading, writing)
        return [*finals, *stacks]

    if call.opset >= 9:
        return run(operands)
    batch, steps = _batch_and_steps(operands, states)
    lengths = call.optional(0)
    if lengths is not None:
        require_rank(lengths, "sequence_lens", 1, 1)
        same_size(lengths.shape[0], batch, "sequence_lens and the batch")

    def example(n: Tensor, _: list[Tensor]) -> tuple[Expr, Sequence[Tensor], Sequence[Tensor]]:
        """Opset 8 scans each example of a batch for its own number of steps."""
        rows = [slice_at(x, 0, n[()]) for x in operands]
        if lengths is None:
            return TRUE, [], run(rows)
        length = bind_size(lengths[n[()]])
        require(scalar.le(length, steps), "sequence_lens holds {}, but there are {} steps", length, steps)
        outputs = run([*rows[:states], *(_with_length(x, length) for x in rows[states:])])
        return TRUE, [], [*outputs[:states], *(_with_length(y, steps) for y in outputs[states:])]

    return control.loop(batch, TRUE, [], example)[1]


def _batch_and_steps(operands: Sequence[Tensor], states: int) -> tuple[Size, Size]:
    for n, x in enumerate(operands):
        require_rank(x, "a state" if n < states else "a scanned input", 1 if n < states else 2)
        same_size(x.shape[0], operands[0].shape[0], "the batch sizes")
        if n > states:
            same_size(x.shape[1], operands[states].shape[1], "the lengths of the scanned inputs")
    return operands[0].shape[0], operands[states].shape[1]


def _with_length(x: Tensor, length: Size) -> Tensor:
    """`x` cut short or padded with zeros along its first axis."""
    return compute((length, *x.shape[1:]), lambda n, *i: scalar.where(n < x.shape[0], x[[n, *i]], 0))


def _condition(value: OnnxValue) -> Expr:
    if not isinstance(value, Tensor) or value.dtype is not BOOL:
        raise ModelError("the condition must be a bool tensor")
    return single(value, "the condition")


def _require_outputs(body: onnx.GraphProto, least: int) -> None:
    if len(body.output) < least:
        raise ModelError(f"the body must have at least {least} outputs, but has {len(body.output)}")
