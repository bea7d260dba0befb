"""Products in which each row has a matrix of its own choosing, as in a mixture of experts.

The rows are gathered into tiles that each have one expert. So only the chosen experts are read, and each is read once
for a whole tile. An expert's last tile is filled up with rows whose results are dropped.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, reduce_axis, scatter, total
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expr import TRUE, Expr, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators.creation import full
from tilewright.operators.cumulative import cumulative
from tilewright.operators.gathering import checked
from tilewright.operators.sizes import require_rank, require_shape, same_size

TILES_PER_EXPERT = 2  # on average, so that about a fifth of the rows are only there to fill a tile
MAX_TILE_ROWS = 48


class Routing:
    """Where each row goes among the tiles, given a vector with the number of each row's expert."""

    def __init__(self, chosen: Tensor, experts: Size) -> None:
        if not chosen.dtype.is_integer:
            raise ModelError(f"the numbers of the experts must be integers, not {chosen.dtype}")
        (rows,) = chosen.shape
        self._experts = experts
        self._height = height = as_size(scalar.clamp(index(rows) // (TILES_PER_EXPERT * experts), 1, MAX_TILE_ROWS))
        valid = compute([rows], lambda s: checked(scalar.within(_at(chosen, s), experts), chosen[s], [experts]))
        is_chosen = compute((rows, experts), lambda s, e: scalar.cast(scalar.eq(_at(valid, s), e), INT32))
        earlier = cumulative(SUM, is_chosen, 0, exclusive=True)
        row, expert = reduce_axis(rows), reduce_axis(experts)
        tiles = compute(
            [experts], lambda e: scalar.ceildiv(scalar.cast(total(is_chosen[row, e], [row]), INDEX), height)
        )
        ends = cumulative(SUM, tiles, 0)
        self._tiles = bind_size(total(tiles[expert], [expert]))

        def slot(s: Expr) -> Expr:
            e = _at(valid, s)
            return (_at(ends, e) - _at(tiles, e)) * height + _at(earlier, s, e)

        self._slots = compute([rows], slot)
        self._expert_of = compute([self._tiles], lambda t: total(scalar.cast(_at(ends, expert) <= t, INT32), [expert]))
        first_row = full([self._tiles * height], scalar.const(0, INT32))
        self._sources = scatter(first_row, [rows], lambda s: ([_at(self._slots, s)], scalar.cast(s, INT32), TRUE))

    def gathered(self, row: Callable[[Expr, Expr], Expr], width: Size) -> Tensor:
        """Returns [tiles, rows, width], given the element of each row at each position."""
        shape = (self._tiles, self._height, width)
        return compute(shape, lambda t, r, k: row(_at(self._sources, t * self._height + r), k))

    def product(self, tiles: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiplies each tile by its expert's part of `weights` [experts, K, N], and adds that of `bias`."""
        require_rank(weights, "the weights of the experts", 3, 3)
        same_size(weights.shape[0], self._experts, "the numbers of experts")
        k = reduce_axis(same_size(tiles.shape[2], weights.shape[1], "the widths of the rows and of the experts"))
        shape, dtype = (*tiles.shape[:2], weights.shape[2]), tiles.dtype

        def element(t: Expr, r: Expr, n: Expr) -> Expr:
            return total(tiles[t, r, k] * scalar.cast(weights[_at(self._expert_of, t), k, n], dtype), [k])

        y = compute(shape, element)
        if bias is None:
            return y
        require_shape(bias, (self._experts, shape[2]), "the bias of the experts")
        return compute(shape, lambda t, r, n: y[t, r, n] + scalar.cast(bias[_at(self._expert_of, t), n], dtype))

    def result(self, tiles: Tensor, row: Expr, column: Expr) -> Expr:
        slot = _at(self._slots, row)
        return tiles[slot // self._height, slot % self._height, column]


def grouped_matmul(x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None) -> Tensor:
    """y[m, s] = x[m] @ weights[chosen[m, s]] + bias[chosen[m, s]]."""
    require_rank(x, "the data", 2, 2)
    require_rank(chosen, "the numbers of the experts", 2, 2)
    require_rank(weights, "the weights of the experts", 3, 3)
    rows, choices = same_size(x.shape[0], chosen.shape[0], "the rows of the data and of the choices"), chosen.shape[1]
    routing = Routing(compute([rows * choices], lambda s: chosen[s // choices, s % choices]), weights.shape[0])
    tiles = routing.gathered(lambda s, k: scalar.cast(x[s // choices, k], x.dtype.working), x.shape[1])
    y = routing.product(tiles, weights, bias)
    shape = (rows, choices, y.shape[2])
    return compute(shape, lambda m, s, n: scalar.cast(routing.result(y, m * choices + s, n), x.dtype))


def _at(positions: Tensor, *i: Expr) -> Expr:
    return scalar.cast(positions[i], INDEX)
