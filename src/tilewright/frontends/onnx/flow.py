"""Branches and loops over ONNX's values, which `ir.control` sees as plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.arms import either_arm, only_arm
from tilewright.frontends.onnx.values import Form, Maybe, OnnxValue, unwrapped
from tilewright.ir import control
from tilewright.ir.control import Arm
from tilewright.ir.expr import FALSE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.sequences import Packed, fixed_item_size, pack

Values = Sequence[OnnxValue]
Body = Callable[[Tensor, Values], tuple[Expr, Values, Sequence[Tensor]]]


def subgraph_taking(graph: onnx.GraphProto, count: int) -> onnx.GraphProto:
    """The subgraph of a node that passes it `count` values.

    Up to IR version 3, a graph had to list its initializers among its inputs. No node passes values for those.
    """
    stored = {tensor.name for tensor in graph.initializer}
    passed = [info for info in graph.input if info.name not in stored]
    if count == len(graph.input) or count != len(passed):
        return graph
    trimmed = onnx.GraphProto()
    trimmed.CopyFrom(graph)
    trimmed.ClearField("input")
    trimmed.input.extend(passed)
    return trimmed


def branch(
    condition: Expr, then: Callable[[], Values], otherwise: Callable[[], Values], guess: Callable[[], bool]
) -> Values:
    """The values of one side or the other.

    A side that is invalid for these shapes becomes an error of the runs that take it. So does the side that `guess`
    rejects, if the two give tensors of different ranks.
    """
    return either_arm(condition, then, otherwise, lambda first, second: _joined(condition, first, second, guess))


def _joined(condition: Expr, first: Arm[Values], second: Arm[Values], guess: Callable[[], bool]) -> Values:
    if len(first.value) != len(second.value):
        raise ModelError(f"one branch has {len(first.value)} outputs, and the other {len(second.value)}")
    forms = []
    for a, b in zip(map(Form.of, first.value), map(Form.of, second.value), strict=True):
        if (form := a.join(b)) is None:
            kept, holds, other = (first, condition, b) if guess() else (second, ~condition, a)
            return only_arm(
                kept, holds, f"the branch taken gives {other}, but the model was compiled for the other's rank"
            )
        forms.append(form)
    arms = (arm.extended(lambda values: _flatten(forms, values)) for arm in (first, second))
    return _rebuild(forms, control.join_arms(condition, *arms))


def loop(limit: Size, condition: Expr, initial: Values, body: Body) -> tuple[list[OnnxValue], list[Tensor]]:
    """`control.loop`, where the body is also built again whenever a carried value needs a more general form."""
    forms = [Form.of(value) for value in initial]
    updated: Values = ()

    def step(iteration: Tensor, carried: list[Tensor]) -> tuple[Expr, Sequence[Tensor], Sequence[Tensor]]:
        nonlocal updated
        proceed, updated, stacked = body(iteration, _rebuild(forms, carried))
        wider = _widened(forms, [Form.of(value) for value in updated])
        if [form.layout for form in wider] != [form.layout for form in forms]:
            raise _OutgrownError(wider)
        return proceed, _flatten(forms, updated), stacked

    with control.lessons(tuple((form.dtype, form.container is Tensor and form.ranks) for form in forms)) as notes:
        forms = _widened(forms, notes.get("forms", forms))
        while True:
            try:
                finals, stacks = control.loop(limit, condition, _flatten(forms, initial), step)
                break
            except _OutgrownError as outgrown:
                forms = notes["forms"] = outgrown.forms
    # A body may take an optional and give its element, and then so does the loop.
    results = zip(_rebuild(forms, finals), updated, strict=True)
    return [result if isinstance(last, Maybe) else unwrapped(result) for result, last in results], stacks


class _OutgrownError(Exception):
    def __init__(self, forms: list[Form]) -> None:
        super().__init__()
        self.forms = forms


def _widened(forms: Sequence[Form], others: Sequence[Form]) -> list[Form]:
    wider = []
    for form, other in zip(forms, others, strict=True):
        if (joined := form.join(other)) is None:
            raise UnsupportedError(f"a loop must keep the rank of what it carries, but turns {form} into {other}")
        wider.append(joined)
    return wider


def _flatten(forms: Sequence[Form], values: Values) -> Sequence[Tensor]:
    tensors = []
    for form, value in zip(forms, values, strict=True):
        tensors += form.tensors(value)
        if _carries_ends(form):
            payload = value.payload if isinstance(value, Maybe) else unwrapped(value)
            is_absent = isinstance(value, Maybe) and value.present is FALSE
            sequence = form.blank() if is_absent else payload
            assert not isinstance(sequence, Tensor)
            tensors.append(pack(sequence, form.outlines).ends)
    return tensors


def _rebuild(forms: Sequence[Form], tensors: Sequence[Tensor]) -> list[OnnxValue]:
    rest = iter(tensors)
    values = []
    for form in forms:
        value = form.rebuild(rest)
        if _carries_ends(form):
            sequence = value.payload if isinstance(value, Maybe) else value
            assert isinstance(sequence, Packed)
            sequence.ends = next(rest)
        values.append(value)
    return values


def _carries_ends(form: Form) -> bool:
    """Whether a sequence takes its table of ends along, as working that out again would cost a step for each item."""
    return form.container is Packed and fixed_item_size(form.outlines) is None
