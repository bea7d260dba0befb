"""How PyTorch's complex tensors are held while a graph is translated: as a `Complex` of two real ones."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

PART_TYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.dtype in PART_TYPES


def part_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of a complex number's parts, and any other type as it is."""
    return PART_TYPES.get(dtype, dtype)


def stored_form(tensor: torch.Tensor) -> torch.Tensor:
    """A complex weight is stored with a last axis for its two parts."""
    with unset_fake_temporarily():
        return torch.view_as_real(tensor.resolve_conj()) if is_complex(tensor) else tensor
