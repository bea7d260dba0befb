"""Translates the nodes of a functional FX graph, and holds each result to the type and shape that PyTorch recorded."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.torch import operators  # noqa: F401  (importing them registers them)
from tilewright.frontends.torch.arrays import element_type, snapshot
from tilewright.frontends.torch.call import COMPLEX_HANDLERS, HANDLERS, Handler, TorchCall, operator_name
from tilewright.frontends.torch.complex_values import is_complex, part_type, stored_form
from tilewright.frontends.torch.conversion import converted
from tilewright.frontends.torch.sizes import Sizes
from tilewright.ir import builder, scalar
from tilewright.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from tilewright.ir.graph import Origin, Tensor
from tilewright.ir.instantiate import as_shape
from tilewright.operators.complex_numbers import Complex, from_pairs

# Where and how a result is stored, which changes no value. Its type is known from the trace.
_STORAGE_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
NUMBER_TYPES = {
    torch.SymBool: BOOL,
    bool: BOOL,
    torch.SymInt: INT64,
    int: INT64,
    torch.SymFloat: FLOAT64,
    float: FLOAT64,
}


class Translator:
    """A node that cannot be translated is noted and gets a stand-in, so that one pass finds all of them."""

    def __init__(self, handlers: Mapping[str, Handler] = HANDLERS, sizes: Sizes | None = None) -> None:
        self.sizes = Sizes(sizes)
        self.values: dict[Node, Any] = {}
        self.refused: dict[Node, list[str]] = {}  # with the operators at fault
        self._handlers = handlers

    def translate(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(node.graph.owning_module)
                self.values[node] = _constant(found) if isinstance(found, torch.Tensor) else found
            elif node.op == "call_function":
                self.values[node] = self._result(node)

    def _result(self, node: Node) -> Any:
        name, example = operator_name(node.target), node.meta.get("val")
        if node.target is operator.getitem:
            whole = self.values[node.args[0]]
            return whole and whole[node.args[1]]
        has_complex = any(map(is_complex, examples_around(node)))
        handler = (COMPLEX_HANDLERS if has_complex else self._handlers).get(name)
        if handler is None:
            self.refused[node] = [label(node) + " (of complex numbers)" * has_complex]
            return self._stand_in(example)
        try:
            with builder.originating(Origin(_place(node), name.partition(".")[0])):
                require_dense(node, allows_complex=True)
                positional, named = map_arg(_arguments(node), self.values.__getitem__)
                call = TorchCall(node, lambda module, inputs: self._nested(node, module, inputs))
                return self._conformed(handler(call, *positional, **named), example)
        except (Error, TypeError) as error:  # PyTorch accepted the node, so the lack is ours
            self.refused.setdefault(node, [f"{label(node)} ({error})"])
            return self._stand_in(example)

    def _nested(self, owner: Node, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        inner = Translator(self._handlers, self.sizes)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            inner.values[node] = inner._conformed(value, node.meta.get("val"))
        inner.translate(module.graph.nodes)
        if inner.refused:
            self.refused.setdefault(owner, []).extend(name for names in inner.refused.values() for name in names)
        return [inner.values[r] if isinstance(r, Node) else r for r in tree_leaves(module.graph.output_node().args)]

    def _conformed(self, value: Any, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._conformed(*pair) for pair in zip(value, example, strict=True)]
        if isinstance(value, Complex):
            return Complex(self._conformed(value.real, example), self._conformed(value.imaginary, example))
        if not isinstance(value, Tensor):
            return value
        if type(example) in NUMBER_TYPES:  # a number that control flow has carried as a tensor
            return scalar.cast(value[()], INDEX) if value.dtype is INT64 else value[()]
        if example is None:
            return value
        if value.rank != example.ndim:
            raise UnsupportedError(f"a result of rank {example.ndim}")
        shape = [
            self.sizes.unify(theirs, ours, f"as the model was traced, the size of axis {axis}")
            for axis, (theirs, ours) in enumerate(zip(example.shape, value.shape, strict=True))
        ]
        return as_shape(converted(value, element_type(part_type(example.dtype))), tuple(shape))

    def _stand_in(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return list(map(self._stand_in, example))
        if type(example) in NUMBER_TYPES:
            return self._conformed(builder.placeholder("missing", (), NUMBER_TYPES[type(example)]), example)
        try:
            shape = [builder.fresh_symbol() if size is None else size for size in map(self.sizes.find, example.shape)]
            missing = builder.placeholder("missing", shape, element_type(part_type(example.dtype)))
            return Complex(missing, missing) if is_complex(example) else missing
        except (AttributeError, UnsupportedError):  # and whatever reads it is refused in turn
            return None


def _constant(tensor: torch.Tensor) -> Tensor | Complex:
    stored = builder.constant(snapshot(stored_form(tensor)))
    return from_pairs(stored) if is_complex(tensor) else stored


def label(node: Node) -> str:
    name = operator_name(node.target)
    if name == "higher_order::with_effects":  # PyTorch's wrapper for an operator that must not be reordered
        name = operator_name(node.args[1])
    return name if "::" in name else f"aten::{name}"


def examples_around(node: Node) -> list[Any]:
    """What a node reads and gives, as PyTorch traced it."""
    found: list[Any] = tree_leaves([other.meta.get("val") for other in (*node.all_input_nodes, node)])
    return found


def require_dense(node: Node, *, allows_complex: bool = False) -> None:
    for example in examples_around(node):
        if isinstance(example, torch.Tensor):
            element_type(part_type(example.dtype) if allows_complex else example.dtype)
            if example.layout != torch.strided:
                raise UnsupportedError(f"the layout {example.layout}")


def _arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args), dict(node.kwargs)
    positional, named = list(node.args), {}
    for argument in node.target._schema.arguments[len(positional) :]:
        value = node.kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _STORAGE_OPTIONS:
            named[argument.name] = value
    return positional, named


def _place(node: Node) -> str:
    """The node's name, after the path of the module that it came from."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return "/".join([*paths[-1:], node.name])
