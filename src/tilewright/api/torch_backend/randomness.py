"""Makes a traced graph draw from PyTorch's generator just what eager mode draws, so that a seed gives equal values.

The draws themselves stay in PyTorch. What needs care is their number, their order, and the memory order they fill.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import compile_utils
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._prims.rng_prims import run_with_rng_state
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch.fx import GraphModule, map_arg

from tilewright.frontends.torch.call import is_random

aten = torch.ops.aten


def _draw_mask(blank: torch.Tensor, chance: float) -> torch.Tensor:
    return torch.empty_like(blank).bernoulli_(chance)


# ATen's own functional form of `bernoulli_` always fills a contiguous tensor, which moves the values of any other.
_bernoulli_like = torch.library.custom_op(
    "tilewright::bernoulli_like", _draw_mask, mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
_bernoulli_like.register_fake(lambda blank, chance: torch.empty_like(blank))


def dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """As in eager mode, nothing is drawn where the result is certain, and the scale is rounded to the type of `x`."""
    if not train or p == 0:
        return x.clone()
    if p == 1:
        return x * 0
    if not x.is_cpu:
        return aten.native_dropout(x, p, train)[0]
    return x * (_mask_like(x, 1 - p).to(x.dtype) * (1 / (1 - p)))


def fill_bernoulli(x: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> torch.Tensor:
    """`x.bernoulli_(p)`, on which the other kinds of dropout are built."""
    return x.copy_(_mask_like(x, p) if generator is None else aten.bernoulli.p(x, p, generator=generator))


def _mask_like(x: torch.Tensor, chance: float) -> torch.Tensor:
    """A mask in the memory order of `x`. It does not read `x`, so drawing it cuts no graph in two."""
    order = list(compute_elementwise_output_logical_to_physical_perm(x)[0])
    blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    return _bernoulli_like(blank.permute([order.index(axis) for axis in range(x.ndim)]), chance)


@contextlib.contextmanager
def keeping_draws() -> Iterator[None]:
    """Keeps the draws whose values are unused, as they move the generator on.

    It also turns off a pass that refuses any checkpointed draw in a graph without gradients.
    """
    with (
        torch._inductor.config.patch(fallback_random=True),
        torch._functorch.config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False),
    ):
        yield


def split_joint_graph(joint: GraphModule, *arguments: Any, **named: Any) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward graph, by PyTorch's partitioner.

    That merges equal nodes, and its list of random operators has gaps: two calls of `randn_like(x)` would become one.
    """
    listed = list(compile_utils.rand_ops)
    compile_utils.rand_ops += [node.target.overloadpacket for node in joint.graph.nodes if is_random(node.target)]
    try:
        forward, backward = min_cut_rematerialization_partition(joint, *arguments, **named)
    finally:
        compile_utils.rand_ops[:] = listed
    # The draws that are kept for their effect are copied into both graphs, and belong in the first alone.
    backward.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    _describe_replayed_draws(backward)
    backward.recompile()
    return forward, backward


def _describe_replayed_draws(backward: GraphModule) -> None:
    """Under checkpointing, a backward graph draws again from a saved state. PyTorch records no example of that."""
    for node in backward.graph.find_nodes(op="call_function", target=run_with_rng_state):
        (_, draw, *arguments), named = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        with detect_fake_mode([source.meta["val"] for source in node.all_input_nodes]), enable_python_dispatcher():
            node.meta["val"] = draw(*arguments, **named)
