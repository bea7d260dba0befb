"""Complex numbers, transforms, special functions, order statistics, solvers and random draws, against eager mode."""

import math

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch_checks import Function, assert_same, randn  # noqa: E402

F, special, linalg = torch.nn.functional, torch.special, torch.linalg
INF, NAN = math.inf, math.nan


def compiled(function, *inputs, **options):
    return tw.compile(tw.from_torch(Function(function), inputs), **options)


def assert_like_eager(function, *inputs, tolerance=2e-5):
    assert_same(compiled(function, *inputs)(*inputs), function(*inputs), tolerance)


def test_a_rotary_embedding_with_a_complex_buffer():
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(8, 2), randn(8, 2)))

        def forward(self, x):
            pairs = torch.view_as_complex(x.reshape(x.shape[0], 2, 2))
            return torch.view_as_real(pairs * self.turns[: x.shape[0]]).flatten(1)

    module = Rotary()
    graph = tw.from_torch(module, (randn(3, 4),), dynamic_shapes=({0: torch.export.Dim("n", max=7)},))
    assert graph.weights["turns"].shape == (8, 2, 2)
    assert_same(tw.compile(graph)(randn(5, 4)), module(randn(5, 4)))


def test_complex_arithmetic_and_transforms():
    def function(x, y):
        z = torch.complex(x, y)
        found = [z.conj() * z + 2j, x / z - y, (1j * x).exp(), z @ z.mH, torch.cat([z, x]).sum(0), z.where(x > 0, y)]
        found += [torch.fft.fft2(z, norm="ortho"), torch.fft.ihfft(x)]
        pairs = [torch.view_as_real(w.resolve_conj()) for w in found]
        return *pairs, z.abs(), z.angle(), z.conj().imag * 2, torch.fft.irfft2(z)

    assert_like_eager(function, randn(3, 5), randn(5, 3).T.contiguous() + 1)


def test_a_spectrogram_and_its_inverse():
    def function(x, window):
        spectrum = torch.stft(x, 8, 2, window=window, return_complex=True)
        return spectrum.abs() ** 2, torch.istft(spectrum * 2, 8, 2, window=window)

    assert_like_eager(function, randn(2, 20), torch.hann_window(8))


def test_what_complex_numbers_lack_is_explained():
    with pytest.raises(tw.UnsupportedError, match="view_as_real"):
        compiled(torch.fft.fft, randn(4))
    with pytest.raises(tw.UnsupportedError, match=r"aten::tanh \(of complex numbers\)"):
        compiled(lambda x: torch.fft.fft(x).tanh().abs(), randn(4))


def test_special_functions_over_their_ranges():
    def function(x, chance):
        names = ["gammaln", "digamma", "erfc", "erfcx", "i0e", "i1e", "spherical_bessel_j0"]
        yield from (getattr(special, name)(x) for name in names)
        yield from (
            special.i0(x.clamp(-99, 99)),
            torch.polygamma(2, x.clamp(-99, 99)),
            special.zeta(1.5, x.abs().clamp(max=99)),
        )
        yield from (special.ndtri(chance), torch.erfinv(chance), torch.erfinv(-chance))
        yield special.legendre_polynomial_p(chance[:-1], torch.arange(-1, 6)[:, None])

    x = torch.tensor(
        [-20.3, -3, -2.4, -1e-3, 0, 1e-9, 0.7, 2.99, 3, 9.9, 13.9, 14, 25, 1e6, 1e200, NAN], dtype=torch.float64
    )
    chance = torch.tensor([0, 1e-300, 1e-9, 0.01, 0.3, 0.5, 0.9, 1 - 1e-6, 1, 1.1, NAN], dtype=torch.float64)
    found = compiled(lambda *inputs: list(function(*inputs)), x, chance)(x, chance)
    for n, (ours, theirs) in enumerate(zip(found, function(x, chance), strict=True)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, err_msg=f"result {n}")


def test_order_statistics_with_ties_and_nan():
    def function(x, whole):
        found = [x.median(1), x.nanmedian(1, keepdim=True), x.median(), whole.median(0), whole.mode(), x[0].kthvalue(2)]
        found += [x.cummax(1), whole.cummin(0), whole.unique(return_inverse=True, return_counts=True), x.unique()]
        found += [whole.unique_consecutive(dim=0), whole.nonzero_static(size=17), x.put(whole[2, :2], x[1, :2])]
        found += [whole.index_reduce(1, whole[0], whole, "amax", include_self=False)]
        return tree_leaves(found)

    x = torch.tensor([[3, 1, -INF, 3, 2], [0, NAN, 5, NAN, 4]])
    assert_like_eager(function, x, torch.tensor([[2, 1, 2, 1], [2, 1, 2, 1], [7, 0, 3, 3], [2, 1, 2, 1]]))


@pytest.mark.parametrize("length", [1, 2, 3, 4, 37])
def test_the_kth_value_is_eager_modes_among_equal_ones(length):
    def function(x):
        return [tuple(x.kthvalue(k)) for k in sorted({1, (length + 1) // 2, length})]

    x = randn(40, length).round()
    assert_like_eager(function, x.masked_fill(x < -1, NAN))


def assert_gradients_like_eager(function, *inputs):
    """The function gives a list of tensors, and each has its own gradients, as one NaN would spoil a sum."""
    count = len(function(*inputs))
    stacked = [x.expand(count, *x.shape).clone() for x in inputs]

    def each_alone(*rows):
        return torch.cat([function(*(x[n] for x in rows))[n].flatten() for n in range(count)]).sin()

    graph = tw.from_torch(Function(each_alone), tuple(stacked))
    assert_same(tw.compile(graph)(*stacked), each_alone(*stacked), 1e-7)
    found = tw.compile(tw.grad(graph, wrt=[value.name for value in graph.inputs]))(*stacked)
    stacked = [x.requires_grad_() for x in stacked]
    assert_same(found, torch.autograd.grad(each_alone(*stacked).sum(), stacked), 1e-7)


def test_gradients_where_a_formula_changes_or_overflows():
    def function(x, y):
        found = [F.logsigmoid(x), F.softplus(x, 2, 10), F.celu(x, 2), x.sinc(), special.log_ndtr(x), x % y]
        found += [x.atan2(y), y.atan2(x), x.xlogy(y.abs()), special.xlog1py(x, y.abs())]
        return [*found, F.binary_cross_entropy_with_logits(x, y, reduction="none")]

    x = torch.tensor([-30, -8.5, -1, 0, 0, 2, 40, 800], dtype=torch.float64)
    assert_gradients_like_eager(function, x, torch.tensor([0.5, -2, 1, 3, -0.5, -1, 0.3, 2], dtype=torch.float64))


def test_gradients_of_norms_at_zero_and_of_a_saturated_loss():
    def function(x):
        found = [x.norm(dim=1), linalg.vector_norm(x, 3, dim=1), x.std(1), x.renorm(2, 0, 1), torch.cdist(x, x)]
        found += [F.cosine_similarity(x, x.flip(0)), linalg.vector_norm(torch.complex(x, 2 * x), dim=1)]
        return [*found, F.binary_cross_entropy(x.sigmoid(), torch.full_like(x, 0.3), reduction="sum")]

    assert_gradients_like_eager(function, torch.tensor([[0, 0, 0], [1, 1, 1], [90, -800, 2]], dtype=torch.float64))


@pytest.mark.parametrize("is_retraced", [False, True])
def test_gradients_stop_where_they_do_in_eager_mode(is_retraced):
    def function(x):
        with torch.no_grad():
            peak, doubled = x.max(), 2 * x
        if is_retraced:
            x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return [x / peak + x * doubled, x + (x.round() - x).detach(), x * x.exp().detach_()]

    assert_gradients_like_eager(function, randn(4).double())


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_the_gradient_of_a_grid_that_lies_on_the_pixels(mode):
    def function(x, grid):
        return [F.grid_sample(x, grid, mode, padding, True) for padding in ("zeros", "border", "reflection")]

    steps = torch.arange(-4, 5, dtype=torch.float64) / 2
    assert_gradients_like_eager(function, randn(1, 2, 5, 5).double(), torch.cartesian_prod(steps, steps)[None, None])


def solutions(a, b):
    positive = a @ a.mT + torch.eye(3)
    yield from (linalg.inv(a), linalg.solve(a, b), linalg.solve(a, b[:, 0]), linalg.cholesky(positive, upper=True))
    yield from (linalg.solve_triangular(a, b.T, upper=False, left=False), linalg.det(a), *linalg.slogdet(a))
    yield from (torch.cholesky_solve(b, positive.tril()), torch.cholesky_inverse(positive.triu(), upper=True))


def test_solvers_and_their_gradients():
    def function(a, b):
        found = list(solutions(a, b))
        return sum(y.sin().sum() for y in found), *found

    a, b = randn(2, 3, 3).double(), randn(3, 2).double()
    graph = tw.from_torch(Function(function), (a, b))
    model = tw.compile(graph)
    assert_same(model(a, b), function(a, b), 1e-9)
    with pytest.raises(tw.InputError, match="singular"):
        model(a * 0, b)
    gradients = tw.compile(tw.grad(graph, wrt=["inputs_0", "inputs_1"]))(a, b)
    inputs = (a.requires_grad_(), b.requires_grad_())
    assert_same(gradients, torch.autograd.grad(function(*inputs)[0], inputs), 1e-8)


def test_lu_factors():
    def function(a, b):
        factors, swaps = linalg.lu_factor(a)
        solved = [linalg.lu_solve(factors, swaps, b), linalg.lu_solve(factors, swaps, b.T, left=False)]
        return factors, swaps, *solved, *linalg.lu(b), *linalg.lu(b.T)

    assert_like_eager(function, randn(2, 4, 4), randn(4, 3))


def test_a_missing_factorisation_is_named():
    with pytest.raises(tw.UnsupportedError, match="aten::linalg_qr"):
        compiled(lambda a: linalg.qr(a)[0], randn(3, 3))


def test_random_draws_have_the_right_distributions():
    def function(x, weights):
        n = len(x)
        floats = [torch.rand_like(x), torch.randn(n) - torch.randn(n), torch.normal(x, 3.0), F.dropout(x, 0.2)]
        floats += [
            torch.empty(n).exponential_(2),
            torch.bernoulli(x * 0.6) * torch.empty(n).bernoulli_(0.5),
            torch.randint(2, 5, (n,)),
        ]
        return *floats, weights.multinomial(n, replacement=True), torch.randperm(n), weights.multinomial(2)

    inputs = torch.ones(4000), torch.tensor([1.0, 0, 3])
    model = compiled(function, *inputs, seed=0)
    *draws, order, pair = model(*inputs)
    means, variances = [0.5, 0, 1, 1, 0.5, 0.3, 3, 1.5], [1 / 12, 2, 9, 0.25, 0.25, 0.21, 2 / 3, 0.75]
    np.testing.assert_allclose(
        [(y.mean() - mean) / y.std() for y, mean in zip(draws, means, strict=True)], 0, atol=0.07
    )
    np.testing.assert_allclose([y.var() for y in draws], variances, rtol=0.15)
    assert sorted(order) == list(range(4000)) != list(order) and sorted(pair) == [0, 2]
    assert (model(*inputs)[0] != draws[0]).any()
    with pytest.raises(tw.InputError, match="negative"):
        model(inputs[0], -inputs[1])
