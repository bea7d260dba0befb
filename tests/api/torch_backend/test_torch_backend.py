"""`torch.compile(module, backend="tilewright")`."""

import copy
import sys
import warnings

import numpy as np
import pytest

import tilewright as tw
from tilewright.api import model as api_model

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch_checks import assert_same, randn  # noqa: E402

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Those that the backend compiles. Unless a test says otherwise, it must leave nothing to PyTorch."""
    found, original = [], api_model.compile
    monkeypatch.setattr(api_model, "compile", lambda *a, **k: found.append(original(*a, **k)) or found[-1])
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tilewright")
        yield found


def fast(module, **options):
    return torch.compile(module, backend="tilewright", fullgraph=True, **options)


def through_data(layer):
    layer.weight.data[1, 1] += 1


def by_optimiser(layer):
    layer.bias.grad = torch.ones(2)
    torch.optim.Adam([layer.bias], fused=True).step()


def by_other_memory(layer):
    layer.weight.data = randn(2, 3)


def through_numpy(layer):
    layer.bias.detach().numpy()[0] = 5


@pytest.mark.parametrize("change", [through_data, by_optimiser, by_other_memory, through_numpy])
@torch.no_grad()
def test_weights_are_compiled_in_until_they_change(models, change):
    layer, x = nn.Linear(3, 2), randn(4, 3)
    module = fast(layer)
    assert_same(module(x), layer(x))
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))  # a write, but no change
    assert_same(module(x), layer(x))
    assert [len(model.inputs) for model in models] == [1]
    for _ in range(3):
        change(layer)
        assert_same(module(x), layer(x))
    assert [len(model.inputs) for model in models] == [1, 3]


@torch.no_grad()
def test_a_change_is_seen_by_each_graph_that_shares_the_weight():
    layer, x = nn.Linear(3, 2), randn(4, 3)
    first, second = fast(lambda x: layer(x) + 1), fast(lambda x: layer(x) * 2)
    first(x)
    through_data(layer)
    assert_same([second(x), first(x)], [layer(x) * 2, layer(x) + 1])


@torch.no_grad()
def test_writes_through_numpy_are_noticed():
    layer, x, array = nn.Linear(3, 2), randn(4, 3), np.ones((2, 3), np.float32)
    layer.weight, lent = nn.Parameter(torch.from_numpy(array)), layer.bias.detach().numpy()
    module = fast(layer)
    for written in (np.zeros(1), array, lent):
        written += 1
        assert_same(module(x), layer(x))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which mapped pages have been written to")
@pytest.mark.parametrize("change", [through_data, by_other_memory, through_numpy])
@torch.no_grad()
def test_weights_mapped_from_a_file_are_compiled_in_until_they_change(models, tmp_path, change):
    layer, x = nn.Linear(3, 2), randn(4, 3)
    torch.save(layer.state_dict(), tmp_path / "weights.pth")
    layer.load_state_dict(torch.load(tmp_path / "weights.pth", mmap=True), assign=True)
    module = fast(layer)
    for _ in range(3):
        assert_same(module(x), layer(x))
    assert [len(model.inputs) for model in models] == [1]
    change(layer)
    assert_same(module(x), layer(x))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 1, 1)),
            *(nn.ConvTranspose2d(4, 4, 2, 2, groups=2), nn.GroupNorm(2, 4), nn.AvgPool2d(2), nn.Dropout(0.3)),
            *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d((2, 4)), nn.Flatten(2)),
        )
        self.words, self.norm, self.head = nn.Embedding(5, 8, padding_idx=0), nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x, ids):
        seen, asked = self.images(x)[:, None], self.words(ids)[:, None]
        found = F.scaled_dot_product_attention(asked, seen, seen)
        return F.cross_entropy(self.head(F.gelu(self.norm(found))).mean((1, 2)), ids[:, 0] % 3)


def test_training_follows_eager_mode(models):
    eager, inputs, results = Everything(), (randn(2, 3, 9, 8), torch.tensor([[1, 0, 4], [2, 2, 3]])), []
    for module in (fast(copy.deepcopy(eager)), eager):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            module(*inputs).backward()
            optimiser.step()
        results.append([*module.parameters(), *module.buffers(), *(p.grad for p in module.parameters())])
    assert_same(*results, 1e-4)
    assert len(models) == 2


def test_dynamic_sizes_compile_once(models):
    layer = nn.Conv1d(2, 3, 3, 2)

    def function(x, shift):
        return (layer(x).flatten(1) + shift).softmax(1)[:, 1:] * x.shape[2]

    module = fast(function, dynamic=True)
    for x, shift in ((randn(4, 2, 11), 5), (randn(7, 2, 16), 9)):
        found, expected = module(x, shift), function(x, shift)
        gradients = (torch.autograd.grad(y.square().mean(), layer.weight) for y in (found, expected))
        assert_same(found, expected)
        assert_same(*gradients, 1e-4)
    assert len(models) == 2


def test_an_unsupported_operator_stays_in_pytorch_with_one_warning(models):
    def function(x):
        y = torch.special.airy_ai(x.T * 2)
        return torch.special.airy_ai(y.T.view(-1) + 1) + x.flatten(), torch.fft.rfft(y).abs()

    module, x = fast(function), randn(3, 4)
    with pytest.warns(UserWarning, match="aten::special_airy_ai") as caught:
        found = module(x), module(-x)
    assert_same(found, (function(x), function(-x)))
    assert len([warning for warning in caught if "tilewright" in str(warning.message)]) == 1
    assert len(models) == 3


def test_control_flow_and_sizes_that_data_decides():
    def function(x):
        y = torch.cond(x.sum() > 0, torch.cos, lambda x: x.cumsum(0), (x,))
        return torch.special.airy_ai(y[y > 0.5]) * 2, (y.argmax().item() + 1) * x

    module, x = fast(function), randn(7).abs()
    with torch.inference_mode(), pytest.warns(UserWarning, match="support: aten::special_airy_ai$"):
        assert_same([module(x), module(-x)], [function(x), function(-x)])


def test_draws_inside_a_branch_and_solvers_stay_in_pytorch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.rand_like(x), torch.cos, (x,)), torch.linalg.inv(x) * 2

    x = randn(3, 3).abs()
    with torch.no_grad(), pytest.warns(UserWarning, match="aten::linalg_inv_ex"):
        torch.manual_seed(0)
        found = fast(function)(x)
    torch.manual_seed(0)
    assert_same(found, (x + torch.rand_like(x), x.inverse() * 2))


def test_views_strides_and_writes_are_those_of_eager_mode():
    def function(x, counter):
        counter += 1
        y = x.relu()
        return y, y[1, 2:], x[1].mT, x.bfloat16() * 2

    x, counter = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.zeros(())
    found, expected = fast(function)(x, counter), function(x, torch.zeros(()))
    assert counter == 1
    assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(found, expected, strict=True))
    found[0].zero_()
    assert not found[1].any() and found[2].data_ptr() == x[1].data_ptr()


def test_no_tensor_is_copied_and_the_threads_are_pytorchs(models, monkeypatch):
    calls, run = [], tw.Model.run
    monkeypatch.setattr(tw.Model, "run", lambda model, feeds: calls.append((feeds, run(model, feeds))) or calls[-1][1])
    x = randn(5, 3).T
    y = fast(lambda x: x + 1)(x)
    ((feeds, (result,)),) = calls
    (fed,) = feeds.values()
    assert fed.flags.c_contiguous and (fed.ctypes.data, result.ctypes.data) == (x.data_ptr(), y.data_ptr())
    threads = models[0]._variants.origin()[0].threads
    assert (threads.kind, threads.count) == ("openmp", torch.get_num_threads())
