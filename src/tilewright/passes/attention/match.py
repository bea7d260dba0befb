"""Recognises attention from its formulas, whichever operators spelled it.

It starts from a sum over keys of weights times values, and substitutes the computes that make the weights until it has

    factor * exp(score - peak)

The score must come from a sum of products, the peak from the maximum of those scores, and neither the peak nor the
factor may vary with the key. So scales, biases, masks, soft caps and sinks all match.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir import scalar
from tilewright.ir.builder import opened
from tilewright.ir.cost import arithmetic
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import FAILURE, ZERO, Expr, loads, variable, walk
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.attention.masks import as_positions

MAX_SCORE_COST = 64  # instructions, beyond which its parts had better stay stored
MAX_DEPTH = 64  # of a formula, as substitution goes on

# What stands for each reduction in the formulas of `Attention`.
PRODUCTS, HIGHEST, TOTAL, WEIGHTED = range(2, 6)  # as numbers of parameters; a reducer has the first two


@dataclass(frozen=True)
class Attention:
    """Formulas of the result's `axes`, which read tensors of the graph."""

    axes: tuple[Expr, ...]
    key: Expr  # the axis that the softmax runs over
    features: tuple[Expr, ...]  # the axes that each product sums over
    query_read: Expr
    key_read: Expr
    value_read: Expr
    score: Expr  # from PRODUCTS
    peak: Expr  # from HIGHEST, which is the maximum of the scores
    result: Expr  # from HIGHEST, and from the sums of exp(score - peak): alone as TOTAL, and times values as WEIGHTED
    weight_type: DType  # which the weights are rounded to before they meet the values
    products: Node  # which sums queries times keys

    @property
    def rows(self) -> list[Expr]:
        """The axes of the queries that neither the keys nor the values have."""
        shared = self.key_read.variables | self.value_read.variables
        return [axis for axis in self.axes if not axis.is_const and axis not in shared]

    @property
    def dtype(self) -> DType:
        return self.score.dtype

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return self.query_read, self.key_read, self.value_read, self.score, self.peak, self.result


def attention_in(node: Node, readers: Mapping[Tensor, Sequence[Node]], outputs: Collection[Tensor]) -> Attention | None:
    """Returns the attention that ends in a node, unless something else reads its scores or its weights."""
    compute = node.definition
    if not isinstance(compute, Compute) or compute.reducer is not SUM or len(compute.reduce_axes) != 1:
        return None
    if compute.body.op != "mul" or not compute.dtype.is_float:
        return None
    axes = tuple(ZERO if size == 1 else variable(f"y{n}", size) for n, size in enumerate(compute.shape))
    key = variable("key", compute.reduce_shape[0])
    first, second = _term(node, axes, [key]).args
    for weights, values in ((first, second), (second, first)):
        matcher = _Matcher(axes, key, values)
        attention = matcher.match(weights)
        if attention is not None:
            own = {node, *matcher.from_scores()}
            is_private = all(x.output not in outputs and own.issuperset(readers[x.output]) for x in own - {node})
            return attention if is_private else None
    return None


class _Matcher:
    def __init__(self, axes: tuple[Expr, ...], key: Expr, values: Expr) -> None:
        self._axes, self._key, self._values = axes, key, values
        self._rows = {axis for axis in axes if not axis.is_const} - values.variables
        self._visited: set[Node] = set()
        self._products: Node | None = None
        self._opened = Rewriter(read=self._read)

    def match(self, weights: Expr) -> Attention | None:
        if not self._leads_to_exp(weights):
            return None
        weighted = scalar.parameter(WEIGHTED, weights.dtype)
        power, result, weight_type = self._peeled(self._opened(weights), weighted)
        if power.op != "exp" or power.args[0].op != "sub" or power.dtype is not weights.dtype:
            return None
        score, peak = power.args[0].args
        products = [load for load in loads(score) if self._key in load.variables and _is_sum_of_products(load)]
        if self._key in peak.variables or len(products) != 1 or arithmetic(score) > MAX_SCORE_COST:
            return None

        found = {load: self._role_of(load, score, power) for load in loads(peak, result)}
        stand_ins = {load: scalar.parameter(role, load.dtype) for load, role in found.items() if role is not None}
        if HIGHEST not in found.values():
            return None

        (product,) = products
        self._products = product.value.node
        definition = product.value.node.definition
        features = tuple(variable(f"feature{n}", size) for n, size in enumerate(definition.reduce_shape))
        factors = sorted(_term(product.value.node, product.args, features).args, key=lambda e: self._key in e.variables)
        (query_read, query_scale), (key_read, key_scale) = map(_bare, factors)
        value_read, value_scale = _bare(self._values)
        if self._key in query_read.variables or not all(map(_is_plain_read, (query_read, key_read, value_read))):
            return None
        score = Rewriter({product: scalar.parameter(PRODUCTS, product.dtype) * (query_scale * key_scale)})(score)
        result = Rewriter({**stand_ins, weighted: weighted * value_scale})(result)
        peak = Rewriter(stand_ins)(peak)
        if any(load.value.node in self.from_scores() for load in loads(score, peak, result, value_read)):
            return None
        formulas = query_read, key_read, value_read, score, peak, result
        return Attention(self._axes, self._key, features, *formulas, weight_type, product.value.node)

    def from_scores(self) -> set[Node]:
        """Returns the nodes that have been looked into, and that depend on the products."""
        found = {self._products} if self._products else set()
        for node in sorted(self._visited, key=lambda node: node.serial):
            if any(tensor.node in found for tensor in node.inputs):
                found.add(node)
        return found

    def _leads_to_exp(self, weights: Expr) -> bool:
        """A quick test, so that the many other matmuls of a model cost little."""
        nodes = [load.value.node for load in loads(weights)]
        for node in nodes:
            if _is_elementwise(node) and isinstance(node.definition, Compute) and len(nodes) < MAX_DEPTH:
                if any(e.op == "exp" for e in walk(node.definition.body)):
                    return True
                nodes += [tensor.node for tensor in node.inputs]
        return False

    def _read(self, tensor: Tensor, indices: list[Expr]) -> Expr:
        """Substitutes what is as large as the scores, and what has one value for each row."""
        load = scalar.load(tensor, indices)
        if (position := as_positions(load)) is not None:
            return position
        is_for_keys_alone = self._key in load.variables and bool(self._rows) and self._rows.isdisjoint(load.variables)
        if is_for_keys_alone or not _is_elementwise(tensor.node) or len(self._visited) >= MAX_DEPTH:
            return load
        self._visited.add(tensor.node)
        formula = self._opened(opened(tensor.node, indices))
        return formula if formula.depth <= MAX_DEPTH else load

    def _peeled(self, weights: Expr, total: Expr) -> tuple[Expr, Expr, DType]:
        """Moves what can wait until after the sum from the weights onto their `total`.

        Returns what is left of the weights, the new total, and the narrowest type that they were rounded to.
        """
        varying = [arg for arg in weights.args if self._key in arg.variables]
        others = [arg for arg in weights.args if arg not in varying]
        is_linear = len(varying) == 1 and (
            weights.op == "mul"
            or (weights.op == "cast" and varying[0].dtype.is_float)
            or (weights.op == "div" and weights.args[0] is varying[0])
            or (weights.op == "select" and weights.args[0] in others and others[1] is scalar.const(0, weights.dtype))
        )
        if not is_linear:
            return weights, total, weights.dtype
        power, total, narrowest = self._peeled(varying[0], total)
        if weights.op == "select":
            total = scalar.where(others[0] if weights.args[1] is varying[0] else ~others[0], total, 0)
        elif weights.op != "cast":
            total = scalar.BINARY[weights.op](total, scalar.cast(others[0], total.dtype))
        return power, total, min(narrowest, weights.dtype, key=lambda dtype: dtype.bits)

    def _role_of(self, load: Expr, score: Expr, power: Expr) -> int | None:
        """Says whether a load is of the maximum of the scores, or of the sum of the powers."""
        node = load.value.node
        definition = node.definition
        if not isinstance(definition, Compute) or definition.reduce_shape != (self._key.extent,):
            return None
        term = self._opened(_term(node, load.args, [self._key]))
        role = {(MAXIMUM, score): HIGHEST, (SUM, power): TOTAL}.get((definition.reducer or SUM, term))
        self._visited.add(node)
        return role


def _term(node: Node, at: Sequence[Expr], over: Sequence[Expr]) -> Expr:
    assert isinstance(node.definition, Compute)
    return renaming(node.definition.reduce_axes, over)(opened(node, at))


def _is_elementwise(node: Node) -> bool:
    compute = node.definition
    if not isinstance(compute, Compute) or compute.reducer or FAILURE in compute.body.sources:
        return False
    return not any(i.sources for load in compute.loads for i in load.args)


def _is_sum_of_products(load: Expr) -> bool:
    compute = load.value.node.definition
    is_sum = isinstance(compute, Compute) and compute.reducer is SUM
    return is_sum and compute.body.op == "mul" and FAILURE not in compute.body.sources


def _is_plain_read(e: Expr) -> bool:
    load = e.args[0] if e.op == "cast" else e
    return load.op == "load" and not any(i.sources for i in load.args)


def _is_uniform(e: Expr) -> bool:
    return not e.sources and all(v.op == "symbol" for v in e.variables)


def _bare(read: Expr) -> tuple[Expr, Expr]:
    """Looks through the copies that repeat, widen or scale an operand. Returns a read and its scale."""
    scale = scalar.const(1, read.dtype)
    while _is_plain_read(read):
        (load,) = loads(read)
        if not _is_elementwise(load.value.node):
            break
        earlier, factor = Rewriter({load: opened(load.value.node, load.args)})(read), scalar.const(1, read.dtype)
        if earlier.op == "mul" and _is_uniform(earlier.args[1]):
            earlier, factor = earlier.args
        if not _is_plain_read(earlier):
            break
        read, scale = earlier, scale * factor
    return read, scale
