"""A compile builds only the kernels that the cache lacks, and lets go of each weight as it packs it."""

import weakref

import numpy as np
import onnx
import pytest
from reference import parse
from small_models import noise
from small_network import PIXELS, WEIGHTS, dense, with_weights

import tilewright as tw
from tilewright.codegen.weights import Packing
from tilewright.driver import cache, compiler, kernel_jobs
from tilewright.driver.garbage import collect_graphs
from tilewright.frontends.onnx.contents import InFile
from tilewright.passes import group


@pytest.fixture
def built(monkeypatch):
    """The symbols of the kernels that are really built."""
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    symbols, generate = [], kernel_jobs.generate_code
    monkeypatch.setattr(kernel_jobs, "generate_code", lambda *given: symbols.append(given[1]) or generate(*given))
    return symbols


def classifier(first, head):
    """Its hidden layer is an output too, which keeps the two products in separate kernels."""
    text = "(float[64,256] x) => (float[64,256] h, float[64,c] y) { t = MatMul(x, w)  h = Relu(t)  y = MatMul(h, v) }"
    return with_weights(parse(text), w=first, v=head)


def assert_classifies(first, head):
    wanted = np.maximum(PIXELS @ first, 0) @ head
    np.testing.assert_allclose(tw.compile(classifier(first, head))(PIXELS)[1], wanted, atol=1e-5 * abs(wanted).max())


def test_other_weights_build_nothing_and_another_head_builds_itself(built, monkeypatch):
    assert_classifies(WEIGHTS, noise(256, 10))
    assert len(built) == 2
    with monkeypatch.context() as patched:
        patched.setattr(group, "best_fusion_tile", None)
        assert_classifies(-WEIGHTS.T, 2 * noise(256, 10))
    assert len(built) == 2
    assert_classifies(WEIGHTS, noise(256, 37))
    assert len(built) == 3


def test_a_schedule_is_part_of_a_kernels_key(built):
    schedule = tw.tasks(dense())[0].schedule()
    plain, usual = tw.compile(dense(), schedule=[schedule]), tw.compile(dense())
    assert len(set(built)) == len(built) == 2
    np.testing.assert_allclose(plain(PIXELS), usual(PIXELS), atol=1e-3)


def test_damaged_kernels_are_built_again(built):
    assert_classifies(WEIGHTS, noise(256, 10))
    for entry in cache.folder().iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert_classifies(WEIGHTS, noise(256, 10))
    assert len(built) == 4


def test_a_cached_kernel_reports_the_node_of_the_model_that_uses_it(built):
    for name in ("first", "second"):
        model = tw.compile(parse(f"(int32[3] a, int32[3] b) => (int32[3] q) {{ [{name}] q = Div(a, b) }}"))
        with pytest.raises(tw.InputError, match=f"{name}.*zero"):
            model(np.ones(3, np.int32), np.zeros(3, np.int32))
    assert len(built) == 1


def test_the_cache_keeps_a_bounded_number_of_entries(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    with cache.storing_notes() as store:
        for n in range(10):
            store(str(n), b"note")
    assert len(list(cache.folder().iterdir())) == 3


def test_no_cache_of_the_compilers_keeps_a_graph_alive():
    """A size that depends on data is an expression that reads tensors, and so reaches their weights."""
    text = """(float[4,256] x) => (float[n] y) <int64[1] axes = {0}> {
        t = MatMul(x, w)  top = ReduceMax<keepdims=0>(t)  whole = Cast<to=7>(top)  size = Unsqueeze(whole, axes)
        y = ConstantOfShape(size) }"""
    graph = tw.from_onnx(with_weights(parse(text), w=WEIGHTS))
    (array,) = (weakref.ref(node.output.array) for node in graph._program.graph.nodes if is_weights(node))
    tw.compile(graph)
    del graph
    collect_graphs()
    assert array() is None


def is_weights(node):
    return any(tensor.array is not None and tensor.array.size == WEIGHTS.size for tensor in node.outputs)


def test_each_weight_is_freed_once_it_is_packed(tmp_path, monkeypatch):
    names = [f"w{n}" for n in range(4)]
    layers = " ".join(f"t{n + 1} = MatMul(t{n}, {name})" for n, name in enumerate(names))
    model = parse(f"(float[64,256] t0) => (float[64,256] t4) {{ {layers} }}")
    onnx.save(with_weights(model, **dict.fromkeys(names, WEIGHTS)), path := tmp_path / "model.onnx")
    arrays, alive, read, fill = [], [], InFile.array, Packing.fill

    def tracked(*arguments):
        arrays.append(weakref.ref(array := read(*arguments)))
        return array

    def counted(*arguments):
        alive.append(sum(array() is not None for array in arrays))
        fill(*arguments)

    monkeypatch.setattr(InFile, "array", tracked)
    monkeypatch.setattr(Packing, "fill", counted)
    monkeypatch.setattr(compiler, "MIN_BYTES_TO_COLLECT", 0)
    tw.compile(path)
    assert alive == [4, 3, 2, 1]
