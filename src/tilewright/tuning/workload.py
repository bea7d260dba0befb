"""What a trial measures: one kernel, at some sizes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr, symbols_in
from tilewright.ir.graph import Constant, Graph, Input, Node, Tensor, Type
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer


@dataclass(frozen=True)
class Workload:
    kernel: Kernel  # in the general form, whose symbols are size parameters
    sizes: tuple[tuple[int, ...], ...]  # for each case to time, a value for each of `symbols`

    @functools.cached_property
    def symbols(self) -> tuple[Expr, ...]:
        """In order of name."""
        shapes = [size for operand in self.kernel.operands for size in operand.shape]
        return tuple(symbols_in([*shapes, *self.kernel.uses]))

    @property
    def weights(self) -> list[Buffer]:
        return [operand for operand in self.kernel.operands if operand.scope == "constant"]

    @property
    def activations(self) -> list[Buffer]:
        return [operand for operand in self.kernel.operands if operand.scope != "constant"]

    def graph(self, weights: Mapping[Buffer, np.ndarray]) -> Graph:
        """The kernel alone. Its inputs are an empty array, whose shape binds the symbols, and the activations."""
        sizes = Node(Input("sizes", Type((*self.symbols, 0), BOOL)), ()).output
        tensors: dict[Buffer, Tensor] = {
            b: Node(Constant(weights[b], b.dtype) if b in weights else Input(b.name, Type(b.shape, b.dtype)), ()).output
            for b in self.kernel.operands
        }
        node = Node(self.kernel, [tensors[operand] for operand in self.kernel.operands])
        return Graph((sizes, *(tensors[operand] for operand in self.activations)), node.outputs)
