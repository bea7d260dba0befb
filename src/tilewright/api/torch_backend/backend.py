"""From the graph that Dynamo captures, through AOTAutograd, to compiled pieces."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from tilewright.api.torch_backend.backward import BACKWARD
from tilewright.api.torch_backend.partition import Partition
from tilewright.api.torch_backend.piece import Piece
from tilewright.api.torch_backend.randomness import keeping_draws, split_joint_graph
from tilewright.api.torch_backend.tracing import eager_operators
from tilewright.errors import InputError
from tilewright.frontends.torch.call import HANDLERS, is_random
from tilewright.frontends.torch.decompositions import decompositions
from tilewright.frontends.torch.operators.random import DRAWS
from tilewright.frontends.torch.operators.solvers import SOLVERS


def backend(
    module: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` steer Inductor, PyTorch's own backend. Programs that give them run unchanged."""
    _check_settings(mode, options)
    warned: set[str] = set()
    compile_with = aot_autograd(
        inference_compiler=lambda graph, _: _compiled(graph, _weights(graph), warned),
        fw_compiler=lambda graph, _: _compiled(graph, (), warned),
        partition_fn=split_joint_graph,
        decompositions=_decompositions(),
    )
    with eager_operators(), keeping_draws():
        compiled: Callable[..., Any] = compile_with(module, examples)
    return compiled


def _check_settings(mode: str | None, options: Mapping[str, Any] | None) -> None:
    """Refuses what Inductor would, as it is likely a slip."""
    if mode is not None and mode not in (modes := torch._inductor.list_mode_options()):
        raise InputError(f"the mode must be one of {', '.join(map(repr, modes))}, not {mode!r}")
    if options:
        known = set(torch._inductor.list_options())
        if unknown := [name for name in options if name.replace("-", "_") not in known]:
            raise InputError(f"neither tilewright nor Inductor has an option named {unknown[0]!r}")


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Random operators stay whole: a formula in their place would draw other numbers than eager mode."""
    return {target: rule for target, rule in decompositions({*HANDLERS, *BACKWARD}).items() if not is_random(target)}


def _weights(module: GraphModule) -> set[Node]:
    """The inputs that are parameters or buffers, and that the graph itself does not update."""
    about, inputs = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    if about is None or len(inputs) != len(about.input_info):
        return set()
    return {inputs[n] for n in about.static_input_indices if n not in about.mutated_inp_runtime_indices}


def _compiled(module: GraphModule, weights: Collection[Node], warned: set[str]) -> Any:
    # Draws must be PyTorch's own, even inside a branch, and its LAPACK is made for large matrices.
    left_out = {*DRAWS, *SOLVERS}
    handlers = {name: handler for name, handler in {**HANDLERS, **BACKWARD}.items() if name not in left_out}
    refused: dict[Node, list[str]] = {}
    while True:  # some refusals show only on translation
        partition = Partition(module, handlers, refused)
        pieces = [Piece(part, handlers, weights) for part in partition.parts]
        if not any(piece.refused for piece in pieces):
            break
        refused.update(item for piece in pieces for item in piece.refused.items())
    if unmentioned := [name for name in partition.unsupported if name not in warned]:
        warned.update(unmentioned)
        warnings.warn(f"tilewright leaves to PyTorch what it does not support: {', '.join(unmentioned)}", stacklevel=1)
    return make_boxed_func(partition.joined(pieces).forward)
