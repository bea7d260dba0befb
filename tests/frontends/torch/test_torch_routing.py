"""The operators that route tokens in a mixture of experts, against eager mode."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch_checks import Function, assert_same, randn  # noqa: E402


def test_histograms():
    def histograms(x, experts):
        counts = torch.histc(experts.float(), bins=5, min=0, max=4)
        return [counts, torch.histc(x, 7), torch.histc(x, 4, -0.5, 1.0), torch.histc(x * 0, 3)]

    inputs = (randn(6, 9), torch.tensor([4, 0, 2, 2, 4, 7, -1]))
    assert_same(tw.compile(tw.from_torch(Function(histograms), inputs))(*inputs), histograms(*inputs))


def test_a_grouped_product_whose_groups_may_be_empty():
    """PyTorch traces this operator only for bfloat16."""
    x, weights = randn(11, 16), randn(4, 16, 8)
    traced = Function(lambda x, weights, ends: torch._grouped_mm(x.bfloat16(), weights.bfloat16(), ends).float())
    model = tw.compile(tw.from_torch(traced, (x, weights, torch.tensor([2, 4, 6, 11], dtype=torch.int32))))
    for ends in ([3, 3, 10, 11], [0, 0, 0, 11], [1, 5, 8, 8]):
        ends, rows = torch.tensor(ends, dtype=torch.int32), ends[-1]
        found = model(x, weights, ends)
        assert_same(found[:rows], traced(x, weights, ends)[:rows], tolerance=2**-7)
        assert not found[rows:].any()  # where PyTorch leaves its memory as it was
