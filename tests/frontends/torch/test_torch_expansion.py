"""`from_torch` decomposes one node at a time, and has PyTorch trace a whole program again only where it must."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch_checks import Function, assert_same, randn  # noqa: E402

from tilewright.frontends.torch import core_program, expansions  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def calls_of(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


@pytest.fixture
def retraces(monkeypatch):
    return calls_of(monkeypatch, core_program, "_retraced")


def assert_like_eager(function, *inputs):
    assert_same(tw.compile(tw.from_torch(Function(function), inputs))(*inputs), function(*inputs))


def test_more_layers_take_no_more_traces(monkeypatch, retraces):
    traces, counts = calls_of(monkeypatch, expansions, "make_fx"), []
    for depth in (1, 10):
        layers = [[nn.Conv1d(4, 4, 1), nn.LayerNorm(5), nn.ReLU(inplace=True)] for _ in range(depth)]
        module = nn.Sequential(*(part for layer in layers for part in layer))
        graph = tw.from_torch(module, (randn(2, 4, 5),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        assert set(graph.weights) == set(module.state_dict())
        counts.append(len(traces))
        traces.clear()
    assert counts == [3, 3] and not retraces


def test_calls_that_differ_slightly_share_no_trace(retraces):
    def function(x, square, whole):
        numbers = [
            torch.rsub(whole, 1),
            torch.rsub(whole, 1.0),
            *(1 / torch.zeros_like(x).fill_(z) for z in (0.0, -0.0)),
        ]
        return *numbers, square.reshape(-1), square.T.reshape(-1), torch.outer(x, x), torch.outer(x, x + 1)

    assert_like_eager(function, randn(3), randn(3, 3), torch.arange(3))
    assert not retraces


def test_writes_to_intermediates_reach_every_view(retraces):
    def function(x):
        y = x * 2
        column, before = y.T[1], y.sum()
        y[0, 1:] = x[1, :-1]
        y[1:, ::2] += torch.tensor([1.0, 2.0])
        column_then = column.clone()
        y.contiguous().relu_().detach()[2].zero_()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y.mul_(3)
        flat = (x + 1).view(-1).neg_()
        flat[3] = 7
        return y, column, column_then, before, flat, torch.zeros(4, dtype=torch.int64).copy_(x[0] * 5)

    assert_like_eager(function, randn(3, 4))
    assert not retraces


def through_a_transpose(x):
    y = x + 1
    y.T[0] = 5
    return y


def through_an_undeclared_alias(x):
    y = x + 1
    y.type_as(x).add_(1)
    return y


def of_the_shape(x):
    return (x + 1).unsqueeze_(0).transpose_(0, 2)


@pytest.mark.parametrize("function", [through_a_transpose, through_an_undeclared_alias, of_the_shape])
def test_other_writes_are_left_to_pytorch(function, retraces):
    assert_like_eager(function, randn(3, 4))
    assert len(retraces) == 1


def test_autocast_keeps_its_casts():
    def function(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return (x @ x.T).float()

    x = torch.full((2, 2), 1.003)  # which is 1 as a bfloat16, though the product is not
    assert_like_eager(function, x)
