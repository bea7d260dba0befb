"""The inputs of a program, from the examples that PyTorch traced it with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from tilewright.errors import UnsupportedError, literally
from tilewright.frontends.torch.arrays import element_type
from tilewright.frontends.torch.sizes import formula
from tilewright.frontends.torch.translator import NUMBER_TYPES, Translator
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, placeholder
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TYPICAL_SIZE, Expr, Size, symbol
from tilewright.ir.graph import Tensor
from tilewright.ir.instantiate import as_shape
from tilewright.operators.views import transpose


class Feed(NamedTuple):
    node: Node
    name: str
    order: Sequence[int]  # of the node's axes in the array that is fed


def receive(translator: Translator, feeds: Sequence[Feed], size_names: Mapping[sympy.Expr, str]) -> list[Tensor]:
    """A placeholder for each feed. Its node gets that as its value, with the sizes that PyTorch knows it to have."""
    sizes, symbols = translator.sizes, dict[sympy.Expr, Expr]()

    def declared(feed: Feed) -> Tensor:
        example = feed.node.meta["val"]
        if type(example) in NUMBER_TYPES:
            return placeholder(feed.name, (), NUMBER_TYPES[type(example)])
        try:
            dtype = element_type(example.dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"the input {feed.name!r} has {error}, which are not supported") from None
        return placeholder(feed.name, [size(example.shape[a], f"{feed.name}.{a}") for a in feed.order], dtype)

    def size(theirs: Any, fallback: str) -> Size:
        if (e := formula(theirs)).is_Integer:
            return int(e)
        return symbols.setdefault(e, symbol(size_names.get(e, fallback), int(theirs.node.hint or TYPICAL_SIZE)))

    placeholders = list(map(declared, feeds))
    # Plain symbols come first, then numbers, and last the formulas that may follow from those.
    for e, ours in symbols.items():
        if e.is_Symbol:
            sizes.unify(e, ours, "a size")
    for feed, tensor in zip(feeds, placeholders, strict=True):
        if type(example := feed.node.meta["val"]) in NUMBER_TYPES:
            translator.values[feed.node] = _number(translator, example, tensor)
    for feed, tensor in zip(feeds, placeholders, strict=True):
        if isinstance(example := feed.node.meta["val"], torch.Tensor):
            name = literally(repr(feed.name))
            shape = [
                sizes.unify(example.shape[axis], ours, f"the size of axis {axis} of {name}")
                for axis, ours in zip(feed.order, tensor.shape, strict=True)
            ]
            restored = [feed.order.index(axis) for axis in range(tensor.rank)]
            translator.values[feed.node] = transpose(as_shape(tensor, tuple(shape)), restored)
    return placeholders


def _number(translator: Translator, example: Any, tensor: Tensor) -> Size:
    if not tensor.dtype.is_integer:
        return tensor[()]
    value = scalar.cast(tensor[()], INDEX)
    if (known := translator.sizes.find(example)) is not None:
        return known
    return translator.sizes.unify(example, bind_size(value), "a size") if formula(example).is_nonnegative else value
