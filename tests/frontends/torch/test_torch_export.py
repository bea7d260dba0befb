"""`from_torch`: names, symbolic sizes, control flow, and what it refuses."""

import collections
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch_checks import Function, assert_same, randn  # noqa: E402

nn, Dim = torch.nn, torch.export.Dim


def compiled(function, *inputs, dynamic=None):
    return tw.compile(tw.from_torch(Function(function), inputs, dynamic_shapes=dynamic and (dynamic,)))


def test_inputs_outputs_and_sizes_keep_their_names():
    result = collections.namedtuple("result", ["total", "nothing", "parts"])

    class Nested(nn.Module):
        def forward(self, pair, doubled, *, extra):
            total = pair[0] + pair[1] * (2 if doubled else 1)
            return result(total, None, {"shifted": total + extra["shift"], "rows": total.shape[0]})

    batch, x = Dim("batch"), randn(3, 2)
    dynamic = {"pair": [{0: batch}, {0: batch}], "doubled": None, "extra": {"shift": None}}
    graph = tw.from_torch(Nested(), ([x, -x], True), {"extra": {"shift": x[0] + 1}}, dynamic_shapes=dynamic)
    shapes = {value.name: value.shape for value in graph.inputs}
    assert shapes == {"pair_0": ("batch", 2), "pair_1": ("batch", 2), "extra_shift": (2,)}
    assert [value.name for value in graph.outputs] == ["total", "parts_shifted", "parts_rows"]
    y = randn(1, 2)
    assert_same(tw.compile(graph)(y, y, y[0]), [3 * y, 4 * y, np.int64(1)])


def test_weights_are_named_copied_and_differentiable():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1)), randn(4, 3)
    graph = tw.from_torch(module, (x,))
    assert set(graph.weights) == set(module.state_dict())
    expected = torch.autograd.grad(module(x).sum(), module[0].weight)
    module[2].weight.data.zero_()
    assert_same(tw.compile(tw.grad(graph, wrt="0.weight"))(x), expected)


def test_sizes_are_arithmetic():
    def function(x, y):
        n = x.shape[2]
        rows = x.flatten(1)
        grown = nn.functional.interpolate(x, scale_factor=2.0, mode="linear")
        return rows / n**0.5, grown, torch.cat([x, x], 2) + y, x[..., -1], torch.arange(n) % (n - 1)

    n = Dim("n", min=3, max=50)
    model = compiled(function, randn(2, 2, 6), randn(12), dynamic=({0: Dim.DYNAMIC, 2: n}, {0: 2 * n}))
    for inputs in ((randn(3, 2, 9), randn(18)), (randn(1, 2, 4), randn(8))):
        assert_same(model(*inputs), function(*inputs))
    with pytest.raises(tw.InputError, match="axis 0 of 'inputs_1' must be 8, but is 9"):
        model(randn(1, 2, 4), randn(9))
    with pytest.raises(tw.InputError, match="n of at most 50, but it is 51"):
        model(randn(1, 2, 51), randn(102))


def test_a_size_that_would_have_taken_another_path_is_refused():
    model = compiled(lambda x: x + 1 if x.shape[0] % 3 == 1 else x - 1, randn(4), dynamic=({0: Dim.DYNAMIC},))
    assert_same(model(randn(7)), randn(7) + 1)
    with pytest.raises(tw.InputError, match="traced for inputs with"):
        model(randn(6))


def test_sizes_that_data_decides():
    def function(x, count, extra):
        n = count.item()
        torch._check(n >= 0)
        return x[x > 0].sum() + torch.ones(n), x[n], torch.zeros(extra)

    model = compiled(function, randn(5), torch.tensor(2), 4, dynamic=(None, None, Dim.DYNAMIC))
    for n in (0, 3):
        assert_same(model(-randn(5), n, n + 2), function(-randn(5), torch.tensor(n), n + 2))
    with pytest.raises(tw.InputError):
        model(randn(5), 5, 2)


def test_a_branch_within_a_loop():
    def function(x, limit):
        def step(count, x):
            return count + 1, torch.cond(x.sum() > 3, lambda x: x * 1.5, lambda x: x + limit / 9, (x,))

        return torch.while_loop(lambda count, x: x.sum() < limit, step, (0, x))

    model = compiled(function, randn(3), torch.tensor(9.0), dynamic=({0: Dim.DYNAMIC}, None))
    assert_same(model(np.zeros(2, np.float32), 9), [np.int64(4), np.full(2, 4.5, np.float32)])
    assert_same(model(np.full(4, 5, np.float32), 9), [np.int64(0), np.full(4, 5, np.float32)])


def test_branches_of_different_sizes_and_a_scan():
    from torch._higher_order_ops import scan

    def function(x):
        chosen = torch.cond(x[0, 0] > 0, lambda x: x[1:] * 2, lambda x: x.repeat(2, 1), (x,))
        return chosen + 1, scan(lambda total, row: (total + row, total * row), torch.zeros(2), x)[1]

    model, x = compiled(function, randn(3, 2)), randn(3, 2).abs()
    assert_same(model(x), [x[1:] * 2 + 1, (x.cumsum(0) - x) * x])
    assert_same(model(-x)[0], 1 - x.repeat(2, 1))


def test_bfloat16_weights():
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 3).bfloat16(), randn(2, 8)
    module = nn.Sequential(Function(torch.Tensor.bfloat16), layer, Function(torch.Tensor.float))
    assert_same(tw.compile(tw.from_torch(module, (x,)))(x), module(x), 1e-2)


def test_every_missing_operator_is_named():
    def function(x):
        return torch.cond(x.sum() > 0, torch.special.bessel_y0, torch.sin, (torch.special.airy_ai(x),))

    with pytest.raises(tw.UnsupportedError, match=r"aten::special_airy_ai.*aten::special_bessel_y0"):
        tw.from_torch(Function(function), (randn(3),))


def test_written_buffers_are_state_from_their_stored_values():
    module = nn.BatchNorm1d(2)
    model = tw.compile(tw.from_torch(module, (randn(3, 2),)))
    assert len(model.inputs) == len(model.outputs) == 1
    state = model.new_state()
    assert state["running_var"].tolist() == [1, 1]
    for x in randn(3, 3, 2):
        np.testing.assert_allclose(model(x, state=state), module(x).detach(), atol=1e-5)
    for name, buffer in module.named_buffers():
        np.testing.assert_allclose(state[name], buffer, atol=1e-6)
    with pytest.raises(tw.InputError, match=r"'running_mean'.*new_state"):
        model(x)


def test_a_written_argument_is_refused_by_name():
    with pytest.raises(tw.UnsupportedError, match="changes 'inputs_0' in place"):
        tw.from_torch(Function(lambda x: x.add_(1) * 2), (randn(3),))


def test_wrong_arguments_are_explained():
    for arguments, message in (([nn.ReLU()], "example"), ([nn.ReLU(), randn(2)], r"\(x,\)"), ([{}], "not dict")):
        with pytest.raises(tw.InputError, match=message):
            tw.from_torch(*arguments)
    with pytest.raises(tw.ModelError, match="cannot trace Linear"):
        tw.from_torch(nn.Linear(3, 2), (randn(4),))


def test_pytorch_is_optional():
    code = "import sys; sys.modules['torch'] = None; import tilewright; tilewright.from_torch(None)"
    message = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ResourceError" in message and "tilewright[torch]" in message


def test_a_check_of_the_data_is_made_on_each_call():
    def function(x):
        torch._check_tensor_all(x > 0)
        return x.log()

    x = randn(2, 3).exp()
    model = compiled(function, x)
    assert_same(model(x), x.log())
    with pytest.raises(tw.InputError, match="assertion failed"):
        model(x - x.median())


def test_a_module_that_runs_only_without_gradients():
    class Head(nn.Linear):
        def forward(self, x):
            boxes, scores = super().forward(x).split(2, 1)
            return boxes.mul_(2), scores

    module, x = Head(3, 4), randn(2, 3)
    model = tw.compile(tw.from_torch(module, (x,)))
    with torch.no_grad():
        assert_same(model(x), module(x))
