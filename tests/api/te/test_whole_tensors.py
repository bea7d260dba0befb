"""Arithmetic and slices of whole tensors, constants, and the operators that follow PyTorch's arguments."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops, te

RNG = np.random.default_rng(0)
FLOATS, INTEGERS = RNG.standard_normal((3, 4, 5), np.float32), RNG.integers(-20, 20, (3, 4, 5), np.int32)
ROW = np.float32([1, 2, 3, 4, 5])


def compiled(function, *arrays):
    """The first axis of each input is dynamic."""
    inputs = [te.placeholder((f"n{n}", *x.shape[1:]), x.dtype, f"x{n}") for n, x in enumerate(arrays)]
    results = function(*inputs)
    return tw.compile(te.graph(inputs, results if isinstance(results, tuple | list) else [results]))(*arrays)


def test_arithmetic_is_numpys():
    def formulas(x, i):
        return [
            *((x * 2 + ROW) / x.shape[0], ROW - x**2, 1 / (1 + abs(-x)), x.shape[0] * x, x @ ROW, ROW[:4] @ x),
            *(i // 3, 7 % (i | 1), i << 2, i >> 1, ~i ^ (i & 5), (x > 0) & (i <= 3), x.astype("float16")),
        ]

    for got, wanted in zip(
        compiled(lambda x, i: formulas(x, i[: x.shape[0]]), FLOATS, INTEGERS), formulas(FLOATS, INTEGERS), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)


def test_slices_are_numpys():
    s = np.s_
    keys = [
        s[:, 1:-1],
        s[1:],
        s[::-1, ::2],
        s[-1, ...],
        s[..., None, 2],
        s[-2:9, :, 4:0:-3],
        s[5:],
        s[-9::-1],
        s[:-9:-2],
    ]
    results = compiled(lambda x: [x[key] for key in keys], FLOATS)
    for got, key in zip(results, keys, strict=True):
        np.testing.assert_array_equal(got, FLOATS[key], strict=True)


def test_a_constant_is_a_copy():
    array = ROW.astype(">f4")
    table = te.constant(array)
    array[:] = 0
    assert te.constant([0.5]).dtype == np.float32
    assert te.constant([1], "uint8").dtype == np.uint8
    np.testing.assert_array_equal(
        compiled(lambda x: te.compute(x.shape, lambda i: x[i] * table[4 - i]), ROW), ROW * ROW[::-1]
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x + np.ones(4), "one type"),
        (lambda x: x + np.ones(3, np.float32), "broadcast"),
        (lambda x: x[4, ...], "out of range"),
        (lambda x: x[:, :], "rank 1"),
        (lambda x: x[::0], "step"),
        (lambda x: x[0.5:], "whole number"),
        (lambda x: x << 1, "integers"),
        (lambda x: bool(x > 0), "ops.where"),
        (lambda x: te.constant(["a"]), "element type"),
        (lambda x: ops.map(lambda value: value + (x * 2)[0], x), "te.compute"),
        (lambda x: ops.take(x, x), "integers"),
        (lambda x: ops.take(x, None), "te tensors"),
        (lambda x: ops.scatter(x, 0, np.arange(4), x, reduce="mean"), "reduce must be one of"),
        (lambda x: ops.resize(x, [8], "area"), "mode must be one of"),
        (lambda x: ops.top_k(x, 5), "top 5 of 4"),
        (lambda x: ops.attention(x, x, x), "rank"),
        (lambda x: ops.einsum("i,j", x), "2 operands"),
    ],
)
def test_bad_operands(build, message):
    with pytest.raises(tw.ModelError, match=message):
        build(te.placeholder((4,), name="x"))


def test_the_operators_are_pytorchs():
    torch = pytest.importorskip("torch")
    nn = torch.nn.functional
    image, rows, places = (
        RNG.standard_normal((2, 4, 6, 5), np.float32),
        np.int64([1, 0, 1]),
        RNG.integers(0, 6, (2, 4, 3, 5)),
    )
    w, scale, mask = RNG.standard_normal((4, 2, 3, 2), np.float32), ROW[:4], RNG.random((6, 6)) < 0.7
    t, tw_, ts, tp = map(torch.from_numpy, (image, w, scale, places))
    pairs = [
        (
            lambda x: ops.conv(x[..., 0], w[..., 0], scale, 2, 1, groups=2),
            nn.conv1d(t[..., 0], tw_[..., 0], ts, 2, 1, groups=2),
        ),
        (lambda x: ops.conv_transpose(x, w, None, 2, (1, 0), 1), nn.conv_transpose2d(t, tw_, None, 2, (1, 0), 1)),
        (lambda x: ops.resize(x, (9, 4)), nn.interpolate(t, (9, 4))),
        (lambda x: ops.resize(x, (9, 4), "linear"), nn.interpolate(t, (9, 4), mode="bilinear")),
        (
            lambda x: ops.resize(x, (9, 4), "cubic", align_corners=True),
            nn.interpolate(t, (9, 4), mode="bicubic", align_corners=True),
        ),
        (lambda x: ops.rms_norm(x, ROW), nn.rms_norm(t, (5,), torch.from_numpy(ROW), 1e-5)),
        (lambda x: ops.group_norm(x, 2, scale, -scale), nn.group_norm(t, 2, ts, -ts)),
        (lambda x: ops.instance_norm(x, scale, -scale), nn.instance_norm(t, weight=ts, bias=-ts)),
        (lambda x: ops.batch_norm(x, -scale, scale * 2, scale, scale * 3), nn.batch_norm(t, -ts, ts * 2, ts, ts * 3)),
        (
            lambda x: ops.attention(x, x[:, :2], x[:, 2:], mask, scale=0.3),
            nn.scaled_dot_product_attention(t, t[:, :2], t[:, 2:], torch.from_numpy(mask), scale=0.3, enable_gqa=True),
        ),
        (lambda x: ops.einsum("nchw,ncgw->hg", x, x), torch.einsum("nchw,ncgw->hg", t, t)),
        (lambda x: ops.take(x, rows - 2, 2), t[:, :, rows - 2]),
        (lambda x: ops.gather(x, 2, places), t.gather(2, tp)),
        (
            lambda x: ops.scatter(x, 2, places, image[:, :, :3], reduce="max"),
            t.scatter_reduce(2, tp, t[:, :, :3], "amax"),
        ),
        (lambda x: ops.argmin(x, 1), t.argmin(1)),
        (lambda x: ops.cumprod(x, 2), t.cumprod(2)),
        (lambda x: ops.sort(x, 1)[1], t.argsort(1)),
        (lambda x: ops.min(x, (0, 2)) * ops.prod(x, (0, 2)), t.amin((0, 2)) * t.prod(2).prod(0)),
        (
            lambda x: ops.where(x > 0, ops.map(te.exp, x), ops.minimum(ops.maximum(x, -1), ROW)),
            torch.where(t > 0, t.exp(), t.clamp(-1)),
        ),
    ]
    results = compiled(lambda x: [ours(x) for ours, _ in pairs], image)
    for got, (_, wanted) in zip(results, pairs, strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-4, atol=1e-4, strict=True)
