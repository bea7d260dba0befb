"""Code for AMX gives the right values: on a stand-in as strict as Intel's manual, and on the processor if it has it."""

import ctypes
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from integer_products import codes
from matrix_cases import FloatCase, integer_cases, rounded
from microsoft_checks import floats, node_model
from reference import Interpreted, parse
from small_network import with_weights
from stand_ins import stand_in, tile_unit

import tilewright as tw
from tilewright import te
from tilewright.runtime import host

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="this is not an x86-64 machine")
PROCESSOR = "sapphirerapids"


def require_amx():
    if "amx-int8" not in host.host_extensions():
        pytest.skip("this processor lacks AMX")


@pytest.fixture(params=["stand-in", "processor"])
def compile_for_tiles(request, monkeypatch):
    def compile_model(source, *arguments, **options):
        model = tw.compile(source, *arguments, target=PROCESSOR, threads=2, **options)
        assert "tdpb" in model.source("loops")
        return model

    if request.param == "processor":
        require_amx()
        yield compile_model
        return
    stand_in(monkeypatch, PROCESSOR, always=True)
    yield compile_model
    unit = tile_unit()
    assert unit.take_fault() is None and unit.take_multiplications() > 0 and unit.threads_with_tiles() == 0


@pytest.mark.parametrize("seed", range(2))
def test_integers_are_exact(compile_for_tiles, seed):
    cases = integer_cases(seed)
    cases.check(compile_for_tiles(cases.model()).run(cases.feeds))


def test_integers_are_exact_for_any_number_of_rows(compile_for_tiles):
    rng = np.random.default_rng(0)
    w = codes(rng, np.int8, 200, 45)
    model = compile_for_tiles(with_weights(parse("(uint8[m,200] x) => (int32[] y) { y = MatMulInteger(x, w) }"), w=w))
    for rows in (0, 1, 15, 16, 17, 32, 33, 49, 300):
        x = codes(rng, np.uint8, rows, 200)
        np.testing.assert_array_equal(model(x), np.int32(x) @ np.int32(w))


@pytest.mark.parametrize(("seed", "is_dynamic"), [(0, False), (1, False), (2, True)])
def test_bfloat16_only_rounds_its_sums(compile_for_tiles, seed, is_dynamic):
    case = FloatCase(seed, is_dynamic)
    model = compile_for_tiles(case.model, precision="bf16")
    for feeds in (case.feeds() for _ in range(4 if is_dynamic else 1)):
        case.check(feeds, model.run(feeds))


@pytest.mark.parametrize(("length", "runs"), [(37, [37]), ("n", [1, 5, 33, 300])])
def test_attention(compile_for_tiles, length, runs):
    inputs = ", ".join(f"float[1,2,{length},24] {name}" for name in "qkv")
    source = parse(f"({inputs}) => (float[] y) {{ y = Attention<is_causal=1>(q, k, v) }}", 23)
    model, rng = compile_for_tiles(source, precision="bf16"), np.random.default_rng(0)
    assert model.source("schedule").count(".dot(") == 2
    for n in runs:
        feeds = {name: np.float32(rng.normal(size=(1, 2, n, 24))) for name in "qkv"}
        np.testing.assert_allclose(model.run(feeds)[0], Interpreted(source).run(feeds)[0], atol=0.03)


@pytest.mark.parametrize("rows", [40, "n"])
def test_four_bit_weights_meet_many_rows_as_bfloat16(compile_for_tiles, rows):
    nibbles, scales = np.random.default_rng(0).integers(0, 16, (83, 3, 32), np.uint8), floats(83, 3)
    inputs = [floats(1, 96), nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales.ravel()]
    source, _ = node_model("MatMulNBits", inputs, K=96, N=83, bits=4, block_size=32, accuracy_level=4)
    weights = ((np.float32(nibbles) - 8) * scales[..., None]).reshape(83, 96).T
    model = compile_for_tiles(source, {"x0": (rows, 96)})
    for x in map(floats, (40,) if rows == 40 else (1, 31, 32, 270), [96] * 4):
        want, error = (rounded(x) @ rounded(weights), 1e-5) if len(x) >= 32 else (x @ weights, 0.02)
        np.testing.assert_allclose(model(x), want, atol=error * abs(want).max())


def by_hand(rows, k_blocks=1):
    a, b, k = te.placeholder((70, 128), "int8", "a"), te.placeholder((128, 24), "int8", "b"), te.reduce_axis(128)
    c = te.compute((70, 24), lambda i, j: te.sum(te.cast(a[i, k], "int32") * te.cast(b[k, j], "int32"), axis=k))
    s = te.Schedule(te.graph([a, b], [c]))
    packed = s[c].cache_read(b)
    groups, members = packed.split(packed.axes[0], 4)
    packed.store_as(groups, packed.axes[1], members)
    (tiles, i), (outer, steps) = s[c].split(s[c].axes[0], rows), s[c].split(k, 32)
    blocks, outer = s[c].split(outer, nparts=k_blocks)
    s[c].reorder(*([blocks, tiles] if k_blocks > 1 else [tiles, blocks]), outer, i, steps, s[c].axes[1])
    s[c].unroll(i)
    s[c].tensorize(steps)
    s[c].vectorize(s[c].axes[1])
    return s


@pytest.mark.parametrize("k_blocks", [1, 2])
def test_a_schedule_by_hand(compile_for_tiles, k_blocks):
    s, rng = by_hand(rows=20, k_blocks=k_blocks), np.random.default_rng(0)
    a, b = codes(rng, np.int8, 70, 128), codes(rng, np.int8, 128, 24)
    np.testing.assert_array_equal(compile_for_tiles(s.graph, schedule=s)(a, b), np.int32(a) @ np.int32(b))


def test_too_large_a_tile_is_refused():
    s = by_hand(rows=48)
    with pytest.raises(tw.ScheduleError, match="3 x 2 tiles of sums and their operands need over 8 registers"):
        tw.compile(s.graph, schedule=s, target=PROCESSOR)


def test_threads_with_different_shapes_do_not_disturb_each_other(compile_for_tiles):
    cases = [integer_cases(seed, count=0) for seed in (3, 4)]
    models = [compile_for_tiles(case.model()) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: cases[n % 2].check(models[n % 2].run(cases[n % 2].feeds)), range(12)))


def test_every_read_can_be_checked():
    cases = integer_cases(5, count=1)
    cases.check(tw.compile(cases.model(), debug=True).run(cases.feeds))


def test_the_stand_in_faults_where_the_processor_would():
    unit = tile_unit()

    def configure(*shapes):
        configuration = np.zeros(64, np.uint8)
        configuration[0] = 1
        configuration[48:51], configuration[16:22:2] = zip(*shapes, strict=True)
        unit.ldtilecfg(ctypes.c_void_p(configuration.ctypes.data))

    def fault_of_product():
        unit.tdpbusd(0, 1, 2)
        return unit.take_fault()

    unit.set_permission(1)
    assert fault_of_product() == b"unconfigured tile"
    configure((16, 64), (16, 32), (16, 64))
    assert fault_of_product() == b"mismatched shapes"
    configure((17, 64), (16, 32), (8, 64))
    assert fault_of_product() == b"invalid shape"
    configure((16, 64), (16, 32), (8, 64))
    assert fault_of_product() is None and unit.take_multiplications() == 1
    unit.set_permission(0)
    assert fault_of_product() == b"no permission"
    unit.tilerelease()


def test_where_the_system_refuses_tiles_vectors_take_over(tmp_path):
    """Linux refuses them to a process that has a small stack for signals."""
    require_amx()
    w, path = np.int8(np.eye(64, 32) * 64), tmp_path / "both.twm"
    source = with_weights(parse("(uint8[32,64] x) => (int32[] y) { y = MatMulInteger(x, w) }"), w=w)
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    tw.compile(source).save(path, ["cascadelake", PROCESSOR])
    tw.compile(source).save(tmp_path / "tiles.twm")
    script = """
        import ctypes
        stack = ctypes.create_string_buffer(8192)
        assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
        import numpy as np, tilewright as tw
        model, x = tw.compile("model.onnx"), np.ones((32, 64), np.uint8)
        assert "vpdpbusd" in model.source("asm") and (model(x) == 64).all() and (tw.load("both.twm")(x) == 64).all()
        tw.load("tiles.twm")"""
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.endswith("lacks amx-int8\n"), done.stderr
    assert "amx-int8" in tw.load(path)._variants.usual.executable.extensions
