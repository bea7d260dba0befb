"""ATen's operators against eager mode. Each family is traced as one graph, as tracing costs more than running."""

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch_checks import Function, assert_same, randn  # noqa: E402

F = torch.nn.functional
INF, NAN = float("inf"), float("nan")


def unary(x, odd):
    names = "exp expm1 sin cos tan atan sinh cosh tanh asinh erf floor ceil round trunc abs neg sign sigmoid frac exp2"
    yield from (getattr(torch, name)(x) for name in names.split())
    yield from (
        getattr(torch, name)(x.abs()) for name in ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"]
    )
    yield from (x.abs() ** p for p in (0, 2, 0.5, -0.5, -1, -2, 1.7))
    names = "relu relu6 silu mish hardswish hardsigmoid elu selu celu gelu softplus logsigmoid leaky_relu softshrink"
    yield from (getattr(F, name)(x * 3) for name in names.split())
    yield from (F.gelu(x, approximate="tanh"), F.prelu(x, x[0]), F.glu(x), 2**x, x.clamp(min=x[0]), x.clamp(1, -1))
    yield from (torch.fmax(odd[:, None], odd), torch.copysign(x[0, 0], odd[1:]), x.round(decimals=1))
    yield from (x.hypot(x[0]), odd.angle(), odd.signbit(), torch.ldexp(x * 1e-30, (x * 0 + 150).int()))
    yield from (odd.isnan(), odd.isinf(), odd.isfinite(), odd.sign(), odd.relu(), odd.nan_to_num(), odd.clamp(-1, 1))
    yield from (torch.atan2(odd[:, None], odd), torch.maximum(odd[:, None], odd), odd[:, None] >= odd, odd.bool())


def promotion(x, n, small, flags, half):
    yield from (n / 2, n + 0.5, n * True, small + 200, small + n, small * n[0, 0], half + x, half * x[0, 0], half * 1e5)
    yield from (n > 0.5, small == n, half == 0.1, flags + flags, flags * flags, flags + 1, ~flags, ~n, n.sqrt(), 3 - n)
    yield from (
        n // 3,
        n % -3,
        torch.fmod(n, 3),
        n.div(-2, rounding_mode="trunc"),
        x // 0.1,
        x % -0.7,
        7 % (n.abs() + 1),
    )
    yield from (n**2, 2 ** n.abs(), n & 5, n | n.flip(0), n ^ 3, n << 2, n >> 1, torch.add(n, n, alpha=3), n.floor())
    yield from (torch.where(flags, n, x), torch.where(flags, 1.5, n), torch.logical_and(x, n), torch.logical_not(x))
    yield from (x.masked_fill(flags, -INF), (x * 9).int(), x.bfloat16().float(), x.double() * 0.1, x.view(torch.int32))
    yield from (flags.sum(), small.sum(1), small.cumsum(0), n.mean(dtype=torch.float64), torch.cat([n, x]), half.sum(0))


def rearranging(x, images):
    yield from (
        x.permute(2, 0, 1).reshape(-1, 3),
        x[1, -1],
        x[:, 1:, ::2],
        x[:, -9:9],
        x[:, 2:1],
        x.mT,
        x[0].T,
        x[None],
    )
    yield from (
        *x.split(3, -1),
        *x.chunk(2, 1),
        *x.unbind(0),
        x[:1].squeeze(),
        x.squeeze(1),
        x[:, :1].expand(2, 2, 5, -1),
    )
    yield from (torch.stack([x, -x], -1), torch.cat([x, torch.empty(0), x], 1), x.repeat(2, 1, 2, 1), x.flip(0, -1))
    yield from (x.roll(2, 2), x.tril(-1), x.triu(1), x.diagonal(1, 2, 1), x.unfold(2, 2, 2), torch.diag_embed(x[0]))
    yield from (x.as_strided((3, 2), (2, 5), 1), F.pixel_shuffle(images, 2), F.unfold(images, 3, padding=1, stride=2))
    yield from (F.pad(images, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular"))
    yield from (F.pad(x, (-1, 2), value=3), F.pad(images, (3, -3, 1, 0), "reflect"), x.repeat_interleave(2, 1))
    y = x.clone()
    y[:, 1::2, 1:] *= 2
    y[1] = 7
    y.diagonal(1, 1, 2).add_(1)
    yield from (
        y,
        torch.arange(2, 9, 3),
        torch.arange(0, 1, 0.3),
        torch.linspace(-1, 1, 5),
        torch.eye(2, 3),
        x.new_ones(2),
    )


def indexing(x, i):
    yield from (x[i], x[:, i - 2], x[i, :, i[0]], x[:, i, i], x[i[:, :1], i[:1]], x.index_select(2, i[0]), x.take(i))
    yield from (x[0].gather(1, i), F.embedding(i, x[0]), F.one_hot(i, 3), x[x > 0], x[:, x[0] > 0], x.nonzero())
    yield from (
        x.index_put((i,), x[0], accumulate=True),
        x.index_put((x > 0,), x.new_tensor(2)),
        x.masked_select(x < 0),
    )
    yield from (
        x[0].scatter(1, i, 5.0),
        x[0].scatter_add(1, i, x[1]),
        x.index_add(1, i[0], x),
        x.masked_scatter(x > 0, -x),
    )
    yield from (x[0].scatter_reduce(0, i, x[1], how, include_self=False) for how in ("sum", "prod", "mean", "amax"))
    yield from (*x.topk(2), *x.topk(1, 1, largest=False), *x.sort(1, descending=True), *i.sort(stable=True))
    yield from (torch.repeat_interleave(i.flatten()), torch.searchsorted(x[0, 0].sort()[0], x), torch.isin(i, i[0, :1]))


def bags(table, i, offsets):
    yield from (F.embedding_bag(i, table, offsets, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max"))
    yield F.embedding_bag(i, table, offsets, mode="sum", per_sample_weights=table[0], include_last_offset=True)


def reductions(x):
    yield from (
        x.sum(),
        x.sum((0, -1), True),
        x.mean(1),
        x.prod(0),
        x.amax((1, 2)),
        x.min(),
        *x.max(1),
        *x.min(-1, True),
    )
    yield from (x.argmax(), x.argmin(keepdim=True), (x > 1).any(1), (x > -2).all(), x.var(1), x.std(correction=0))
    yield from (*torch.var_mean(x, (0, 2), keepdim=True), x.logsumexp(1), x.cumsum(1), x.cumprod(-1), x.logcumsumexp(0))
    yield from (x.norm(dim=1), x.norm(1), F.normalize(x), x.softmax(1), x.log_softmax(-1), x[0, 0, 0].sum(0))
    yield from (x @ x.mT, x @ x[0, 0], torch.addmm(x[0, 0, :3], x[0], x[1].T, beta=2, alpha=0.5), F.linear(x, x[0]))
    yield from (torch.einsum("bij,bik->jk", x, x), torch.cdist(x, x.flip(1), 1), F.cross_entropy(x[0], x[1].argmax(1)))
    yield from (F.pdist(x[0]), x[0, :, :3].addbmm(x, x.mT, alpha=2), F.bilinear(x[0], x[0, :, :3], x.mT, x[:, 0, 0]))
    yield from (F.layer_norm(x, (3, 4)), F.layer_norm(x, (4,), x[0, 0], x[0, 1]), F.rms_norm(x, (4,), x[0, 0]))
    yield from (F.group_norm(x.mT, 2, x[0, 0]), F.instance_norm(x), F.batch_norm(x, x[0, :, 0], x[1, :, 0].exp()))


def windows(x, w):
    yield from (F.conv2d(x, w, w[:, 0, 0, 0], 2, (1, 2), 1, 2), F.conv2d(x[0], w, None, 1, "same", 2, 2))
    yield from (F.conv1d(x[:, :2, 0], w[:, :, 0]), F.conv_transpose2d(x, w, None, 2, 1, 1, 2), F.max_pool1d(x[0], 2))
    yield from (*F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool2d(x[0], 2, dilation=2))
    yield from (F.avg_pool2d(x, 3, 2, 1, True, counted) for counted in (True, False))
    yield from (F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool3d(x, 2), F.fold(F.unfold(x, 2), (7, 6), 2))
    yield from (*F.adaptive_max_pool2d(x, (1, 2), return_indices=True), *F.adaptive_max_pool2d(x[0], (3, 4), True))
    yield from (F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (7, 2)))


def resampling(x, grid):
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        yield from (F.interpolate(x, (10, 3), mode=mode), F.interpolate(x, scale_factor=(2, 1.7), mode=mode))
    yield F.interpolate(x, (4, 9), mode="bilinear", align_corners=True)
    yield from (F.interpolate(x, (3, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic"))
    yield from (F.interpolate(x[0], scale_factor=3.0, mode="linear"), F.interpolate(x[0], 4))
    yield from (F.grid_sample(x, grid, "bilinear", padding, False) for padding in ("zeros", "border", "reflection"))


def attention(q, k):
    blind = torch.arange(5)[:, None] > torch.arange(6)  # the first row sees nothing
    yield from (
        F.scaled_dot_product_attention(q, k, -k, mask, enable_gqa=True) for mask in (None, blind, q[0, 0, :, :6])
    )
    yield F.scaled_dot_product_attention(q[:, :2], k, k, is_causal=True, scale=0.3)


WHOLE = torch.tensor([[3, -7, 0], [5, 2, -1]])
FAMILIES = {
    unary: [randn(3, 4), torch.tensor([NAN, INF, -INF, 0.0, -0.0, 2.0, -0.5])],
    promotion: [randn(2, 3), WHOLE, WHOLE.abs().byte() * 30, WHOLE > 0, randn(2, 3).half() / 9],
    rearranging: [randn(2, 3, 4), randn(1, 4, 5, 6)],
    indexing: [randn(3, 3, 4), torch.tensor([[2, 0, 0], [1, 2, 0]])],
    bags: [randn(4, 5), torch.tensor([3, 1, 0, 3, 2]), torch.tensor([0, 3, 3, 5])],
    reductions: [randn(2, 3, 4)],
    windows: [randn(2, 4, 7, 6), randn(4, 2, 3, 3)],
    resampling: [randn(1, 2, 7, 6), randn(1, 3, 4, 2)],
    attention: [randn(2, 4, 5, 8), randn(2, 2, 6, 8)],
}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_operators_match_eager_mode(family):
    module, inputs = Function(lambda *inputs: list(family(*inputs))), tuple(FAMILIES[family])
    assert_same(tw.compile(tw.from_torch(module, inputs))(*inputs), module(*inputs))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_are_loops(kind):
    torch.manual_seed(0)
    layer, x = getattr(torch.nn, kind)(3, 4, 2, batch_first=True, bidirectional=kind == "LSTM"), randn(2, 5, 3)
    model = tw.compile(tw.from_torch(layer, (x,)))
    assert_same(model(x), layer(x))
    assert "loop" in model.source("graph")


def test_unpooling_gives_each_repeated_index_a_gradient():
    def function(x):
        return F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1).square().sum()

    x = randn(2, 7)
    graph = tw.from_torch(Function(function), (x,))
    found = tw.compile(graph)(x), tw.compile(tw.grad(graph, wrt="inputs_0"))(x)
    assert_same(found, (function(x), torch.func.grad(function)(x)))


def test_an_embedding_refuses_an_index_out_of_range():
    model = tw.compile(tw.from_torch(torch.nn.Embedding(4, 2), (torch.tensor([0, 1]),)))
    for wrong in (-1, 4):
        with pytest.raises(tw.InputError, match="out of range"):
            model(np.array([0, wrong]))
