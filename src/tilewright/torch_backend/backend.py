"""From the graph that Dynamo captures, through AOTAutograd, to compiled pieces."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from tilewright.errors import InputError
from tilewright.frontends.torch.call import HANDLERS
from tilewright.frontends.torch.decompositions import decompositions
from tilewright.torch_backend.backward import BACKWARD
from tilewright.torch_backend.partition import Partition
from tilewright.torch_backend.piece import Piece


def backend(module: GraphModule, examples: Sequence[Any], **options: Any) -> Callable[..., Any]:
    if options:
        raise InputError(f"the tilewright backend takes no {' or '.join(options)}")
    warned: set[str] = set()
    compile_with = aot_autograd(
        inference_compiler=lambda graph, _: _compiled(graph, _weights(graph), warned),
        fw_compiler=lambda graph, _: _compiled(graph, (), warned),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=_decompositions(),
    )
    compiled: Callable[..., Any] = compile_with(module, examples)
    return compiled


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {**decompositions({*HANDLERS, *BACKWARD}), torch.ops.aten.native_dropout.default: _dropout}


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask comes from PyTorch's generator, as in eager mode. It needs only a shape, so it cuts no graph in two."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.ops.aten.bernoulli.p(torch.empty(x.shape, dtype=torch.bool, device=x.device), 1 - p)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _weights(module: GraphModule) -> set[Node]:
    """The inputs that are parameters or buffers, and that the graph itself does not update."""
    about, inputs = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    if about is None or len(inputs) != len(about.input_info):
        return set()
    return {inputs[n] for n in about.static_input_indices if n not in about.mutated_inp_runtime_indices}


def _compiled(module: GraphModule, weights: Collection[Node], warned: set[str]) -> Any:
    handlers, refused = {**HANDLERS, **BACKWARD}, dict[Node, list[str]]()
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
