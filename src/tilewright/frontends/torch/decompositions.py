"""Which operators PyTorch is to break up into core ATen ones: all but those that have handlers of their own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container
from typing import Any, TypeAlias

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._export.utils import _is_preservable_cia_op, _special_op_to_preserve_cia

from tilewright.frontends.torch.call import operator_name

Rules: TypeAlias = dict[Any, Callable[..., Any]]  # by operator

# PyTorch can break these up too, though it does not by default.
_MORE = """
    _batch_norm_no_update as_strided_copy bucketize cauchy dist exponential geometric log_normal narrow_copy
    new_empty_strided permute_copy tril_indices triu_indices unbind_copy view_copy
"""


def decompositions(handled: Container[str]) -> Rules:
    """For a graph in which composite operators are gone already, as they are under autograd."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    table = {**_core_aten_decompositions_post_autograd(), **more}
    return {target: rule for target, rule in table.items() if operator_name(target) not in handled}


def export_decompositions(handled: Container[str]) -> Rules:
    table = {**decompositions(handled), **torch.export.default_decompositions().materialize()}
    return {target: rule for target, rule in table.items() if operator_name(target) not in handled}


def split_decompositions(handled: Collection[str]) -> tuple[Rules, Rules]:
    """Returns the rules for composite operators, and those for the rest.

    They have the effect of `export_decompositions`, which takes long to list every composite operator that PyTorch has.
    One that is not listed here is broken up by its own definition.
    """
    rules = decompositions(handled)
    for name in handled:
        packet, _, overload = name.partition(".")
        target = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if isinstance(target, torch._ops.OpOverload):
            rules[target] = _special_op_to_preserve_cia
    composites = {target: rule for target, rule in rules.items() if _is_preservable_cia_op(target)}
    others = {t: rule for t, rule in rules.items() if t not in composites and operator_name(t) not in handled}
    return composites, others
