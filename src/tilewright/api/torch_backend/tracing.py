"""Has AOTAutograd trace the operators that eager mode runs.

While it traces, PyTorch replaces some operators with Python formulas before a backend's own table is consulted. Those
for resizing choose other pixels than eager mode does, and those for dropout draw other random numbers. So these
operators get rules of ours for as long as a trace takes, which is how `torch.export` keeps operators whole too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from tilewright.api.torch_backend.randomness import dropout, fill_bernoulli
from tilewright.frontends.torch.operators.resampling import RESIZES

aten = torch.ops.aten
Rules = dict[DispatchKey, Callable[..., Any] | None]  # None leaves the key to PyTorch's C++


@contextlib.contextmanager
def eager_operators() -> Iterator[None]:
    """Dynamo compiles one graph at a time, and eager mode never consults these rules."""
    rules = _rules()
    originals = {operator: dict(operator.py_kernels) for operator in rules}
    try:
        for operator, ours in rules.items():
            merged = originals[operator] | ours
            _set_rules(operator, {key: rule for key, rule in merged.items() if rule is not None})
        yield
    finally:
        for operator, original in originals.items():
            _set_rules(operator, original)


@functools.cache
def _rules() -> dict[OpOverload, Rules]:
    rules = {aten.dropout.default: _as_composite(dropout), aten.bernoulli_.float: _as_composite(fill_bernoulli)}
    for name in RESIZES:
        resize, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
        rules[resize.vec] = _as_composite(functools.partial(_resize_by_lists, resize.default))
        # PyTorch's own rules for the shapes of these fix symbolic sizes.
        rules[resize.default] = _as_composite(None) | {DispatchKey.Meta: _blank_resized}
        rules[backward.default] = {DispatchKey.Meta: _blank_gradient}
    return rules


def _as_composite(rule: Callable[..., Any] | None) -> Rules:
    return {DispatchKey.CompositeImplicitAutograd: rule, DispatchKey.Autograd: rule}


def _set_rules(operator: OpOverload, rules: Rules) -> None:
    operator.py_kernels.clear()
    operator.py_kernels.update(rules)
    operator._dispatch_cache.clear()


def _resize_by_lists(resize: OpOverload, x: torch.Tensor, sizes: Sequence[int] | None, *rest: Any) -> Any:
    """From the overload with a list of sizes or of scales, to the one with the sizes and a scale for each axis."""
    *options, scales = rest
    return resize(x, upsample_compute_output_size(x.shape, sizes, scales), *options, *(scales or ()))


def _blank_resized(x: torch.Tensor, sizes: Sequence[int], *_: Any, **__: Any) -> torch.Tensor:
    shape = [*x.shape[:2], *sizes]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _blank_gradient(seed: torch.Tensor, sizes: Sequence[int], shape: Sequence[int], *_: Any, **__: Any) -> torch.Tensor:
    return _blank_resized(seed, shape[2:])
