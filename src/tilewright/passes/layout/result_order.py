"""Decides whether a contraction should write its result in the declared order, rather than with its columns last.

A convolution between two others is fastest with its filters last. But one that reads an image as it was fed, and whose
result leaves the model, would then have to transpose that result. With its vectors along the image's rows it need not.
"""

from __future__ import annotations

import math

from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ONE
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.indexing import typical
from tilewright.schedule.cost.iteration_spaces import iteration_space
from tilewright.schedule.cost.loop_nests import CORE_PRICES
from tilewright.schedule.cost.tilings import best_tiling, cycles_of
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

LEEWAY = 1.3  # an order that is expected to take more than this times the other is not offered to the tuner


def wanted_as_declared(graph: Graph) -> set[Tensor]:
    """Returns the tensors that reach an output, or a node that is no compute, through elementwise computes alone."""
    wanted = set(graph.outputs)
    for node in reversed(graph.nodes):
        compute = node.definition
        if not isinstance(compute, Compute):
            wanted.update(node.inputs)
        elif node.output in wanted and not compute.reducer:
            read_in_place = {load.value for load in compute.loads if load.args == compute.axes}
            wanted.update(t for t, source in zip(node.inputs, compute.operands, strict=True) if source in read_in_place)
    return wanted


def has_rows_last(compute: Compute, contraction: Contraction) -> bool:
    """Whether a contraction of floats is declared with a row axis last, along which its data is contiguous."""
    last = compute.axes[-1]
    is_float32 = compute.dtype is contraction.left.dtype is contraction.right.dtype is FLOAT32
    return is_float32 and contraction.has_weights and last in contraction.rows and stride(contraction.left, last) is ONE


def choose_declared_order(declared: Compute, columns_last: Compute, target: Target, knobs: Knobs) -> bool:
    """Compares two forms of one contraction. Each shape has a knob."""

    def cycles_for(compute: Compute) -> float:
        space = iteration_space(compute, target)
        return cycles_of(space, best_tiling(space))

    vectors = math.prod(map(typical, declared.shape)) / target.lanes(FLOAT32.bytes)
    cycles = {
        "columns last": cycles_for(columns_last) + vectors * CORE_PRICES.transposed_vectors,
        "declared": cycles_for(declared),
    }
    options = [name for name in sorted(cycles, key=cycles.__getitem__) if cycles[name] <= LEEWAY * min(cycles.values())]
    sizes = "x".join(str(typical(size)) for size in declared.shape + declared.reduce_shape)
    return knobs.choice(f"layout {sizes}", options) == "declared"
