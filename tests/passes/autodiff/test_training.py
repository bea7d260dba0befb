"""Gradients at sizes that take the fast schedules, and the example that trains with them."""

import runpy

import numpy as np
import pytest
from paths import ROOT
from small_models import noise

import tilewright as tw
from tilewright import ops, te
from tilewright.codegen.host import output_reuse
from tilewright.driver.build import Build
from tilewright.ir.interpret import Interpreter
from tilewright.ir.reducer import SUM
from tilewright.passes import recompute
from tilewright.runtime.runner import Runner
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs

pytestmark = pytest.mark.long


def convolutions(x, a, b, c):
    y = ops.max_pool2d(ops.gelu(ops.conv2d(x, a, padding=1)), 3, 2, 1)
    return ops.add(ops.conv2d(y, b, stride=2, padding=1), ops.conv2d(y, c, stride=2))


def attention(x, a, b):
    hidden = ops.layer_norm(ops.gelu(ops.matmul(x, ops.transpose(a))))
    weights = ops.softmax(ops.divide(ops.matmul(hidden, ops.transpose(hidden, (0, 2, 1))), 256.0))
    return ops.matmul(ops.matmul(weights, hidden), b)


NETWORKS = {
    "convolutions": (convolutions, [(4, 20, 15, 18), (24, 20, 3, 3), (19, 24, 3, 3), (19, 24, 1, 1)]),
    "attention": (attention, [(3, 67, 50), (256, 50), (256, 21)]),
}


def problem(name, batch=None):
    """The gradient's graph, its feeds, and what the interpreter makes of them."""
    network, shapes = NETWORKS[name]
    feeds = {f"x{n}": noise(*shape) / (8 if n else 1) for n, shape in enumerate(shapes)}
    inputs = [te.placeholder(x.shape, name=key) for key, x in feeds.items()]
    inputs[0] = te.placeholder((batch or shapes[0][0], *shapes[0][1:]), name="x0")
    y = network(*inputs)
    graph = tw.grad(te.graph(inputs, [ops.multiply(y, y)]), wrt=list(feeds), value=True)
    return graph, feeds, Interpreter().run(graph._program.graph, list(feeds.values()))


def assert_close(outputs, wanted):
    for got, want in zip(outputs, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-4 * np.abs(want).max())


@pytest.mark.parametrize("batch", [None, "batch"])
@pytest.mark.parametrize("name", NETWORKS)
def test_with_every_cheap_value_computed_again(monkeypatch, name, batch):
    monkeypatch.setattr(recompute, "MIN_GAP", 2)
    monkeypatch.setattr(recompute, "MIN_ELEMENTS", 1)
    graph, feeds, wanted = problem(name, batch)
    assert_close(tw.compile(graph, threads=2).run(feeds), wanted)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NETWORKS)
def test_with_any_knobs(name, seed):
    graph, feeds, wanted = problem(name)
    rng = np.random.default_rng(seed)

    def knobs():
        return Knobs(otherwise=lambda options: options[rng.integers(len(options))])

    build = Build(graph._program, parse_target("cpu", 3), scheduler=lambda k, t: default_schedule(k, t, knobs()))
    assert_close(Runner(build.executable()).run(feeds), wanted)


def test_every_product_of_a_convolutions_gradient_is_in_register_tiles():
    build = Build(problem("convolutions")[0]._program, parse_target("haswell", 2))
    build.text("schedule")
    stages = [stage for schedule in build.schedules.values() for stage in schedule.stages]
    products = [stage for stage in stages if stage.compute.reducer is SUM and stage.compute.body.op == "mul"]
    assert len(products) >= 9
    assert all([loop.kind for loop in stage.loops[-2:]] == ["unrolled", "vector"] for stage in products)


def test_computing_again_saves_memory(monkeypatch):
    def arena():
        x = y = te.placeholder((256, 64), name="x")
        weights = [te.placeholder((64, 64), name=f"w{n}") for n in range(24)]
        for w in weights:
            y = ops.gelu(ops.matmul(y, w))
        graph = tw.grad(te.graph([x, *weights], [y]), wrt=[w.name for w in weights])
        return Build(graph._program, parse_target()).host.memory.arena_bytes

    less = arena()
    monkeypatch.setattr(recompute, "MIN_GAP", 10**6)
    assert less < 0.7 * arena()


def test_outputs_lend_their_memory_until_they_are_written(monkeypatch):
    graph, feeds, wanted = problem("attention")
    before = Build(graph._program, parse_target()).host.memory.arena_bytes
    monkeypatch.setattr(output_reuse, "MIN_BYTES", 1)
    monkeypatch.setattr(output_reuse, "MIN_LIFE", 1)
    build = Build(graph._program, parse_target())
    assert build.host.memory.arena_bytes < before
    assert_close(Runner(build.executable()).run(feeds), wanted)


def test_the_example_learns_digits():
    pytest.importorskip("sklearn")
    assert runpy.run_path(str(ROOT / "examples" / "digits.py"))["main"]() > 0.97
