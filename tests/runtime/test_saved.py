"""`save` and `load`."""

import mmap
import os
import platform
import struct
import subprocess
import sys

import numpy as np
import pytest
from compiled_graphs import RUNNABLE
from paths import TESTS
from reference import parse
from small_network import PIXELS, WEIGHTS, assert_dense, dense

import tilewright as tw
from tilewright import te
from tilewright.driver.build import Build
from tilewright.runtime import host, saved
from tilewright.target import AVX2, NEON, SSE2, SSE4

FOREIGN = "haswell" if NEON in RUNNABLE else "neoverse-n1"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="this is not Linux")
on_x86 = pytest.mark.skipif(AVX2 not in RUNNABLE, reason="this processor lacks AVX2")


@pytest.fixture
def path(tmp_path):
    tw.compile(dense(), threads=2).save(tmp_path / "dense.twm")
    return tmp_path / "dense.twm"


def test_loading_compiles_nothing(path, monkeypatch):
    monkeypatch.delattr(Build, "__init__")
    model = tw.load(path)
    assert [(value.name, value.shape) for value in model.inputs + model.outputs] == [
        ("pixels", ("rows", 256)),
        ("y", ("rows", 256)),
    ]
    for x in (PIXELS, PIXELS[:1], PIXELS[:0]):
        assert_dense(model(x), x)
    assert [kernel.nodes for kernel in model.profile({"pixels": PIXELS})] == [("projection",)]
    with pytest.raises(tw.InputError, match="'pixels' has a size of 255"):
        model(PIXELS[:, 1:])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_it_runs_on_any_number_of_threads(path, threads):
    assert_dense(tw.load(path, threads=threads)(PIXELS))


def test_by_default_it_takes_no_more_threads_than_it_was_compiled_for(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    tw.compile(dense(), threads=1).save(path := tmp_path / "m.twm")
    assert tw.load(path)._variants.threads.count == 1
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    assert tw.load(path)._variants.threads.count == 3


def test_damage_anywhere_is_refused(tmp_path):
    tw.compile(parse("(float[4] x) => (float[4] y) <float[4] w = {1,2,3,4}> { y = Mul(x, w) }")).save(
        path := tmp_path / "m.twm"
    )
    whole = path.read_bytes()
    for at in [*range(40), *range(40, len(whole), 61), *range(len(whole) - 20, len(whole))]:
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole + b"\n"):
            path.write_bytes(content)
            with pytest.raises(tw.ModelError, match=r"m\.twm"):
                tw.load(path)
    path.write_bytes(whole[:12] + struct.pack("<I", saved.VERSION + 1) + whole[16:])
    with pytest.raises(tw.ModelError, match=f"version {saved.VERSION + 1}.*upgrade"):
        tw.load(path)


def test_a_file_of_the_other_kind_is_named_as_such(path, tmp_path):
    (tmp_path / "m.onnx").write_bytes(dense().SerializeToString())
    for wrong, message in [
        ("m.onnx", "ONNX file is for `compile`"),
        ("absent.twm", "No such file"),
        (".", "cannot read"),
    ]:
        with pytest.raises(tw.ModelError, match=message):
            tw.load(tmp_path / wrong)
    with pytest.raises(tw.ModelError, match=r"a saved model.*`load`"):
        tw.compile(path)
    with pytest.raises(tw.InputError, match="a path is expected"):
        tw.load(path.read_bytes())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before, model = path.read_bytes(), tw.compile(dense(), threads=1)
    for wrong, message in [(path.parent, "folder"), (path.parent / "absent" / "m.twm", "No such file")]:
        with pytest.raises(tw.InputError, match=message):
            model.save(wrong)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tw.InputError, match="No space left"):
        model.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@on_linux
def test_a_mapped_model_outlives_a_save_over_its_file(path):
    before, model = path.read_bytes(), tw.load(path, mmap=True)
    model.save(path)
    assert path.read_bytes() == before
    tw.compile(parse("(float[1] x) => (float[1] y) { y = Neg(x) }")).save(path)
    assert_dense(model(PIXELS))


def test_code_for_another_processor_is_refused_by_name(tmp_path):
    tw.compile(dense(), target=FOREIGN).save(path := tmp_path / "m.twm")
    with pytest.raises(tw.ResourceError, match=rf"m\.twm does not run here: its code for {FOREIGN}"):
        tw.load(path)


@on_x86
def test_the_widest_variant_that_runs_is_picked(tmp_path, monkeypatch):
    tw.compile(dense(), {"pixels": (64, 256)}).save(
        path := tmp_path / "m.twm", [FOREIGN, "nehalem", "haswell", "x86-64"]
    )
    for isa in (AVX2, SSE4, SSE2):
        monkeypatch.setattr(host, "host_features", lambda isa=isa: frozenset(isa.features))
        model = tw.load(path)
        assert model._variants.usual.executable.instruction_set == isa.name
        assert_dense(model(PIXELS))
    assert path.stat().st_size < 4 * WEIGHTS.nbytes  # the two for SSE pack alike


@pytest.mark.parametrize("targets", ["haswell", [], ["pentium9"]])
def test_wrong_targets(targets, tmp_path):
    with pytest.raises(tw.InputError, match="target"):
        tw.compile(dense()).save(tmp_path / "m.twm", targets)


def test_what_needs_the_source_says_so(path, tmp_path):
    model = tw.load(path)
    for use in (model.source, lambda: model.export(tmp_path), lambda: model.save(path, ["haswell"])):
        with pytest.raises(tw.UnsupportedError, match="only machine code"):
            use()
    unranked = tw.compile(parse("(float[2,3] x, int64[n] axes) => (float[] y) { y = ReduceSum<keepdims=0>(x, axes) }"))
    with pytest.raises(tw.UnsupportedError, match="axes"):
        unranked.save(path)


def test_a_schedule_by_hand_is_saved(tmp_path):
    x = te.placeholder(("n", 8), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] * 2)
    s = te.Schedule(graph := te.graph([x], [y]))
    s[y].vectorize(s[y].axes[1])
    tw.compile(graph, schedule=s).save(tmp_path / "m.twm", [FOREIGN, "cpu"])
    assert (tw.load(tmp_path / "m.twm")(PIXELS[:, :8]) == 2 * PIXELS[:, :8]).all()


MANY_LOADS = """
import gc, os, pathlib, sys
import numpy as np, tilewright as tw

def after(loads):
    for _ in range(loads):
        tw.load(sys.argv[1])(np.load(sys.argv[2]))
    gc.collect()
    resident = int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/fd")), len(pathlib.Path("/proc/self/maps").read_text().splitlines())

before = after(100)
print(*np.subtract(after(1000), before))
"""


@on_linux
def test_memory_is_flat_over_a_thousand_loads(path):
    """In a new process, as the holes that other tests leave in the heap would become resident."""
    np.save(feed := path.with_suffix(".npy"), PIXELS[:2])
    output = subprocess.check_output([sys.executable, "-c", MANY_LOADS, path, feed], text=True)
    memory, files, mappings = map(int, output.split())
    assert memory < 2 << 20 and files <= 0 and mappings < 20


# samples/model-v1.twm is this model as a release saved it, for x86-64 and AArch64 Linux. It uses every service of the
# runtime, and every function that code can call for work on text. Never write it again.
FROZEN = """(float[n,64] x, int64 times, int64[1] row, string[2] words, uint8[b] file)
    => (float[n,64] y, float[1,64] picked, string[2] doubled, bool[2] matches, string[2,m] parts, int64[2] counts,
        string[k] upper, float[1] number, string[u] sorted, uint8[h,w,3] image)
    <bool yes = {1}, float[1] scale = {2}> {
    y = Loop(times, yes, x) <body = step (int64 i, bool go, float[n,64] a) => (bool on, float[n,64] b)
        { on = Identity(go)  b = Mul(a, scale) }>
    picked = Gather(y, row)
    doubled = StringConcat(words, words)
    matches = RegexFullMatch<pattern="a.*">(words)
    parts, counts = StringSplit(words)
    upper = StringNormalizer<case_change_action="UPPER">(words)
    text = Cast<to=8>(row)
    number = Cast<to=1>(text)
    sorted = Unique(words)
    image = ImageDecoder(file)
}"""


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"), reason="no code for it")
def test_a_file_of_version_1_still_runs():
    pytest.importorskip("PIL")
    model, x = tw.load(TESTS / "samples" / "model-v1.twm", threads=2), PIXELS[:, :64]
    feeds = {"x": x, "times": np.array(3), "row": np.array([5]), "words": np.array(["a b", "c"], object)}
    feeds["file"] = np.frombuffer(b"P6 1 1 255\nabc", np.uint8)
    for got, want in zip(model.run(feeds), tw.compile(parse(FROZEN, 21)).run(feeds), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert (model.run(feeds)[0] == 8 * x).all()
    with pytest.raises(tw.InputError, match="Gather"):
        model.run(feeds | {"row": np.array([64])})


@on_linux
def test_the_objects_of_a_model_may_land_far_apart(path):
    """Each round leaves a gap that may suit one object and not the other, beside a mapping of over 2 GB."""
    kept = []
    for pages in range(1, 12):
        kept += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(1000)]
        with mmap.mmap(-1, pages * mmap.PAGESIZE):
            kept += [mmap.mmap(-1, 3 << 30, prot=0), *(mmap.mmap(-1, mmap.PAGESIZE) for _ in range(600))]
        kept.append(model := tw.load(path))
        assert_dense(model(PIXELS))
