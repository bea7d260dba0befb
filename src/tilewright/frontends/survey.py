"""Finds out what the names of a model's dynamic sizes mean, from a trial import in which no two axes share a symbol.

ONNX Runtime ignores these names, so files get them wrong. A video model may call the rows of its frame and of its
half-sized state both "height". Yet a transformer is fast only if the "length" of its tokens and of its mask is one
symbol. So axes of one name share a symbol where the graph compares them, and are otherwise left apart.

A comparison that is a broadcast does not prove two sizes equal, since either may be 1. Sharing a symbol is then an
assumption, which each run checks. Assumptions pay only in a model that has products (a convolution, a matrix
product), so any other model is compiled without them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from tilewright.errors import Error
from tilewright.frontends.interface import Request, distinct_names, requested_ports
from tilewright.ir import builder
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import FALSE, TYPICAL_SIZE, Expr, symbols_in, walk
from tilewright.ir.graph import Check, Node, Tensor, reachable
from tilewright.ir.program import NeedsFeeds, Port, Program
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import substitute

# A name on more axes is that of a cache in every layer. Its layers compile alike only if they share the symbol.
MAX_SURVEYED_AXES = 8


class SurveyComplete(Exception):  # noqa: N818  (not a fault)
    """Ends a trial import that has nothing more to show."""


class Translate(Protocol):
    def __call__(self, inputs: Sequence[Port], *, may_assume: bool, survey: Survey | None = None) -> Program: ...


def surveyed(declared: Sequence[Port], request: Request, translate: Translate) -> Program:
    """Translates a model whose inputs are `declared` so. One with dynamic sizes gets a trial import first."""
    ports = requested_ports(declared, request)
    as_given = [new if old.name in request.shapes else old for old, new in zip(declared, ports, strict=True)]
    if not any(isinstance(size, str) for port in as_given for size in port.shape or ()):
        return translate(ports, may_assume=True)
    survey = Survey([new if old.shape is None else old for old, new in zip(declared, ports, strict=True)])
    trial = None
    try:
        trial = translate(survey.trial_ports, may_assume=False, survey=survey)
    except SurveyComplete:
        pass
    except (Error, NeedsFeeds):  # the sizes that were asked for may yet do, and otherwise the error comes again
        return translate(ports, may_assume=True)
    ports = requested_ports(survey.ports(assume=survey.has_products or bool(request.shapes)), request)
    if trial is not None and ports == survey.trial_ports and not survey.has_products:
        return trial
    return translate(ports, may_assume=survey.has_products)


class Survey:
    """Watches a trial import of a model whose inputs are `trial_ports`."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self.has_products = False
        self._declared: dict[str, str] = {}  # for the symbol of each axis that shares its name, that name
        self.trial_ports = self._separated(ports)
        self._equal: list[set[str]] = []  # symbols that the graph requires to be equal
        self._compared: list[set[str]] = []
        self._refuted: set[str] = set()  # names whose axes the graph does not let be equal
        self._seen_nodes: set[Node] = set()
        self._seen_effects: Counter[int] = Counter()  # by the serial of their scope

    def observe(self, results: Iterable[object]) -> None:
        """Takes note of the node that has just been translated. Raises `SurveyComplete` if that was the last doubt."""
        had_products, comparisons = self.has_products, len(self._compared)
        if not self.has_products:
            self.has_products = any(map(_is_product, self._new_nodes(results)))
        scope = builder.current_scope()
        for node in scope.effects[self._seen_effects[scope.serial] :]:
            if isinstance(node.definition, Check):
                self._learn_from(node.definition.condition)
        self._seen_effects[scope.serial] = len(scope.effects)
        has_news = not had_products or len(self._compared) > comparisons
        if self.has_products and has_news:
            names = self._shared_names(self._compared)
            if all(names[symbol] == name or name in self._refuted for symbol, name in self._declared.items()):
                raise SurveyComplete

    def ports(self, assume: bool) -> list[Port]:
        """The inputs, with one name for the axes that are surely equal, or with `assume`, that probably are."""
        names = self._shared_names(self._compared if assume else self._equal)
        return [
            replace(port, shape=tuple(names.get(size, size) if isinstance(size, str) else size for size in port.shape))
            if port.shape
            else port
            for port in self.trial_ports
        ]

    def _separated(self, ports: Sequence[Port]) -> list[Port]:
        """The first axis of a name keeps it, and the others get a number after it."""
        shapes = {port.name: list(port.shape or ()) for port in ports if port.tensor_count == 1}
        axes = [
            (shape, axis, size) for shape in shapes.values() for axis, size in enumerate(shape) if isinstance(size, str)
        ]
        names = [name for _, _, name in axes]
        counts = Counter(names)
        for (shape, axis, name), symbol in zip(axes, distinct_names(names), strict=True):
            if 1 < counts[name] <= MAX_SURVEYED_AXES:
                shape[axis], self._declared[symbol] = symbol, name
        return [replace(port, shape=tuple(shapes[port.name])) if shapes.get(port.name) else port for port in ports]

    def _new_nodes(self, results: Iterable[object]) -> list[Node]:
        def unseen(tensors: Iterable[object]) -> Iterator[Node]:
            return (t.node for t in tensors if isinstance(t, Tensor) and t.node not in self._seen_nodes)

        nodes = reachable(unseen(results), lambda node: unseen(node.inputs))
        self._seen_nodes.update(nodes)
        return nodes

    def _learn_from(self, condition: Expr) -> None:
        symbols = [symbol for symbol in symbols_in([condition]) if symbol.name in self._declared]
        namesakes: dict[str, set[str]] = defaultdict(set)
        for symbol in symbols:
            namesakes[self._declared[symbol.name]].add(symbol.name)
        groups = {name: group for name, group in namesakes.items() if len(group) > 1}
        if not groups or not any(e.op == "eq" for e in walk(condition)):
            return
        if substitute(condition, dict.fromkeys(symbols, TYPICAL_SIZE)) is FALSE:
            self._refuted.update(groups)
        self._compared += groups.values()
        if condition.op == "eq" and all(side.op == "symbol" for side in condition.args):
            self._equal += groups.values()

    def _shared_names(self, links: Sequence[set[str]]) -> dict[str, str]:
        """For each symbol, the first of those that it is linked to, directly or not."""
        order = list(self._declared)
        names = {symbol: symbol for symbol in order}
        for link in links:
            if link in self._equal or self._declared[min(link)] not in self._refuted:
                joined = {names[symbol] for symbol in link}
                first = min(joined, key=order.index)
                names = {symbol: first if name in joined else name for symbol, name in names.items()}
        return names


def _is_product(node: Node) -> bool:
    made = node.definition
    if isinstance(made, Compute):
        return made.reducer is SUM and made.body.op == "mul"
    return any(_is_product(inner) for region in made.regions for inner in region.nodes)
