"""The pass itself, which finds the products and the lookups that are to read panels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT32
from tilewright.ir.expr import TRUE, Expr, loads, walk
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import typical
from tilewright.ir.quantized import QuantizedOperand, quantized_form
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter, substitute
from tilewright.passes.panels import products
from tilewright.passes.panels.products import AtWeight, Codes, Operands
from tilewright.passes.panels.storage import BLOCK, NibblePanels, as_exact_bfloat16
from tilewright.passes.panels.tables import NIBBLES, Tables, key_of, source_of
from tilewright.passes.simplify import constant_tensors, shared
from tilewright.schedule.tensorization import bfloat16_tiles
from tilewright.target import Target

MIN_FLOAT_WEIGHTS = 1 << 16  # fewer stay in cache, however they are stored
MAX_FIXED_ROWS = 64  # from here on a product is bound by its arithmetic, and not by reading its weights
MIN_PANELS = 2
GPU_PANEL_WIDTH = 1


class _Product(NamedTuple):
    """The sum over `k` of data times weight, which are loads of tensors. The weight is that of a matrix's `column`.

    Where data chooses among several matrices, as among experts, they count as one with all their columns.
    """

    data: Expr
    weight: Expr
    column: Expr
    k: Expr
    position: Expr  # the column that an element of the result takes

    @property
    def is_chosen(self) -> bool:
        return self.position is not self.column


def use_panels(graph: Graph, target: Target) -> Graph:
    has_nibbles = any(tensor.dtype in NIBBLES for node in graph.nodes for tensor in node.outputs)
    if has_nibbles:
        graph = shared(graph)  # as each reader of packed bytes has unpacked them for itself
    with builder.scope():  # whose checks are needless, as nothing here is larger than the data
        rewriter = _PanelRewriter(graph, target)
        return rewriter.run() if has_nibbles or rewriter.products else graph


class _PanelRewriter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._constants = constant_tensors(graph)
        self._tables = Tables(self._constants)
        self._lanes = target.lanes(FLOAT32.bytes)
        computes = [n for n in graph.nodes if isinstance(n.definition, Compute) and n.output not in self._constants]
        self._lookups = {node: found for node in computes if (found := self._lookups_in(node))}
        sources = (source_of(t[axes_of(t.shape)]) for tables in self._lookups.values() for t in tables)
        self._looked_up: set[Hashable] = {key_of(load.value) for load in sources if load.op == "load"}
        candidates = ((node, self._product_in(node)) for node in computes if not target.gpu)
        self.products = {node: product for node, product in candidates if product and self._gains(node, product)}

    def run(self) -> Graph:
        """The products come first, as they settle the layout of the tables."""
        formulas = {node: self._formula(node, product) for node, product in self.products.items()}
        new: dict[Tensor, Tensor] = {}

        def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
            new.update(zip(node.inputs, inputs, strict=True))
            with builder.originating(*node.origins):
                if (formula := formulas.get(node)) is not None:
                    operands = _operands(self.products[node], axes_of(node.output.shape), new)
                    return [builder.compute(node.output.shape, lambda *_: formula(operands))]
                return self._lookup(node, new) if node in self._lookups else None

        return transform(self._graph, visit)

    def _lookups_in(self, node: Node) -> list[Tensor]:
        """Returns the constant tensors that a compute reads at positions from data."""
        compute = _compute(node)
        tensors = dict(zip(compute.operands, node.inputs, strict=True))
        tables = (tensors[load.value] for load in compute.loads if any(i.sources for i in load.args))
        return [tensor for tensor in tables if tensor in self._constants]

    def _product_in(self, node: Node) -> _Product | None:
        compute = _compute(node)
        is_sum = compute.reducer is SUM and len(compute.reduce_shape) == 1 and compute.dtype is FLOAT32
        if not is_sum or not compute.shape or compute.body.op != "mul":
            return None
        factors = builder.opened(node, compute.axes).args
        reads = [factor.args[0] if factor.op == "cast" else factor for factor in factors]
        if len(reads) != 2 or any(read.op != "load" for read in reads):
            return None
        data, weight = sorted(reads, key=lambda load: load.value in self._constants)
        column, (k,) = compute.axes[-1], compute.reduce_axes
        if data.value in self._constants or weight.value not in self._constants or column in data.variables:
            return None
        if column.is_const or not isinstance(column.extent, int) or any(i.sources for i in data.args):
            return None
        position = column
        choice, *others = weight.args
        if choice.sources and choice.variables.isdisjoint((column, k)) and column.extent % self._wide_panel == 0:
            width, column = column.extent, builder.reduce_axis(weight.value.shape[0] * column.extent)
            at = [column // width, *(substitute(i, {position: column % width}) for i in others)]
            weight, position = scalar.load(weight.value, at), choice * width + position
        is_matrix = weight.variables == {column, k} and not any(i.sources for i in weight.args)
        return _Product(data, weight, column, k, position) if is_matrix else None

    def _gains(self, node: Node, product: _Product) -> bool:
        columns, steps = product.column.extent, product.k.extent
        if not isinstance(columns, int) or not isinstance(steps, int) or columns < MIN_PANELS * self._wide_panel:
            return False
        if _nibbles_of(product.weight) is not None:
            return steps % BLOCK == 0
        source = source_of(product.weight)
        if source.op != "load" or source.value.array is None or columns * steps < MIN_FLOAT_WEIGHTS:
            return False
        if product.is_chosen or key_of(source.value) in self._looked_up:
            return source.dtype in (FLOAT32, BFLOAT16)
        rows = scalar.product(node.output.shape[:-1])
        has_few_rows = not isinstance(rows, int) or rows < MAX_FIXED_ROWS
        return has_few_rows and as_exact_bfloat16(source.value.array) is not None

    @property
    def _wide_panel(self) -> int:
        """The width for a register tile of floats. One of integers needs its registers for unpacked weights."""
        return 2 * self._lanes

    def _formula(self, node: Node, product: _Product) -> Callable[[Operands], Expr] | None:
        if (operand := _nibbles_of(product.weight)) is not None:
            return self._four_bit_formula(node, product, operand)
        source = source_of(product.weight)
        if not product.is_chosen and key_of(source.value) not in self._looked_up:
            # Nothing else reads it, so its schedule is free to choose the layout.
            halves = builder.constant(as_exact_bfloat16(source.value.array))[source.args]
            return partial(products.plain_product, weight=lambda _, k: substitute(halves, {product.k: k}))
        panels = self._tables.panels(source, product.column, product.k, self._wide_panel)
        return None if panels is None else partial(products.plain_product, weight=panels.at)

    def _four_bit_formula(
        self, node: Node, product: _Product, operand: QuantizedOperand
    ) -> Callable[[Operands], Expr] | None:
        zero = scalar.const(0, INT32) if operand.zero_point is None else _without_views(operand.zero_point)
        scale = scalar.const(1, FLOAT32) if operand.scale is None else _without_views(operand.scale)
        may_round = bool(node.origins) and all(origin.may_round_data for origin in node.origins)
        intrinsic = products.nibble_instruction(self._target) if may_round else None
        if not all(_is_fixed_within(BLOCK, e, product.k) for e in (zero, scale)):
            intrinsic = None
        width = self._wide_panel if intrinsic is None else self._lanes
        panels = self._tables.panels(operand.value, product.column, product.k, width)
        if not isinstance(panels, NibblePanels):
            return None
        zero_at, scale_at = (self._by_blocks(e, product, panels.width) for e in (zero, scale))
        codes = Codes(panels, lambda column, k: zero_at(column, k) + panels.offset, scale_at)
        if intrinsic is None:
            return partial(products.unpacking_product, codes=codes)
        has_matrix_unit = bfloat16_tiles(self._target) is not None and not product.is_chosen
        return partial(products.rounded_product, codes=codes, intrinsic=intrinsic, has_matrix_unit=has_matrix_unit)

    def _by_blocks(self, e: Expr, product: _Product, width: int) -> AtWeight:
        """Puts scales or zero points in panels too, if each block of each column has its own."""
        k, column = product.k, product.column
        divisors = {int(part.args[1].value) for part in walk(e) if part.op == "floordiv" and part.args[1].is_const}
        sizes = [size for size in divisors if k.extent % size == 0 and _is_fixed_within(size, e, k)]
        if sizes and {k, column} <= e.variables:
            size = max(sizes)
            block = builder.reduce_axis(k.extent // size)
            panels = self._tables.panels(substitute(e, {k: block * size}), column, block, width)
            if panels is not None:
                return lambda at, step: scalar.cast(panels.at(at, step // size), e.dtype)
        return lambda at, step: substitute(e, {column: at, k: step})

    def _lookup(self, node: Node, new: Mapping[Tensor, Tensor]) -> Sequence[Tensor] | None:
        compute = _compute(node)
        inputs = [tensor if tensor in self._lookups[node] else new[tensor] for tensor in node.inputs]
        body = builder.opened(Node(compute, inputs), compute.axes)
        width = GPU_PANEL_WIDTH if self._target.gpu else self._lanes
        reads = [load for load in loads(body) if load.value in self._lookups[node]]
        formulas = {load: formula for load in reads if (formula := self._tables.looked_up(load, width)) is not None}
        if not formulas:
            return None
        operands = builder.Operands()
        body = operands.close(Rewriter(formulas)(body))
        return builder.emit(replace(compute, operands=operands.buffers, body=body), operands.tensors).outputs


def _compute(node: Node) -> Compute:
    assert isinstance(node.definition, Compute)
    return node.definition


def _operands(product: _Product, axes: Sequence[Expr], new: Mapping[Tensor, Tensor]) -> Operands:
    in_new_graph = Rewriter(read=lambda tensor, at: scalar.load(new[tensor], at))
    data = scalar.cast(in_new_graph(product.data), FLOAT32)
    rows = [axis for axis in axes if axis in data.variables and not axis.is_const]
    return Operands(
        lambda k: substitute(data, {product.k: k}), rows, in_new_graph(product.position), typical(product.k.extent)
    )


def _nibbles_of(weight: Expr) -> QuantizedOperand | None:
    operand = quantized_form(weight)
    if operand is None or operand.inside is not TRUE:
        return None
    value = operand.value
    if value.op == "cast" and value.dtype is value.args[0].dtype.working:
        (value,) = value.args
    return replace(operand, value=value) if value.dtype in NIBBLES else None


def _without_views(e: Expr) -> Expr:
    return Rewriter(read=lambda tensor, at: scalar.cast(source_of(scalar.load(tensor, at)), tensor.dtype))(e)


def _is_fixed_within(size: int, e: Expr, k: Expr) -> bool:
    """Whether an expression is the same for all the steps of each block of `size`."""
    block, step = builder.reduce_axis(k.extent // size), builder.reduce_axis(size)
    return step not in substitute(e, {k: block * size + step}).variables
