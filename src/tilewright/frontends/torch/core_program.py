"""An exported program as a functional graph of the operators that have handlers.

PyTorch's `run_decompositions` makes one by tracing the whole program again, which takes longer than exporting it did.
Most programs need less. A node that has a handler is copied, and any other is replaced by its expansion, which equal
layers share. The whole program is traced again only if it writes to an input or a weight, has control flow or autocast,
or has anything else that cannot be decided one node at a time.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._export.utils import _detect_fake_mode_from_gm
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph, GraphModule, Node, map_arg

from tilewright.errors import ModelError
from tilewright.frontends.torch.call import COMPLEX_HANDLERS, HANDLERS, handled_names, operator_name
from tilewright.frontends.torch.decompositions import export_decompositions
from tilewright.frontends.torch.expansions import Expansions, NeedsRetracing, operands_of
from tilewright.frontends.torch.gradient_stops import with_explicit_detaches
from tilewright.frontends.torch.translator import examples_around
from tilewright.frontends.torch.writes import Writes, owner_of


class CoreProgram(NamedTuple):
    graph: Graph
    signature: ExportGraphSignature
    stored: Mapping[str, Any]  # the parameters, buffers and constants


def core_program(exported: ExportedProgram) -> CoreProgram:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's use of its own deprecated classes
        module = with_explicit_detaches(exported.graph_module)
        try:
            graph = _expanded(module)
        except NeedsRetracing:
            exported = _retraced(exported._update(module, exported.graph_signature))
            graph = exported.graph
    return CoreProgram(graph, exported.graph_signature, {**exported.constants, **exported.state_dict})


def _retraced(exported: ExportedProgram) -> ExportedProgram:
    try:
        return exported.run_decompositions(export_decompositions(handled_names()))
    except Exception as error:  # PyTorch's share no other base
        raise ModelError(f"PyTorch cannot decompose the model into core operators: {error}") from error


def _expanded(module: GraphModule) -> Graph:
    fake_mode = _detect_fake_mode_from_gm(module)
    if fake_mode is None or torch._C._is_any_autocast_enabled():
        raise NeedsRetracing("it has no examples of its tensors, or autocast is on")
    expansions = Expansions(fake_mode)
    expander = _Expander(expansions)
    graph = expander.graph
    inputs = [graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
    with expansions.tracing():
        graph.output(tuple(expander.inline(module, inputs)))
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.op == "call_function" and not _is_handled(node):
            raise NeedsRetracing(f"{node.name} has no handler, and PyTorch may find a way around it")
    return graph


class _Expander:
    """Builds the new graph. The value of an old node is a new node, a constant, or a list of those."""

    def __init__(self, expansions: Expansions) -> None:
        self.graph = Graph(owning_module=torch.nn.Module())
        self._expansions = expansions
        self._writes = Writes(self.graph)

    def inline(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """Adds the work of an exported graph, and returns its results."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))

        def read(node: Node) -> Any:
            value = values[node]
            return self._writes.latest(value) if isinstance(value, Node) else value

        for node in module.graph.nodes:
            _require_plain(node)
            if node.op == "get_attr":
                values[node] = self._attribute(node)
            elif node.op == "call_function":
                values[node] = self._call(node, {source: read(source) for source in node.all_input_nodes})
        results = map_arg(module.graph.output_node().args[0], read)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _call(self, node: Node, values: Mapping[Node, Any]) -> Any:
        arguments = map_arg(node.args, values.__getitem__)
        match operator_name(node.target), arguments:
            case "operator::getitem", [list() as whole, position]:
                return whole[position]
            case "higher_order::wrap_with_set_grad_enabled", [_, body, *inputs]:
                return self._wrapped(node, body, inputs)
            case "higher_order::wrap_with_autocast", [_, _, False, _, body, *inputs]:  # it turns autocast off
                return self._wrapped(node, body, inputs)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise NeedsRetracing(f"{node.name} has graphs inside it")
        if _is_handled(node):
            return self._copy(node, values, node)
        return self._expand(node, [values[operand] for operand in operands_of(node)])

    def _wrapped(self, node: Node, body: GraphModule, inputs: Sequence[Any]) -> Any:
        results = self.inline(body, inputs)
        return results[0] if isinstance(node.meta.get("val"), torch.Tensor) else results

    def _expand(self, call: Node, operands: Sequence[Any]) -> Any:
        if not isinstance(call.target, torch._ops.OpOverload) or _may_reshape_operand(call.target):
            raise NeedsRetracing(f"{call.name} is not an operator on values")
        module, is_single, written = self._expansions.of(call)
        values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        made = set()
        for node in module.graph.nodes:
            if node.op in ("get_attr", "call_function"):
                values[node] = self._attribute(node) if node.op == "get_attr" else self._copy(node, values, call)
                made.add(values[node])
        outputs = list(map_arg(module.graph.output_node().args[0], values.__getitem__))
        count = len(outputs) - len(written)
        for position, value in zip(written, outputs[count:], strict=True):
            self._writes.write(operands[position], value)

        declares_alias = any(result.alias_info for result in call.target._schema.returns)
        examples = [call.meta.get("val")] if is_single else call.meta["val"]
        for result, example in zip(outputs[:count], examples, strict=True):
            if isinstance(result, Node) and isinstance(example, torch.Tensor):
                if result in made:
                    result.meta["val"] = example  # with eager mode's strides, for which its readers were traced
                if not declares_alias and owner_of(result) not in made:
                    self._writes.protect(result)  # eager mode may or may not share this memory
        return outputs[0] if is_single else outputs[:count]

    def _copy(self, node: Node, values: Mapping[Node, Any], origin: Node) -> Node:
        copy = self.graph.call_function(node.target, *map_arg((node.args, node.kwargs), values.__getitem__))
        copy.meta = {"val": node.meta.get("val"), "nn_module_stack": origin.meta.get("nn_module_stack", {})}
        return copy

    def _attribute(self, node: Node) -> Any:
        found = operator.attrgetter(node.target)(node.graph.owning_module)
        if not isinstance(found, torch.Tensor):
            return found
        name = f"constant_{len(self.graph.nodes)}"
        self.graph.owning_module.register_buffer(name, found)
        copy = self.graph.get_attr(name)
        copy.meta = dict(node.meta)
        return copy


def _is_handled(node: Node) -> bool:
    name = operator_name(node.target)
    return node.target is operator.getitem or name in HANDLERS or name in COMPLEX_HANDLERS


def _may_reshape_operand(target: torch._ops.OpOverload) -> bool:
    return torch.Tag.inplace_view in target.tags or any(argument.is_out for argument in target._schema.arguments)


def _require_plain(node: Node) -> None:
    """Refuses a node that means more than its operator and its arguments say."""
    example = node.meta.get("val")
    if isinstance(example, torch.Tensor) and (type(example) is not FakeTensor or example.layout != torch.strided):
        raise NeedsRetracing(f"{node.name} is a tensor subclass, or is sparse")
    # A program that was exported under autocast does not show the casts, but only the types that came of them.
    if isinstance(node.target, torch._ops.OpOverload) and _has_autocast_rule(node.target):
        tensors = [x for x in examples_around(node) if isinstance(x, torch.Tensor)]
        if len({x.dtype for x in tensors if x.is_floating_point()}) > 1:
            raise NeedsRetracing(f"{node.name} mixes types of floats")


def _has_autocast_rule(target: torch._ops.OpOverload) -> bool:
    keys = (torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA)
    return any(map(target.has_kernel_for_dispatch_key, keys))
