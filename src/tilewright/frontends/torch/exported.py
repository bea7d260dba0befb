"""An `ExportedProgram` as a program: its inputs, weights and outputs, by the names that its user knows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node, map_arg

from tilewright.errors import ModelError, UnsupportedError, literally
from tilewright.frontends.faults import unsupported
from tilewright.frontends.interface import distinct_names
from tilewright.frontends.torch.arrays import snapshot
from tilewright.frontends.torch.call import tensor_of
from tilewright.frontends.torch.complex_values import is_complex, stored_form
from tilewright.frontends.torch.conversion import converted
from tilewright.frontends.torch.core_program import core_program
from tilewright.frontends.torch.guards import require_guard
from tilewright.frontends.torch.inputs import Feed, receive
from tilewright.frontends.torch.translator import Translator
from tilewright.frontends.torch.trees import leaf_names, nested
from tilewright.ir import builder, scalar
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.program import Program, dense_port
from tilewright.ir.state import StatePair
from tilewright.operators.complex_numbers import Complex, from_pairs
from tilewright.operators.views import expand

MAX_LISTED = 5


def import_exported(exported: ExportedProgram, guards: Sequence[str] = ()) -> Program:
    """`guards` are conditions of the trace beyond those that the program holds."""
    core = core_program(exported)
    written = _written_buffers(core.signature)
    signature = exported.module_call_graph[0].signature
    specs = dict(zip(core.graph.find_nodes(op="placeholder"), core.signature.input_specs, strict=True))
    given = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
    with builder.scope() as scope:
        translator = Translator()
        names = distinct_names(list(leaf_names(_arguments(signature, iter(given)))))
        feeds = [
            Feed(node, name, range(getattr(node.meta["val"], "ndim", 0)))
            for node, name in zip(given, names, strict=True)
            if isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)
        ]
        translator.values.update((node, node.meta.get("val")) for node in given)  # the rest were fixed by the trace
        inputs = receive(translator, feeds, _size_names(exported))
        _require_ranges(translator, exported)
        for guard in (*exported._guards_code, *guards):
            require_guard(guard, _arguments(signature, (translator.values[node] for node in given)))
        stored, weights = core.stored, {}
        buffers: dict[StatePair, Tensor] = {}
        for node, spec in specs.items():
            if spec.kind is InputKind.BUFFER and spec.target in written:
                pair, translator.values[node] = _buffer(spec.target, stored.get(spec.target), taken=names)
                buffers[pair] = translator.values[node]
            elif spec.kind is InputKind.TOKEN:  # it only orders the operators that have effects
                translator.values[node] = None
            elif spec.kind is not InputKind.USER_INPUT and node.users:
                value = stored.get(spec.target)
                tensor = _stored(spec.target, stored_form(value))
                translator.values[node] = from_pairs(tensor) if is_complex(value) else tensor
                if tensor.contents is None or (tensor.dtype.is_float and spec.kind is not InputKind.CONSTANT_TENSOR):
                    tensor.contents, weights[tensor] = None, spec.target
        translator.translate(core.graph.nodes)
        _refuse_operators(translator)
        returned = zip(core.graph.output_node().args[0], core.signature.output_specs, strict=True)
        results = [_result(translator, node) for node, spec in returned if spec.kind is not OutputKind.TOKEN]
        updates, results = dict(zip(written, results, strict=False)), results[len(written) :]  # these come first
        names = distinct_names(list(leaf_names(nested(signature.out_spec, iter(results)))))
        outputs = {name: tensor_of(value) for name, value in zip(names, results, strict=True) if value is not None}
        outputs |= {pair.output: _as_buffer(updates[pair.input], old) for pair, old in buffers.items()}
    if not outputs:
        raise ModelError("the model returns no tensors")
    names = [*(feed.name for feed in feeds), *(pair.input for pair in buffers)]
    inputs += buffers.values()
    return Program(
        Graph(tuple(inputs), tuple(outputs.values()), tuple(scope.effects)),
        tuple(map(dense_port, names, inputs)),
        tuple(itertools.starmap(dense_port, outputs.items())),
        names={value: node.name for node, value in translator.values.items() if _is_inner(node, value, outputs)},
        weights=weights,
        state_pairs=tuple(buffers),
    )


def _result(translator: Translator, returned: Any) -> Any:
    value = map_arg(returned, translator.values.__getitem__)
    if isinstance(value, Complex):
        raise UnsupportedError(f"the result {returned.name!r} is complex: return torch.view_as_real of it")
    return value


def _is_inner(node: Node, value: Any, outputs: dict[str, Tensor]) -> bool:
    return node.op == "call_function" and isinstance(value, Tensor) and node.name not in outputs


def _written_buffers(signature: ExportGraphSignature) -> list[str]:
    """Returns their names, in the order of their new values. A change of anything else is refused."""
    specs = [spec for spec in signature.output_specs if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN)]
    if changed := [spec.target or "an outside state" for spec in specs if spec.kind is not OutputKind.BUFFER_MUTATION]:
        listed = ", ".join(map(repr, changed[:MAX_LISTED])) + ", ..." * (len(changed) > MAX_LISTED)
        raise UnsupportedError(
            f"the model changes {listed} in place, and only a buffer can be state: use `register_buffer`, "
            'return the new values instead, or use torch.compile(module, backend="tilewright")'
        )
    return [str(spec.target) for spec in specs]


def _buffer(name: str, value: Any, taken: Sequence[str]) -> tuple[StatePair, Tensor]:
    """Returns a written buffer as a state, and its input."""
    if name in taken:
        raise UnsupportedError(f"the buffer {name!r} is written, and an input has its name: rename one of them")
    stored = _stored(name, value)
    assert stored.array is not None
    is_zero = not stored.array.reshape(-1).view(np.uint8).any()  # as a large cache is, which then takes no weights
    pair = StatePair(name, f"{name}.next", None if is_zero else stored.array)
    return pair, builder.placeholder(name, stored.shape, stored.dtype)


def _as_buffer(value: Any, buffer: Tensor) -> Tensor:
    """PyTorch ends with `buffer.copy_(value)`, which converts and broadcasts."""
    return expand(converted(tensor_of(value), buffer.dtype), buffer.shape)


def _refuse_operators(translator: Translator) -> None:
    first = {name: node for node, names in reversed(translator.refused.items()) for name in names}
    if first:
        raise UnsupportedError(unsupported((name, node.name) for name, node in reversed(first.items())))


def _stored(name: str, value: Any) -> Tensor:
    try:
        if not isinstance(value, torch.Tensor):
            raise UnsupportedError("an object that is not a tensor")
        return builder.constant(snapshot(value))
    except UnsupportedError as error:
        raise UnsupportedError(f"the weight {name!r} is not supported: {error}") from None


def _require_ranges(translator: Translator, exported: ExportedProgram) -> None:
    """PyTorch gives every size a lower bound of 2, which it does not enforce."""
    for e, bounds in exported.range_constraints.items():
        if (size := translator.sizes.find(e)) is not None:
            message = literally(f"the model was exported for {size}")
            if isinstance(least := bounds.lower, sympy.Integer) and least > 2:
                builder.require(scalar.le(int(least), size), f"{message} of at least {least}, but it is {{}}", size)
            if isinstance(most := bounds.upper, sympy.Integer) and most < builder.MAX_ELEMENTS:
                builder.require(scalar.le(size, int(most)), f"{message} of at most {most}, but it is {{}}", size)


def _size_names(exported: ExportedProgram) -> dict[sympy.Expr, str]:
    """Those given to `Dim`. A file does not keep them."""
    examples = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder"))
    sizes = (size for x in examples for size in getattr(x, "shape", ()) if isinstance(size, torch.SymInt))
    return {
        size.node.expr: name
        for size in sizes
        for source in size.node.shape_env.var_to_sources.get(size.node.expr, ())
        if (name := size.node.shape_env.source_name_to_debug_name.get(source.name, "")).isidentifier()
    }


def _arguments(signature: Any, leaves: Iterator[Any]) -> dict[str, Any]:
    """The arguments of the model by name, with these values inside them."""
    positional, named = nested(signature.in_spec, leaves).values()
    names = signature.forward_arg_names or [f"input_{n}" for n in positional]
    return {**dict(zip(names[: len(positional)], positional.values(), strict=True)), **named}
