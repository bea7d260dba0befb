"""Which operators PyTorch is to break up into core ATen ones: all but those that have handlers of their own."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tilewright.frontends.torch.call import operator_name

# PyTorch can break these up too, though it does not by default.
_MORE = """
    _batch_norm_no_update bucketize dist linalg_vector_norm narrow_copy new_empty_strided permute_copy tril_indices
    triu_indices unbind_copy view_copy
"""


def decompositions(handled: Container[str]) -> dict[Any, Callable[..., Any]]:
    """For a graph in which composite operators are gone already, as they are under autograd."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    table = {**_core_aten_decompositions_post_autograd(), **more}
    return {target: rule for target, rule in table.items() if operator_name(target) not in handled}


def export_decompositions(handled: Container[str]) -> dict[Any, Callable[..., Any]]:
    table = {**decompositions(handled), **torch.export.default_decompositions().materialize()}
    return {target: rule for target, rule in table.items() if operator_name(target) not in handled}
