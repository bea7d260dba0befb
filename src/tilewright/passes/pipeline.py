"""The graph passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.instrument import run_in_order
from tilewright.passes.attention.blocks import attend_by_blocks
from tilewright.passes.excess_precision import keep_excess_precision
from tilewright.passes.group import Estimates, group_kernels
from tilewright.passes.horizontal_fusion import fuse_horizontally
from tilewright.passes.inline import inline
from tilewright.passes.layout.choose import choose_layouts
from tilewright.passes.long_scans import split_long_scans
from tilewright.passes.panels.rewrite import use_panels
from tilewright.passes.quantize.contractions import use_low_precision_operands
from tilewright.passes.quantize.fed_products import pad_fed_products
from tilewright.passes.quantize.requantize import gather_factors
from tilewright.passes.recompute import recompute
from tilewright.passes.scales import fold_scales
from tilewright.passes.separable import separate_windows
from tilewright.passes.simplify import simplify
from tilewright.passes.sorts import expand_sorts
from tilewright.passes.winograd.rewrite import use_winograd
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

Pass = Callable[[Graph], Graph]


def optimized(graph: Graph, target: Target, algorithms: Knobs, estimates: Estimates | None = None) -> Graph:
    """Runs the passes for a target. `algorithms` holds the choices between ways to compute, such as Winograd's."""
    graph = run_passes(graph, [partial(expand_sorts, target=target)])  # first, as the rest must reach its loops too
    passes = _gpu_passes if target.gpu else _cpu_passes
    return run_passes(graph, passes(target, algorithms, estimates))


def _cpu_passes(target: Target, algorithms: Knobs, estimates: Estimates | None) -> Sequence[Pass]:
    return (
        partial(keep_excess_precision, target=target),
        partial(use_panels, target=target),
        partial(use_low_precision_operands, target=target),
        simplify,
        separate_windows,
        inline,
        partial(attend_by_blocks, target=target),
        partial(pad_fed_products, target=target),
        fold_scales,
        gather_factors,
        partial(use_winograd, target=target, knobs=algorithms),
        simplify,
        recompute,
        inline,
        partial(choose_layouts, target=target, knobs=algorithms),
        partial(group_kernels, target=target, knobs=algorithms, estimates=estimates),
    )


def _gpu_passes(target: Target, algorithms: Knobs, estimates: Estimates | None) -> Sequence[Pass]:
    return (
        partial(keep_excess_precision, target=target),
        partial(use_panels, target=target),
        partial(use_low_precision_operands, target=target),
        simplify,
        split_long_scans,
        fuse_horizontally,
        inline,
        partial(attend_by_blocks, target=target),
        fold_scales,
        gather_factors,
        simplify,
        recompute,
        inline,
        partial(choose_layouts, target=target, knobs=algorithms, as_matrices=True),
        partial(group_kernels, target=target, knobs=algorithms, estimates=estimates),
    )


def run_passes(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """Runs the passes on a graph and on every graph nested in it."""
    graph = _with_regions(graph, lambda region: run_passes(region, passes))
    return run_in_order(passes, graph)


def _with_regions(graph: Graph, change: Pass) -> Graph:
    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not node.definition.regions:
            return None
        definition = node.definition.with_regions([change(region) for region in node.definition.regions])
        return Node(definition, inputs, node.origins).outputs

    if not any(node.definition.regions for node in graph.nodes):
        return graph
    return transform(graph, visit)
