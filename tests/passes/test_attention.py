"""Attention by blocks of keys gives the values of the plain formula, in memory that is linear in the length."""

import random

import numpy as np
import pytest
from gpu import fuzz
from gpu.emulator import emulating
from reference import Interpreted, parse
from small_network import with_weights

import tilewright as tw
from tilewright import ops, te
from tilewright.api.model import prepare
from tilewright.driver.build import Build
from tilewright.ir.indexing import typical
from tilewright.ir.rewrite import substitute
from tilewright.runtime.gpu.runner import GpuRunner
from tilewright.runtime.runner import Runner
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs

SPELLED_OUT = "t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  {}  p = Softmax<axis=-1>(u)  y = MatMul(p, v)"
POSITIONS = """
    rows = Shape<start=2,end=3>(q)  columns = Shape<start=2,end=3>(k)  m_ = Squeeze(rows)  n_ = Squeeze(columns)
    i_ = Range(zero, m_, one)  j = Range(zero, n_, one)  i = Unsqueeze(i_, last)  behind = Sub(i, j)"""
CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 window = {70}, int64[1] last = {1}, float hidden = {-inf},
    float half = {0.5}, float lowest = {-3.4028235e38}>"""

# The heads of the queries and of the keys, any more inputs, and the nodes.
MODELS = {
    "plain": (2, 2, "", SPELLED_OUT.format("u = Mul(s, half)")),
    "causal": (2, 2, "", "y = Attention<is_causal=1>(q, k, v)"),
    "grouped and capped": (6, 2, "", "y = Attention<softcap=3.0>(q, k, v)"),
    "a fed mask": (2, 1, ", bool[{m},{n}] seen", "y = Attention(q, k, v, seen)"),
    "a sliding window": (
        *(1, 1, ""),
        POSITIONS
        + " near = Less(behind, window)  past = GreaterOrEqual(behind, zero)  seen = And(near, past)"
        + SPELLED_OUT.format("u = Where(seen, s, hidden)"),
    ),
    "a finite mask": (
        *(1, 1, ""),
        POSITIONS + " seen = Greater(behind, window) " + SPELLED_OUT.format("u = Where(seen, s, lowest)"),
    ),
}


def model_of(name, m="m", n="n"):
    heads, shared, more, nodes = MODELS[name]
    inputs = f"float[1,{heads},{m},16] q, float[1,{shared},{n},16] k, float[1,{shared},{n},24] v{more.format(m=m, n=n)}"
    return parse(f"({inputs}) => (float[] y) {CONSTANTS} {{ {nodes} }}", 23)


def feeds_for(name, m, n, seed=0):
    rng, (heads, shared, more, _) = np.random.default_rng(seed), MODELS[name]
    shapes = {"q": (1, heads, m, 16), "k": (1, shared, n, 16), "v": (1, shared, n, 24)}
    feeds = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    if more:
        feeds["seen"] = rng.random((m, n)) < np.linspace(0, 0.1, m)[:, None]  # the first query sees nothing
    return feeds


def build_of(model, target="cpu", **options):
    compiler, request = prepare(model, None, target, 2, None, False)
    return Build(compiler.program(request), compiler.target, **options)


def assert_agrees(runner, model, feeds):
    np.testing.assert_allclose(*runner.run(feeds), *Interpreted(model).run(feeds), atol=2e-5)


def memory_at(build, length):
    """The most bytes in any tensor, temporary or task's scratch memory, with every size at this length."""

    def at_length(size):
        return size if isinstance(size, int) else typical(substitute(size, dict.fromkeys(size.variables, length)))

    sizes = [at_length(t.size) * t.dtype.bytes for node in build.graph.nodes for t in node.outputs]
    for entry in build.library.entries:
        arguments = next(u for use in build.library.uses.values() for u in use.versions if u.entry is entry).arguments
        lowered = build.kernels[entry.name]
        needs = [buffer.size * buffer.dtype.bytes for buffer in lowered.temporaries]
        needs += [function.scratch.size for function in lowered.functions]
        sizes += [at_length(substitute(need, arguments)) for need in needs]
    return max(sizes)


@pytest.mark.parametrize("name", MODELS)
def test_dynamic_lengths(name):
    build = build_of(model := model_of(name))
    assert "combine=" in build.text("graph")
    assert memory_at(build, 1 << 16) < 20 * memory_at(build, 1 << 12)
    runner = Runner(build.executable())
    for m, n in [(1, 1), (1, 600), (3, 256), (37, 19), (330, 515), (600, 40)]:
        assert_agrees(runner, model, feeds_for(name, m, n))


@pytest.mark.parametrize("seed", range(6))
def test_fixed_lengths_with_any_knobs(seed):
    def scheduler(kernel, target):
        return default_schedule(kernel, target, Knobs(otherwise=rng.choice))

    rng, name = random.Random(seed), list(MODELS)[seed % len(MODELS)]
    m, n = rng.choice([1, 2, 90, 530]), rng.choice([513, 600, 768])
    build = build_of(model := model_of(name, m, n), scheduler=scheduler, debug=m < 100 and seed % 2 == 0)
    assert_agrees(Runner(build.executable()), model, feeds_for(name, m, n, seed))


@pytest.mark.parametrize("name", ["causal", "a sliding window"])
@pytest.mark.parametrize("length", ["n", 1024])
def test_hidden_blocks_are_never_read(name, length):
    feeds = feeds_for(name, 1024, 1024)
    wanted = Interpreted(model := model_of(name, length, length)).run(feeds)[0]
    feeds["v"][:, :, 768:] = np.nan  # which any weight would pass on, even a zero
    np.testing.assert_allclose(tw.compile(model).run(feeds)[0][:, :, :512], wanted[:, :, :512], atol=2e-5)


def test_a_stored_triangle_hides_blocks_too():
    inputs = ", ".join(f"float[1,1,768,16] {name}" for name in "qkv")
    model = parse(f"({inputs}) => (float[] y) {{ {SPELLED_OUT.format('u = Add(s, M)')} }}")
    model = with_weights(model, M=np.triu(np.full((768, 768), -np.inf, np.float32), 1))
    q = np.random.default_rng(0).standard_normal((1, 1, 768, 16), np.float32)
    (wanted,) = Interpreted(model).run({"q": q, "k": q, "v": q})
    got = tw.compile(model)(q, q, np.where(np.arange(768)[:, None] < 700, q, np.nan))
    np.testing.assert_allclose(got[:, :, :256], wanted[:, :, :256], atol=2e-5)


def test_what_is_not_finite_stays_in_its_rows():
    feeds = feeds_for("plain", 5, 600)
    feeds["q"][0, 0, 0, 0], feeds["q"][0, 0, 1, 0], feeds["q"][0, 0, 2] = np.nan, np.inf, 1e18
    feeds["v"][0, 1, 599, 3] = np.inf
    assert_agrees(tw.compile(model := model_of("plain")), model, feeds)


def test_weights_that_are_an_output_are_left_whole():
    model = parse(
        f"(float[1,1,m,16] q, float[1,1,n,16] k, float[1,1,n,24] v) => (float[] y, float[] p) {CONSTANTS} "
        f"{{ {MODELS['plain'][3]} }}"
    )
    assert "combine=" not in build_of(model).text("graph")


def test_one_query_is_shared_among_the_threads():
    (schedule,) = build_of(model_of("a finite mask", 1, 4096)).schedules.values()
    assert "rfactor" in str(schedule)
    assert "parallel" in str(schedule)


def test_grouped_heads_read_the_keys_where_they_lie():
    build = build_of(model_of("grouped and capped", 1, 4096))
    assert max(typical(tensor.size) for node in build.graph.nodes for tensor in node.outputs) == 6 * 24


def test_half_precision_and_a_gradient():
    q = te.placeholder((1, 2, "n", 16), "float16", name="q")
    data = np.random.default_rng(0).standard_normal((1, 2, 300, 16)).astype(np.float16)
    wide = te.placeholder(q.shape, name="q")
    half, single = (te.graph([x], [ops.attention(x, x, x, is_causal=True)]) for x in (q, wide))
    np.testing.assert_allclose(tw.compile(half)(data), tw.compile(single)(np.float32(data)), atol=4e-3)
    assert np.isfinite(tw.compile(tw.grad(single, wrt=["q"]))(np.float32(data))).all()


@pytest.mark.parametrize(("name", "card"), [("causal", 0), ("grouped and capped", 3), ("a fed mask", 6)])
def test_on_an_emulated_card(name, card):
    with emulating(fuzz.GPUS[card]):
        build = build_of(model := model_of(name), "cuda")
        assert memory_at(build, 1 << 16) < 20 * memory_at(build, 1 << 12)
        runner = GpuRunner(build.executable())
        for m, n in [(1, 70), (35, 150)]:
            assert_agrees(runner, model, feeds_for(name, m, n))


def test_on_each_api(target):
    model = model_of("a sliding window")
    assert_agrees(tw.compile(model, target=target), model, feeds_for("a sliding window", 200, 200))
