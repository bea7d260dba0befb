"""The diagonals of matrices."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import ModelError
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute
from tilewright.ir.expr import Expr, Shape, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import require_rank, require_shape

_ALIGNMENTS = ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")  # of those above the main diagonal, and below


@dataclass(frozen=True)
class _Band:
    """Some diagonals of a matrix, stored as rows from the highest down. A short one is padded on one side."""

    lowest: int
    highest: int
    alignment: str
    rows: Size
    columns: Size

    @property
    def shape(self) -> Shape:
        """A single diagonal has no axis of its own."""
        longest = as_size(scalar.minimum(self.rows + min(self.highest, 0), self.columns - max(self.lowest, 0)))
        return (longest,) if self.lowest == self.highest else (self.highest - self.lowest + 1, longest)

    def padding_before(self, diagonal: Expr) -> Expr:
        length = scalar.minimum(self.rows + scalar.minimum(diagonal, 0), self.columns - scalar.maximum(diagonal, 0))
        above, below = (self.shape[-1] - length if side == "RIGHT" else index(0) for side in self.alignment.split("_"))
        return scalar.where(diagonal > 0, above, below)

    def read(self, stored: Tensor, at: tuple[Expr, ...], otherwise: Expr) -> Expr:
        """Returns the element of a matrix if it is in the band."""
        *batch, i, j = at
        row = [] if self.lowest == self.highest else [self.highest - (j - i)]
        value = stored[[*batch, *row, scalar.minimum(i, j) + self.padding_before(j - i)]]
        return scalar.where((j - i >= self.lowest) & (j - i <= self.highest), value, otherwise)


def _diagonals(call: TfCall, position: int) -> tuple[int, int, str]:
    """The first version of each operator knows only the main diagonal, and the second pads on the right."""
    given = call.integers(position) if position < len(call.inputs) else [0]
    if len(given) not in (1, 2) or given[0] > given[-1]:
        raise ModelError(f"k must be a diagonal, or the lowest and the highest, but is {given}")
    return given[0], given[-1], call.choice("align", _ALIGNMENTS, "LEFT_LEFT")


@handles("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def take_diagonals(call: TfCall) -> Tensor:
    require_rank(x := call[0], "the matrices", 2)
    band = _Band(*_diagonals(call, 1), *x.shape[-2:])
    fill = call.scalar(2) if len(call.inputs) > 2 else scalar.const(0, x.dtype)

    def element(*at: Expr) -> Expr:
        diagonal = index(band.highest) - (at[-2] if len(band.shape) == 2 else 0)
        step = at[-1] - band.padding_before(diagonal)
        i, j = step - scalar.minimum(diagonal, 0), step + scalar.maximum(diagonal, 0)
        is_inside = scalar.within(i, band.rows) & scalar.within(j, band.columns)
        return scalar.where(is_inside, x[[*at[: x.rank - 2], i, j]], fill)

    return compute((*x.shape[:-2], *band.shape), element)


@handles("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def from_diagonals(call: TfCall) -> Tensor:
    stored, (lowest, highest, alignment) = call[0], _diagonals(call, 1)
    require_rank(stored, "the diagonals", band_rank := 1 if lowest == highest else 2)
    least_rows, least_columns = stored.shape[-1] - min(highest, 0), stored.shape[-1] + max(lowest, 0)
    rows, columns = (call.index(n) if len(call.inputs) > n else index(-1) for n in (2, 3))
    side = scalar.where((rows < 0) & (columns < 0), scalar.maximum(least_rows, least_columns), 0)
    band = _Band(
        lowest,
        highest,
        alignment,
        bind_size(scalar.where(rows < 0, scalar.maximum(least_rows, side), rows)),
        bind_size(scalar.where(columns < 0, scalar.maximum(least_columns, side), columns)),
    )
    batch, fill = stored.shape[:-band_rank], call.scalar(4) if len(call.inputs) > 4 else scalar.const(0, stored.dtype)
    require_shape(stored, (*batch, *band.shape), "the diagonals")
    return compute((*batch, band.rows, band.columns), lambda *at: band.read(stored, at, fill))


@handles("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diagonals(call: TfCall) -> Tensor:
    require_rank(x := call[0], "the matrices", 2)
    band = _Band(*_diagonals(call, 2), *x.shape[-2:])
    require_shape(call[1], (*x.shape[:-2], *band.shape), "the diagonals")
    return compute(x.shape, lambda *at: band.read(call[1], at, x[at]))


@handles("MatrixBandPart")
def keep_band(call: TfCall) -> Tensor:
    """A negative number of diagonals keeps all on that side."""
    require_rank(x := call[0], "the matrices", 2)
    below, above = call.index(1), call.index(2)

    def element(*at: Expr) -> Expr:
        diagonal = at[-1] - at[-2]
        return scalar.where(((below < 0) | (-diagonal <= below)) & ((above < 0) | (diagonal <= above)), x[at], 0)

    return compute(x.shape, element)


@handles("Diag")
def from_tensor_diagonal(call: TfCall) -> Tensor:
    """The result has each axis twice."""
    x = call[0]

    def element(*at: Expr) -> Expr:
        first, second = at[: x.rank], at[x.rank :]
        return scalar.where(scalar.all_of(map(scalar.eq, first, second)), x[first], 0)

    return compute(x.shape * 2, element)


@handles("DiagPart")
def take_tensor_diagonal(call: TfCall) -> Tensor:
    x = call[0]
    require_shape(x, (shape := x.shape[: x.rank // 2]) * 2, "the data")
    return compute(shape, lambda *at: x[at * 2])
