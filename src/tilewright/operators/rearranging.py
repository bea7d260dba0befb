"""Operators that repeat, shuffle or mask elements by their position."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.operators.padding import Margins, pad
from tilewright.operators.sizes import normalize_axes, replaced, require_rank, require_shape
from tilewright.operators.views import reshape, transpose


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    if len(repeats) != x.rank:
        raise ModelError(f"there are {len(repeats)} repeats for {x.rank} axes")
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return compute(shape, lambda *i: x[[j % size for j, size in zip(i, x.shape, strict=True)]])


def triangle(x: Tensor, diagonal: Expr, upper: bool) -> Tensor:
    """Each matrix of `x`, with zeros on one side of a diagonal."""
    require_rank(x, "the data", 2)

    def element(*i: Expr) -> Expr:
        offset = i[-1] - i[-2]
        return scalar.where(offset >= diagonal if upper else offset <= diagonal, x[i], 0)

    return compute(x.shape, element)


def depth_to_space(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """Spreads channels over squares of pixels. With `channels_first`, a square comes from adjacent channels."""
    _require_blocks(x, block)
    n, c, h, w = x.shape
    depth = _divided(c, block * block, "channels")
    if channels_first:
        blocks = transpose(reshape(x, [n, depth, block, block, h, w]), [0, 1, 4, 2, 5, 3])
    else:
        blocks = transpose(reshape(x, [n, block, block, depth, h, w]), [0, 3, 4, 1, 5, 2])
    return reshape(blocks, [n, depth, h * block, w * block])


def space_to_depth(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """The inverse of `depth_to_space`."""
    _require_blocks(x, block)
    n, c, h, w = *x.shape[:2], _divided(x.shape[2], block, "rows"), _divided(x.shape[3], block, "columns")
    blocks = compute([n, c, block, block, h, w], lambda b, f, p, q, i, j: x[b, f, i * block + p, j * block + q])
    return reshape(blocks if channels_first else transpose(blocks, [0, 2, 3, 1, 4, 5]), [n, c * block * block, h, w])


def space_to_batch(x: Tensor, blocks: Sequence[int], margins: Margins, fill: Expr) -> Tensor:
    """Pads the axes after the batch, and makes a batch of each offset within the blocks that those divide into."""
    _require_block_shape(x, blocks, margins)
    padded = pad(x, [(0, 0), *margins, *[(0, 0)] * (x.rank - 1 - len(blocks))], fill)
    batch, end = x.shape[0], 1 + len(blocks)
    counts = [_divided(size, block, "elements") for size, block in zip(padded.shape[1:end], blocks, strict=True)]

    def element(*i: Expr) -> Expr:
        *offsets, n = unflatten(i[0], [*blocks, batch])
        spatial = [j * block + offset for j, block, offset in zip(i[1:end], blocks, offsets, strict=True)]
        return padded[[n, *spatial, *i[end:]]]

    return compute([math.prod(blocks) * batch, *counts, *x.shape[end:]], element)


def batch_to_space(x: Tensor, blocks: Sequence[int], crops: Margins) -> Tensor:
    """The inverse of `space_to_batch`."""
    _require_block_shape(x, blocks, crops)
    batch, end = _divided(x.shape[0], math.prod(blocks), "members of the batch"), 1 + len(blocks)
    crops = [(bind_size(index(before)), bind_size(index(after))) for before, after in crops]
    lengths = [size * block - sum(crop) for size, block, crop in zip(x.shape[1:end], blocks, crops, strict=True)]

    def element(*i: Expr) -> Expr:
        uncropped = [j + before for j, (before, _) in zip(i[1:end], crops, strict=True)]
        source = flatten([*map(scalar.mod, uncropped, blocks), i[0]], [*blocks, batch])
        return x[[source, *map(scalar.floordiv, uncropped, blocks), *i[end:]]]

    return compute([batch, *lengths, *x.shape[end:]], element)


def _require_block_shape(x: Tensor, blocks: Sequence[int], margins: Margins) -> None:
    require_rank(x, "the data", 1 + len(blocks))
    if len(margins) != len(blocks) or min(blocks, default=1) < 1:
        raise ModelError(f"each of {len(margins)} axes needs a positive size of block, but those are {list(blocks)}")


def reverse_prefixes(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """`x` with the first `lengths[n]` steps of each sequence `n` reversed."""
    batch_axis, time_axis = normalize_axes([batch_axis, time_axis], x.rank)
    require_shape(lengths, [x.shape[batch_axis]], "the lengths")

    def element(*i: Expr) -> Expr:
        length, t = scalar.cast(lengths[i[batch_axis]], INDEX), i[time_axis]
        value = x[replaced(i, time_axis, scalar.where(t < length, length - 1 - t, t))]
        error = scalar.fail(f"a sequence's length must be from 0 to {x.shape[time_axis]}", x.dtype)
        return scalar.where(scalar.within(length, x.shape[time_axis] + 1), value, error)

    return compute(x.shape, element)


def _require_blocks(x: Tensor, block: int) -> None:
    require_rank(x, "the data", 4, 4)
    if block < 1:
        raise ModelError(f"the size of a block must be positive, but is {block}")


def _divided(size: Size, divisor: int, what: str) -> Size:
    require(scalar.eq(size % divisor, 0), f"{{}} {what} do not divide into blocks of {divisor}", size)
    return size // divisor
