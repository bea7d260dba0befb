"""Reads a -symbol.json file, from any version of MXNet, as the graph that inference runs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import InputError, ModelError

BATCH_NORMS = ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
_NUMBER_OUTPUTS = ("SliceChannel", "split", "_split_v2", "moments", "sort", "amp_multicast")
# Only training reads their other inputs, which are labels or running statistics.
_READ_ONLY_DATA = (
    *("SoftmaxOutput", "Softmax", "SVMOutput", "IdentityAttachKLSparseReg"),
    *("LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"),
)
_OUTPUT_NAMES = {"RNN": ("output", "state_output", "statecell_output"), "make_loss": ("loss",)}
# Hints for training, on a node or on one of its inputs, which old versions wrote without underscores around them.
_HINTS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage", "profiler_scope")
_OLDEST_VERSION = 800  # of a file that states none: 0.8.0


@dataclass(frozen=True, eq=False, repr=False)
class SymbolNode:
    operator: str
    name: str
    attributes: Mapping[str, str]
    inputs: tuple[SymbolOutput, ...] = ()

    @property
    def is_variable(self) -> bool:
        return self.operator == "null"


class SymbolOutput(NamedTuple):
    """One output of a node."""

    node: SymbolNode
    position: int = 0

    @property
    def name(self) -> str:
        """As MXNet's `list_outputs` gives it."""
        node = self.node
        if node.is_variable:
            return node.name
        if self.position < len(names := _OUTPUT_NAMES.get(node.operator, ())):
            return f"{node.name}_{names[self.position]}"
        numbered = node.operator in _NUMBER_OUTPUTS or node.attributes.get("ret_typ") in ("value", "both")
        return f"{node.name}_output{self.position if numbered or self.position else ''}"


@dataclass(frozen=True)
class Symbol:
    nodes: tuple[SymbolNode, ...]  # each after those that it reads
    heads: tuple[SymbolOutput, ...]
    numpy_shapes: bool  # whether a shape can be empty or hold a zero; else a zero is a size left to be inferred

    def find(self, name: str) -> SymbolOutput:
        """The value with this name, or the first output of the node with this name."""
        number = name.rpartition("_output")[2]
        positions = (
            [int(number)] if number.isdecimal() and number != name else range(max(map(len, _OUTPUT_NAMES.values())))
        )
        found = [SymbolOutput(node, n) for node in self.nodes for n in positions if SymbolOutput(node, n).name == name]
        found = found or [SymbolOutput(node) for node in self.nodes if node.name == name]
        if not found or (len(found) > 1 and not found[0].node.is_variable):
            raise InputError(f"the model has {len(found) or 'no'} values named {name!r}")
        return found[0]

    def needed_for(self, entries: Iterable[SymbolOutput]) -> list[SymbolNode]:
        needed = {entry.node for entry in entries}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(entry.node for entry in node.inputs)
        return [node for node in self.nodes if node in needed]


def read_symbol(path: Path) -> Symbol:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is cut short, damaged or not JSON: {error}") from None
    try:
        return _symbol(document)
    except ModelError as error:
        raise ModelError(f"{path} is not a valid MXNet symbol: {error}") from None


def _symbol(document: Any) -> Symbol:
    listed: list[SymbolNode] = []
    nodes: list[SymbolNode] = []
    described = _field(document, "nodes", list, "it")
    version = _setting(document, "mxnet_version", _OLDEST_VERSION)
    for number, description in enumerate(described):
        where = f"node {number}"
        operator, name = (_field(description, key, str, where) for key in ("op", "name"))
        inputs = [_entry(entry, listed, where) for entry in _field(description, "inputs", list, where)]
        attributes = _attributes(description, where)
        if operator in _READ_ONLY_DATA:
            del inputs[1:]
        if operator in BATCH_NORMS and len(inputs) == 3:  # before 0.9, auxiliary states were not written
            nodes += [SymbolNode("null", f"{name}_{state}", {}) for state in ("moving_mean", "moving_var")]
            inputs += map(SymbolOutput, nodes[-2:])
        if operator in ("argmax", "argmin") and version < 905 and attributes.get("axis") == "-1":
            del attributes["axis"]  # which then meant all axes
        if operator.startswith("elemwise_") and len(inputs) == 2:
            for side, (entry, other) in enumerate([inputs, inputs[::-1]]):
                if sized := _sized_like(entry.node, other):
                    nodes.append(sized)
                    inputs[side] = SymbolOutput(sized)
        listed.append(SymbolNode(operator, name, attributes, tuple(inputs)))
        nodes.append(listed[-1])
    heads = tuple(_entry(entry, listed, "the list of outputs") for entry in _field(document, "heads", list, "it"))
    if not heads:
        raise ModelError("it has no outputs")
    return Symbol(tuple(nodes), heads, bool(_setting(document, "is_np_shape", 0)))


def _sized_like(node: SymbolNode, other: SymbolOutput) -> SymbolNode | None:
    """A range with no end takes its length from what it is combined with. Older BERTs number their positions so."""
    given = node.attributes
    if (
        node.operator != "_arange"
        or given.get("infer_range") not in ("True", "1")
        or given.get("stop", "None") != "None"
    ):
        return None
    kept = {name: given[name] for name in ("start", "step", "repeat") if name in given}
    return SymbolNode("_contrib_arange_like", node.name, kept, (other,))


def _attributes(description: dict[str, Any], where: str) -> dict[str, str]:
    """They were "param" up to 0.8, beside the user's own notes in "attr"; then "attr"; and "attrs" from 1.0."""
    found: dict[str, str] = {}
    for key in ("attr", "attrs", "param"):
        if key in description:
            are_notes = key == "attr" and "param" in description
            items = _field(description, key, dict, where).items()
            found.update((name, str(value)) for name, value in items if name.startswith("__") or not are_notes)
    return {name: value for name, value in found.items() if not name.endswith(_HINTS)}


def _entry(entry: Any, earlier: list[SymbolNode], where: str) -> SymbolOutput:
    match entry:
        case [int(node), int(position), *_] if 0 <= node < len(earlier) and position >= 0:
            return SymbolOutput(earlier[node], position)
    raise ModelError(f"{where} reads {entry!r:.40}, which is no output of an earlier node")


def _setting(document: dict[str, Any], name: str, default: int) -> int:
    match document.get("attrs"):
        case {**settings}:
            match settings.get(name):
                case ["int", int(value)]:
                    return value
    return default


def _field(holder: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(holder, dict) or not isinstance(holder.get(key), kind):
        raise ModelError(f"{where} has no {kind.__name__} named {key!r}")
    return holder[key]
