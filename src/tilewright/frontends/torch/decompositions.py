"""Which operators PyTorch is to break up: its core ATen set, less those that have a handler, which see more of them."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tilewright.frontends.torch.call import operator_name

# Outside the core set, or in it but made of operators that have handlers.
_MORE = """
    _batch_norm_no_update _batch_norm_with_update_functional
    addmv bucketize dist fmax fmin hypot linalg_vector_norm
    new_empty_strided permute_copy round.decimals
    tril_indices triu_indices view_copy
"""


def decompositions(handled: Container[str]) -> dict[Any, Callable[..., Any]]:
    """For a graph in which composite operators are gone already, as they are under autograd."""
    aten = torch.ops.aten
    more = [
        getattr(getattr(aten, name), overload) if overload else getattr(aten, name)
        for name, _, overload in (entry.partition(".") for entry in _MORE.split())
    ]
    table = {**_core_aten_decompositions_post_autograd(), **get_decompositions(more)}
    return {target: rule for target, rule in table.items() if operator_name(target) not in handled}


def export_decompositions(handled: Container[str]) -> dict[Any, Callable[..., Any]]:
    table = {**decompositions(handled), **torch.export.default_decompositions().materialize()}
    return {target: rule for target, rule in table.items() if operator_name(target) not in handled}
