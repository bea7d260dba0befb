"""Corners in which the result is whatever eager mode gives."""

import math

import pytest

import tilewright as tw

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_checks import Function, randn  # noqa: E402

F = torch.nn.functional


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_exported_like_eager(function, *inputs):
    found = tw.compile(tw.from_torch(Function(function), inputs))(*inputs)
    assert_equal([torch.from_numpy(array) for array in found], function(*inputs))


def test_scalars_beside_half_tensors_are_rounded_where_eager_mode_rounds_them():
    def function(x, large, tenth):
        scaled = [x * large, large * x, x / large, x * 1e5, x // tenth]
        return [*scaled, x + large, x + 1e5, x - 0.1, x % 0.1, 1e5**x, x.logical_and(1e-4 / large)]

    x = torch.tensor([0.01, -0.02, 0, 1, 0.1, -60000]).half()
    assert_exported_like_eager(function, x, torch.tensor(1e5), torch.tensor(0.1))


def test_casts_out_of_range():
    def function(x, whole):
        types = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
        casts = [source.to(dtype) for source in (x, x.half(), whole) for dtype in types]
        return [*casts, x[None].sum(0, dtype=torch.int16), x.to(torch.float8_e4m3fn).float()]

    x = torch.tensor([300.7, -1.5, -300, 70000, 3e9, -3e9, 1e19, math.inf, -math.inf, math.nan])
    assert_exported_like_eager(function, x, torch.tensor([300, -1, 2**40 + 3]))


def test_integer_powers():
    def function(bases, exponents):
        return [bases**exponents, bases**101, 3**exponents, bases.to(torch.int8) ** exponents.to(torch.int8)]

    bases, exponents = torch.tensor([[0], [1], [-1], [2], [-3]]), torch.tensor([0, 5, 64, 127, 2**40 + 1, -1, -2])
    assert_exported_like_eager(function, bases, exponents)


def resized(x):
    settings = ({"scale_factor": 1.2}, {"scale_factor": 2.2}, {"size": 41})
    return [F.interpolate(x, mode=mode, **setting) for mode in ("nearest", "nearest-exact") for setting in settings]


def test_nearest_resizing_follows_the_kernel_that_eager_mode_takes():
    def function(*inputs):
        return [y for x in inputs for y in resized(x)]

    channels_last = randn(1, 4, 130, 4).contiguous(memory_format=torch.channels_last)
    assert_exported_like_eager(function, randn(1, 1, 2), randn(1, 1, 4, 2), randn(1, 1, 130, 4), channels_last)


def test_resizing_of_dynamic_sizes_and_its_gradient():
    def function(x):
        return F.interpolate(x, scale_factor=1.2) + F.interpolate(x, scale_factor=1.2, mode="bilinear")

    fast = compiled(function, dynamic=True)
    for x in (randn(2, 3, 4, 6).requires_grad_(), randn(2, 3, 130, 4)[:, :, :7].clone().requires_grad_()):
        found, expected = ([y := f(x), *torch.autograd.grad(y.square().sum(), x)] for f in (fast, function))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def dropouts(x):
    torch.rand(3)  # unused, but it moves the generator on
    certain = F.dropout(x, 1.0)
    return certain + F.dropout(x, 0.4) + F.dropout(x.mT * 2, 0.4, inplace=True).mT + F.alpha_dropout(x, 0.4, True)


def equal_draws(x):
    return (torch.randn_like(x) - torch.randn_like(x)) * x


def checkpointed(x):
    return checkpoint(lambda y: F.dropout(y.sin(), 0.3).tanh(), x, use_reentrant=False) * torch.rand(5)


@pytest.mark.parametrize(
    ("function", "trains"), [(dropouts, True), (equal_draws, True), (checkpointed, True), (checkpointed, False)]
)
def test_a_seed_gives_the_draws_of_eager_mode(function, trains):
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_(trains)

    def observed(f):
        torch.manual_seed(0)
        y = f(x)
        return y, torch.autograd.grad(y.sum(), x) if trains else (), torch.rand(2)

    torch.testing.assert_close(observed(compiled(function)), observed(function))


@torch.no_grad()
def test_negated_views_as_arguments_and_weights():
    def negated(x):
        return torch.complex(x, x).conj().imag

    layer, x = torch.nn.Linear(3, 2), negated(randn(4, 3))
    layer.weight = torch.nn.Parameter(negated(layer.weight))
    assert x.is_neg() and layer.weight.is_neg()
    torch.testing.assert_close(compiled(layer)(x), layer(x))
    torch.testing.assert_close(torch.from_numpy(tw.compile(tw.from_torch(layer, (x,)))(x)), layer(x))


@torch.no_grad()
def test_a_graph_owns_its_weights():
    layer, x = torch.nn.Linear(3, 2), randn(4, 3)
    graph, expected = tw.from_torch(layer, (x,)), layer(x)
    layer.weight.zero_()
    layer.bias.untyped_storage().resize_(0)
    torch.testing.assert_close(torch.from_numpy(tw.compile(graph)(x)), expected)


@pytest.mark.parametrize(
    ("setting", "slip"),
    [
        ({"mode": "max-autotune"}, {"mode": "fastest"}),
        ({"options": {"triton.cudagraphs": True}}, {"options": {"fastest": True}}),
    ],
)
def test_the_settings_of_inductor_are_accepted(setting, slip):
    x = randn(3)
    assert_equal(compiled(lambda x: x + 1, **setting)(x), x + 1)
    with pytest.raises(Exception, match=r"InputError.*'fastest'"):
        compiled(lambda x: x + 2, **slip)(x)
