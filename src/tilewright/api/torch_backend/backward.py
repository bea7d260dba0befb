"""The backward operators that PyTorch does not decompose. Most are our own reverse mode, applied to the forward one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.frontends.handlers import Handlers
from tilewright.frontends.torch.call import HANDLERS, Handler, TorchCall, number, shape_of
from tilewright.frontends.torch.operators import attention, resampling, windows
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators import views
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast
from tilewright.operators.reduction import reduce
from tilewright.operators.scattering import scatter_elements
from tilewright.passes.autodiff.reverse import pulled_back
from tilewright.passes.autodiff.rules import rule_of

BACKWARD = Handlers[Handler]()
backward_of = BACKWARD.handles


def _pulled_back(forward: Callable[..., Tensor], seed: Tensor, *primals: Tensor) -> list[Tensor]:
    """The gradient of each of the primals. What is not used of these, and of the forward result, is never computed."""
    return pulled_back(forward, [cast(x, x.dtype.working) for x in primals], seed, functools.cache(rule_of))


def _wanted(gradients: Sequence[Tensor], mask: Sequence[bool]) -> list[Tensor | None]:
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, mask, strict=True)]


@backward_of("convolution_backward")
def convolution(
    call: TorchCall, seed: Tensor, x: Tensor, weights: Tensor, bias_shape: Any, *rest: Any
) -> list[Tensor | None]:
    *geometry, mask = rest
    found = _pulled_back(lambda data, kernel: windows.convolve(call, data, kernel, None, *geometry), seed, x, weights)
    return _wanted([*found, reduce(SUM, seed, [0, *range(2, seed.rank)])], mask)


@backward_of("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool(call: TorchCall, seed: Tensor, x: Tensor, *geometry: Any) -> Tensor:
    return _pulled_back(lambda primal: windows.average_pool(call, primal, *geometry), seed, x)[0]


@backward_of("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_pool(call: TorchCall, seed: Tensor, x: Tensor) -> Tensor:
    lengths = seed.shape[-windows.spatial_rank(call) :]
    return _pulled_back(lambda primal: windows.adaptive_pool(call, primal, lengths), seed, x)[0]


@backward_of("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool(call: TorchCall, seed: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """By the indices, since of equal peaks PyTorch credits only the first."""
    kept = x.rank - windows.spatial_rank(call)
    blank, indices, updates = (views.flatten_at(t, kept) for t in (full(x.shape, number(0, x.dtype)), rest[-1], seed))
    return views.reshape(scatter_elements(blank, indices, updates, 1, SUM), x.shape)


@backward_of(*(f"{name}_backward" for name in resampling.RESIZES))
def resize(call: TorchCall, seed: Tensor, sizes: Sequence[Size], shape: Sequence[Size], *rest: Any) -> Tensor:
    forward = HANDLERS[call.name.removesuffix("_backward")]
    x = full(shape_of(shape), number(0, seed.dtype))  # a resize is linear, so any point will do
    return _pulled_back(lambda primal: forward(call, primal, seed.shape[2:], *rest), seed, x)[0]


@backward_of("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention(
    call: TorchCall,
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sums: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return attention.attend(q, k, v, mask, dropout, is_causal, scale)[0]

    return _pulled_back(forward, seed, query, key, value, *filter(None, [attn_mask]))[:3]
