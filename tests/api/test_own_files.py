"""A model keeps the weights that it was compiled with, and nothing that it writes harms another file."""

import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from reference import parse
from small_network import PIXELS, WEIGHTS, assert_dense, dense, saved_with_external_data, with_weights

import tilewright as tw
from tilewright.driver.build import Build
from tilewright.driver.precision import several_feeds
from tilewright.frontends.onnx.contents import InFile
from tilewright.frontends.onnx.external import ExternalFiles
from tilewright.runtime import files

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="this is not Linux")
WITH_DEFAULT = "(float[rows,256] x, float gain) => (float[rows,256] y) { t = MatMul(x, w)  y = Mul(t, gain) }"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 64\n"


@pytest.fixture
def path(tmp_path):
    return saved_with_external_data(dense(), tmp_path / "model.onnx")


@pytest.fixture
def weights(path):
    return path.with_name("weights.bin")


def with_entries(path, **entries):
    """Rewrites where the first weight lies. None removes an entry."""
    model = onnx.load(path, load_external_data=False)
    tensor = model.graph.initializer[0]
    merged = {entry.key: entry.value for entry in tensor.external_data} | entries
    del tensor.external_data[:]
    for key, value in merged.items():
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


def test_weights_replaced_during_a_compile_stay_out_of_the_cache(path, weights, monkeypatch):
    build, others = Build.without_weights, (-WEIGHTS).tobytes()
    with monkeypatch.context() as patched:
        patched.setattr(Build, "without_weights", lambda self: weights.write_bytes(others) and build(self))
        assert_dense(tw.compile(path)(PIXELS))
    assert_dense(tw.compile(path)(PIXELS), weights=-WEIGHTS)


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_model_that_is_cut_short_while_it_is_read_is_refused(tmp_path, monkeypatch, kept):
    onnx.save(dense(), path := tmp_path / "whole.onnx")
    array = InFile.array
    monkeypatch.setattr(InFile, "array", lambda *arguments: os.truncate(path, kept) or array(*arguments))
    with pytest.raises(tw.ModelError, match="has changed"):
        tw.compile(path)


def test_tensors_of_two_versions_are_not_mixed(tmp_path, monkeypatch):
    model = parse("(float[256,256] x) => (float[256,256] y) { t = Add(x, a)  y = Mul(t, b) }")
    path = saved_with_external_data(with_weights(model, a=WEIGHTS, b=WEIGHTS), tmp_path / "model.onnx")
    read = ExternalFiles.read

    def read_and_deploy(self, *arguments):
        data = read(self, *arguments)
        (newer := tmp_path / "newer").write_bytes(2 * (-WEIGHTS).tobytes())
        newer.replace(tmp_path / "weights.bin")
        return data

    monkeypatch.setattr(ExternalFiles, "read", read_and_deploy)
    with pytest.raises(tw.ModelError, match="changed while it was being read"):
        tw.compile(path)


@pytest.mark.parametrize("is_hit", [False, True])
def test_changed_external_data_never_reaches_a_compiled_model(tmp_path, is_hit):
    source = with_weights(parse(WITH_DEFAULT), w=WEIGHTS, gain=np.float32(1))
    path = saved_with_external_data(source, tmp_path / "model.onnx")
    for _ in range(1 + is_hit):
        model = tw.compile(path, precision="bf16")
    before = model(PIXELS)
    (tmp_path / "weights.bin").write_bytes((-WEIGHTS).tobytes())
    tw.compile(path, precision="bf16")(PIXELS, gain=np.float32(2))  # so that the cache has a variant of the new ones
    for use in (
        lambda: model(PIXELS, gain=np.float32(2)),
        lambda: model.save(tmp_path / "m.twm", ["x86-64"]),
        lambda: model.export(tmp_path / "out"),
        lambda: model.accuracy({"x": PIXELS}),
        model.source,
    ):
        with pytest.raises(tw.ModelError, match=r"weights\.bin.*has changed"):
            use()
    model.save(tmp_path / "m.twm")
    np.testing.assert_array_equal(tw.load(tmp_path / "m.twm")(PIXELS), before)


def test_weights_of_a_branch_that_only_a_variant_takes_are_watched_too(tmp_path):
    source = parse("""(float[256,256] x, bool add) => (float[256,256] y) <bool add = {0}> {
        y = If(add) <then_branch = a () => (float[256,256] s) { s = Add(x, w) },
                     else_branch = b () => (float[256,256] n) { n = Neg(x) }> }""")
    source.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    model = tw.compile(saved_with_external_data(source, tmp_path / "model.onnx"))
    (tmp_path / "weights.bin").write_bytes((-WEIGHTS).tobytes())
    with pytest.raises(tw.ModelError, match="has changed"):
        model(WEIGHTS, add=np.bool_(True))


def test_a_model_that_waits_for_its_feeds_needs_no_files(tmp_path):
    source = with_weights(parse("(float[] x) => (float[] y) { y = MatMul(x, w) }"), w=WEIGHTS)
    model = tw.compile(saved_with_external_data(source, tmp_path / "gone" / "model.onnx"))
    shutil.rmtree(tmp_path / "gone")
    assert_dense(model(PIXELS))


@pytest.mark.parametrize(
    ("entries", "content", "message"),
    [
        ({"length": 2 * WEIGHTS.nbytes}, WEIGHTS.astype(np.float64).tobytes(), "where its shape needs"),
        ({"length": WEIGHTS.nbytes // 2}, WEIGHTS.tobytes(), "where its shape needs"),
        ({"length": None, "offset": None}, WEIGHTS.astype(np.float64).tobytes(), "where its shape needs"),
        ({"offset": -4}, WEIGHTS.tobytes(), "cut short"),
        ({"length": "many"}, WEIGHTS.tobytes(), "damaged"),
        ({}, LFS_POINTER, "git lfs pull"),
        ({}, b"<!DOCTYPE html>".ljust(WEIGHTS.nbytes), "web page"),
    ],
    ids=["longer", "shorter", "longer file", "negative offset", "no number", "LFS", "HTML"],
)
def test_wrong_external_data_is_refused(path, weights, entries, content, message):
    weights.write_bytes(content)
    with pytest.raises(tw.ModelError, match=message):
        tw.compile(with_entries(path, **entries))


@pytest.mark.parametrize("length", [None, 0])
def test_the_length_may_be_left_out(path, weights, length):
    weights.write_bytes(b"abc" + WEIGHTS.tobytes() + b"more")
    assert_dense(tw.compile(with_entries(path, offset=3, length=length))(PIXELS))


def in_hub_cache(cache, file, digest, is_shared):
    """Moves a file into a Hugging Face cache, and returns its name in the snapshot."""
    blob, name = cache / "models--a--b/blobs" / digest, cache / "models--a--b/snapshots/0123/onnx" / file.name
    real = cache / "blobs" / digest[:2] / digest if is_shared else blob
    for place in (blob, name, real):
        place.parent.mkdir(parents=True, exist_ok=True)
    file.rename(real)
    if is_shared:
        blob.symlink_to(os.path.relpath(real, blob.parent))
    name.symlink_to(os.path.relpath(blob, name.parent))
    return name


@pytest.mark.parametrize(("model_is_shared", "data_is_shared"), [(True, True), (True, False), (False, True)])
def test_a_hugging_face_cache_with_shared_blobs(path, weights, tmp_path, model_is_shared, data_is_shared):
    in_hub_cache(tmp_path / "hub", weights, "b" * 64, data_is_shared)
    assert_dense(tw.compile(in_hub_cache(tmp_path / "hub", path, "a" * 64, model_is_shared))(PIXELS))


@pytest.mark.parametrize("link", ["models--a--b/blobs/", "blobs/bb/"])
def test_links_that_leave_a_hugging_face_cache_are_refused(path, weights, tmp_path, link):
    shutil.copy(weights, private := tmp_path / "private")
    in_hub_cache(tmp_path / "hub", weights, "b" * 64, is_shared=True)
    (hop := tmp_path / "hub" / link / ("b" * 64)).unlink()
    hop.symlink_to(private)
    with pytest.raises(tw.ModelError, match="lies outside"):
        tw.compile(in_hub_cache(tmp_path / "hub", path, "a" * 64, is_shared=True))


@on_linux
def test_a_loaded_model_owns_its_memory_unless_it_is_mapped(tmp_path):
    tw.compile(dense()).save(path := tmp_path / "m.twm")
    open_files = len(os.listdir("/proc/self/fd"))
    model = tw.load(path)
    assert len(os.listdir("/proc/self/fd")) <= open_files and str(path) not in Path("/proc/self/maps").read_text()
    mapped = tw.load(path, mmap=True)
    assert str(path) in Path("/proc/self/maps").read_text()
    assert_dense(mapped(PIXELS))
    path.write_bytes(b"")
    assert_dense(model(PIXELS))


def test_a_graphs_weights_cannot_be_assigned():
    graph = tw.from_onnx(dense())
    with pytest.raises(tw.InputError, match="call the graph on placeholders"):
        graph.weights["w"] = -WEIGHTS
    with pytest.raises(tw.InputError, match="cannot be changed"):
        graph.weights.update(w=-WEIGHTS)
    x, w = tw.te.placeholder(PIXELS.shape, name="x"), tw.te.placeholder(WEIGHTS.shape, name="w")
    feeds = graph.weights | {"w": -WEIGHTS, "x": PIXELS}
    assert_dense(tw.compile(tw.te.graph([x, w], [graph(x, w=w)]))(**feeds), weights=-WEIGHTS)


def test_calibration_feeds_are_copied_in_depth():
    rows, item = [[1.0, 2.0]], np.ones(2)
    (kept,) = several_feeds({"rows": rows, "sequence": [item]}, "calibration")
    rows[0][0] = item[0] = 9
    assert kept["rows"] == [[1, 2]] and kept["sequence"][0].tolist() == [1, 1]


def test_saving_replaces_none_of_the_models_files(tmp_path):
    path = tmp_path / "model.twm"  # so that no name gives a file away
    onnx.save(dense(), path, save_as_external_data=True, location="weights.twm")
    (tmp_path / "link.twm").symlink_to("weights.twm")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for model in (tw.compile(path), tw.compile(path)):  # the second is from the cache
        for file in before:
            with pytest.raises(tw.InputError, match="would overwrite"):
                model.save(file)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_saving_replaces_no_file_that_a_graph_came_from(path, weights):
    model = tw.compile(tw.from_onnx(path).simplify())
    for file in (path, weights):
        with pytest.raises(tw.InputError, match="is not a saved model"):
            model.save(file)
    for _ in range(2):
        model.save(path.with_name("any name"))


def test_tuning_adds_to_none_of_the_models_files(path, weights):
    weights.write_bytes(b" " * WEIGHTS.nbytes)  # which reads as an empty file of records
    with pytest.raises(tw.InputError, match="would overwrite"):
        tw.tune(path, records=weights, trials=1)


@pytest.fixture(params=["nameless", "named"])
def kind_of_partial_file(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(files, "_open_nameless", lambda *_: None)


@on_linux
@pytest.mark.usefixtures("kind_of_partial_file")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    (usual := tmp_path / "usual").touch()
    with files.writing(path := tmp_path / "file") as file:
        file.write(b"old")
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(mode)
    with files.writing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)
    assert sorted(tmp_path.iterdir()) == [path, usual]


@on_linux
def test_a_killed_write_leaves_nothing(tmp_path):
    if (probe := files._open_nameless(tmp_path, 0o600)) is None:
        pytest.skip("this file system has no nameless files")
    probe.close()
    (old := tmp_path / "old").write_bytes(b"old")
    script = """if True:
        import os, pathlib, signal
        from tilewright.runtime.files import writing
        with writing(pathlib.Path("old")) as old, writing(pathlib.Path("new")) as new:
            old.write(bytes(1 << 20)), new.write(bytes(1 << 20))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [old] and old.read_bytes() == b"old"


def test_an_abandoned_partial_file_goes_with_the_next_write(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_open_nameless", lambda *_: None)
    abandoned, live = (tmp_path / f"m[1].{digit * 16}.partial" for digit in "01")
    abandoned.touch(), live.touch()
    os.utime(abandoned, (0, 0))
    with files.writing(path := tmp_path / "m[1]"):
        pass
    assert sorted(tmp_path.iterdir()) == [path, live]


def test_a_cache_hit_repeats_the_warnings(monkeypatch):
    source = parse("(float[1,16,5,5] x) => (float[1,4,3,3] y) { y = Conv(x, w) }")
    with_weights(source, w=np.resize(WEIGHTS, (4, 16, 3, 3)))
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            tw.compile(source, precision="int8")
        assert ["stay in float32" in str(warning.message) for warning in caught] == [True]
        monkeypatch.setattr(Build, "without_weights", None)
