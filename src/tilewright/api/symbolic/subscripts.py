"""NumPy's basic indexing of a whole tensor: slices, single positions, `...` and `None`."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.api.symbolic.values import size_of
from tilewright.errors import ModelError
from tilewright.ir import builder, scalar
from tilewright.ir.builder import MAX_ELEMENTS
from tilewright.ir.expr import Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import from_end
from tilewright.operators.views import Span, slice_span


def sliced(x: Tensor, subscripts: Sequence[object]) -> Tensor:
    spans: list[Span] = []  # for each axis of `x`
    shape: list[Size] = []
    positions: dict[int, int] = {}  # in the result, of each axis of `x` that it keeps
    for subscript in _with_every_axis(x, subscripts):
        if subscript is None:
            shape.append(1)
            continue
        size = x.shape[len(spans)]
        if isinstance(subscript, slice):
            positions[len(spans)] = len(shape)
            spans.append(_span(subscript, size))
            shape.append(spans[-1].length)
        else:
            i = index(size_of(subscript))
            builder.require((i >= -size) & (i < size), "the index {} is out of range for an axis of size {}", i, size)
            spans.append(Span(from_end(i, size), 1))

    def element(*i: Expr) -> Expr:
        return x[[span.first + (i[positions[n]] * span.step if n in positions else 0) for n, span in enumerate(spans)]]

    return builder.compute(shape, element)


def _with_every_axis(x: Tensor, subscripts: Sequence[object]) -> list[object]:
    ellipses = [n for n, subscript in enumerate(subscripts) if subscript is ...]
    count = sum(subscript is not None for subscript in subscripts) - len(ellipses)
    if len(ellipses) > 1 or count > x.rank:
        raise ModelError(f"a tensor of rank {x.rank} takes at most that many indices and one ..., not {subscripts}")
    at = ellipses[0] if ellipses else len(subscripts)
    return [*subscripts[:at], *[slice(None)] * (x.rank - count), *subscripts[at + 1 :]]


def _span(subscript: slice, size: Size) -> Span:
    step = 1 if subscript.step is None else size_of(subscript.step)
    if not isinstance(step, int) or step == 0:
        raise ModelError(f"the step of a slice must be a fixed number other than 0, but is {step}")
    if subscript.start is None and subscript.stop is None:
        length = builder.checked_shape([scalar.ceildiv(size, abs(step))])[0]
        return Span(0 if step > 0 else size - 1, length, step)
    ends = (0, MAX_ELEMENTS) if step > 0 else (MAX_ELEMENTS, -MAX_ELEMENTS)
    given = (subscript.start, subscript.stop)
    start, stop = (end if bound is None else size_of(bound) for bound, end in zip(given, ends, strict=True))
    span = slice_span(size, start, stop, step)
    if step > 0:
        return span
    # Going backwards, NumPy takes nothing from a start before the first element, where ONNX takes that element.
    (length,) = builder.checked_shape([scalar.where(index(start) < -size, 0, index(span.length))])
    return span._replace(length=length)
