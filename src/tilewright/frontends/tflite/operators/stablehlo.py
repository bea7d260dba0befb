"""Operators of StableHLO, which the converters from JAX and PyTorch write where TFLite has none of its own."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, require, scatter
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import ZERO, Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.operators.elementwise import elementwise
from tilewright.operators.padding import dilate, pad
from tilewright.operators.sizes import require_shape
from tilewright.operators.views import move_axis, unsqueeze
from tilewright.operators.windows import Window, tapped, taps

_REDUCERS = {
    "STABLEHLO_ADD": SUM,
    "STABLEHLO_MULTIPLY": PRODUCT,
    "STABLEHLO_MAXIMUM": MAXIMUM,
    "STABLEHLO_MINIMUM": MINIMUM,
}
_BODY_REDUCERS = {
    **_REDUCERS,
    "ADD": SUM,
    "MUL": PRODUCT,
    "MAXIMUM": MAXIMUM,
    "MINIMUM": MINIMUM,
    "LOGICAL_AND": MINIMUM,
    "LOGICAL_OR": MAXIMUM,
}


@handles(*_REDUCERS)
def combine(call: TfliteCall) -> Tensor:
    return elementwise(_REDUCERS[call.kind].combine, _plain(call), call[1])


def _plain(call: TfliteCall) -> Tensor:
    if call.info(0).is_quantized:
        raise UnsupportedError("this operator is not supported on quantised tensors")
    return call[0]


def _reducer_of(call: TfliteCall, option: str) -> Reducer | None:
    """Reads a subgraph that combines an old value with a new one. None means that it gives the new one."""
    body = call.context.resources.model.subgraphs[call.option(option, 0)]
    match body.operators:
        case () if body.outputs == body.inputs[1:]:
            return None
        case (only,) if only.kind in _BODY_REDUCERS and "fused_activation_function" not in only.options:
            if set(only.inputs) == set(body.inputs) and only.outputs == body.outputs:
                return _BODY_REDUCERS[only.kind]
    raise UnsupportedError("its subgraph must give one sum, product, minimum or maximum of its two inputs")


@handles("STABLEHLO_PAD")
def pad_(call: TfliteCall) -> Tensor:
    fill, factors = call.single(1), [gap + 1 for gap in call.option("interior_padding", [])]
    margins = list(zip(call.option("edge_padding_low", []), call.option("edge_padding_high", []), strict=True))
    return pad(dilate(call[0], factors, fill), margins, fill)


@handles("STABLEHLO_REDUCE_WINDOW")
def reduce_window(call: TfliteCall) -> Tensor:
    x, initial, reducer = _plain(call), call.single(1), _reducer_of(call, "body_subgraph_index")
    if reducer is None:
        raise UnsupportedError("its subgraph must combine its two inputs")
    ones, amounts = [1] * x.rank, call.option("padding", [0] * 2 * x.rank)
    margins = list(zip(amounts[::2], amounts[1::2], strict=True))
    data = pad(dilate(x, call.option("base_dilations", ones), initial), margins, initial)
    strides, dilations = call.option("window_strides", ones), call.option("window_dilations", ones)
    windows = list(map(Window, call.option("window_dimensions"), strides, dilations))
    shape, tap = [window.positions(length) for window, length in zip(windows, data.shape, strict=True)], taps(windows)
    return compute(
        shape, lambda *i: reducer.combine(initial, builder.reduce(reducer, data[tapped(windows, i, tap)], tap))
    )


class _Slices:
    """Relates an operand to a tensor of its slices, which a gather gives and a scatter takes.

    Some axes of that tensor run within a slice. The others pick a vector of indices, which says where the slice starts.
    """

    def __init__(self, call: TfliteCall, within: str, dropped: str, indexed: str) -> None:
        """The last three name the options that list axes."""
        call.redundant("indices_are_sorted", "unique_indices")  # promises, which we have no use for
        indices, vector_axis = call[1], call.option("index_vector_dim", 0)
        self._indices = unsqueeze(indices, [-1]) if vector_axis == indices.rank else move_axis(indices, vector_axis, -1)
        self._operand_rank, self._indexed = call[0].rank, call.option(indexed, [])
        require_shape(self._indices, [*self._indices.shape[:-1], len(self._indexed)], "the indices")
        kept = [axis for axis in range(self._operand_rank) if axis not in call.option(dropped, [])]
        self.operand_axes: dict[int, int] = dict(zip(call.option(within, []), kept, strict=True))

    def shape(self, slice_sizes: Sequence[Size]) -> list[Size]:
        batch, rank = iter(self._indices.shape[:-1]), self._indices.rank - 1 + len(self.operand_axes)
        if not set(self.operand_axes) <= set(range(rank)):
            raise ModelError(f"the axes {list(self.operand_axes)} do not fit rank {rank}")
        return [
            slice_sizes[self.operand_axes[axis]] if axis in self.operand_axes else next(batch) for axis in range(rank)
        ]

    def starts(self, i: Sequence[Expr]) -> list[Expr]:
        """Returns where in the operand the slice of an element starts."""
        batch = [j for axis, j in enumerate(i) if axis not in self.operand_axes]
        given = {axis: scalar.cast(self._indices[[*batch, n]], INDEX) for n, axis in enumerate(self._indexed)}
        return [given.get(axis, ZERO) for axis in range(self._operand_rank)]

    def offsets(self, i: Sequence[Expr]) -> list[Expr]:
        """Returns where an element lies in its slice."""
        given = {operand_axis: i[axis] for axis, operand_axis in self.operand_axes.items()}
        return [given.get(axis, ZERO) for axis in range(self._operand_rank)]


@handles("STABLEHLO_GATHER")
def gather(call: TfliteCall) -> Tensor:
    """A slice moves as far as it must to fit."""
    x, sizes = call[0], call.option("slice_sizes")
    slices = _Slices(call, "offset_dims", "collapsed_slice_dims", "start_index_map")
    last_starts = [index(length) - max(size, 1) for size, length in zip(sizes, x.shape, strict=True)]
    for last, size, length in zip(last_starts, sizes, x.shape, strict=True):
        require(last >= 0, "a slice of {} does not fit an axis of {}", size, length)

    def element(*i: Expr) -> Expr:
        axes = zip(slices.starts(i), last_starts, slices.offsets(i), strict=True)
        return x[[scalar.clamp(start, 0, last) + offset for start, last, offset in axes]]

    return compute(slices.shape(sizes), element)


@handles("STABLEHLO_SCATTER")
def scatter_(call: TfliteCall) -> Tensor:
    """An update that falls outside the operand is dropped."""
    x, updates = _plain(call), call[2]
    slices = _Slices(call, "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")
    sizes = {operand_axis: updates.shape[axis] for axis, operand_axis in slices.operand_axes.items()}
    require_shape(updates, slices.shape([sizes.get(axis, 1) for axis in range(x.rank)]), "the updates")

    def update(*i: Expr) -> tuple[list[Expr], Expr, Expr]:
        at = list(map(scalar.add, slices.starts(i), slices.offsets(i)))
        return at, updates[i], scalar.all_of(map(scalar.within, at, x.shape))

    return scatter(x, updates.shape, update, _reducer_of(call, "update_computation_subgraph_index"))
