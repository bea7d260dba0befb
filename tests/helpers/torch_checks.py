"""What the tests of the PyTorch front end and backend share."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same(found, expected, tolerance=2e-5):
    """Two nests of arrays or tensors agree in type, shape and value."""
    for n, pair in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        ours, theirs = (np.asarray(x.detach() if torch.is_tensor(x) else x) for x in pair)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {n}"
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {n}")
