"""The public interface of a compiled model."""

import gc

import numpy as np
import onnx
import pytest
from reference import parse
from small_models import noise
from small_network import (
    IMAGE,
    PIXELS,
    WEIGHTS,
    assert_dense,
    convolution_and_attention,
    dense,
    saved_with_external_data,
)

import tilewright as tw

STAGES = {"graph": "pixels", "schedule": "vectorize", "loops": "for ", "llvm": "define", "asm": "tw_main"}
A, B = noise(2, 3), noise(3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        return tw.compile(dense())


def sum_and_difference(**options):
    text = "(float[n,3] a, float[3] b) => (float[n,3] s, float[n,3] d) { t = Neg(b)  s = Add(a, b)  d = Add(a, t) }"
    return tw.compile(parse(text), **options)


class Foreign:
    """An array of another library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_each_kind_of_source(tmp_path):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    for source in (path, str(path), path.read_bytes(), dense()):
        assert_dense(tw.compile(source)(PIXELS))


def test_external_data_in_an_ordinary_folder(tmp_path):
    assert_dense(tw.compile(saved_with_external_data(dense(), tmp_path / "mes modèles/v 1/MODEL.ONNX"))(PIXELS))


def test_external_data_in_a_hugging_face_cache(tmp_path):
    saved = saved_with_external_data(dense(), tmp_path / "blobs" / "model.onnx")
    (snapshot := tmp_path / "snapshots" / "main" / "onnx").mkdir(parents=True)
    for name, digest in (("model.onnx", "1f3a"), ("weights.bin", "9c07")):
        saved.with_name(name).rename(saved.with_name(digest))
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert_dense(tw.compile(snapshot / "model.onnx")(PIXELS))


def test_call_styles(model):
    pair = sum_and_difference()
    for outputs in (pair(A, B), pair(A, b=B), pair(b=B, a=A)):
        assert type(outputs) is tuple
        np.testing.assert_array_equal(outputs, [A + B, A - B])
    assert type(pair.run({"b": B, "a": A})) is list
    assert type(model(PIXELS)) is np.ndarray


def test_inputs_and_outputs_are_described():
    pair = sum_and_difference()
    assert [(v.name, v.shape) for v in pair.inputs] == [("a", ("n", 3)), ("b", (3,))]
    assert [(v.name, v.shape) for v in pair.outputs] == [("s", ("n", 3)), ("d", ("n", 3))]
    assert all(v.dtype == np.float32 for v in pair.inputs + pair.outputs)


def test_shapes_fix_or_rename_sizes():
    assert sum_and_difference(shapes={"a": (2, 3)}).outputs[0].shape == (2, 3)
    assert sum_and_difference(shapes={"a": ("batch", 3)}).outputs[0].shape == ("batch", 3)


def test_outputs_expose_inner_values():
    cut = sum_and_difference(outputs=["t", "s"])
    assert [v.name for v in cut.outputs] == ["t", "s"]
    np.testing.assert_array_equal(cut(a=A, b=B)[0], -B)


def test_a_stored_default_can_be_overridden():
    model = tw.compile(parse("(float[2] x, float[2] w = {1,2}) => (float[2] y) { t = Add(w, w)  y = Add(x, t) }"))
    x = np.float32([0, 1])
    assert [model(x).tolist(), model(x, w=np.float32([10, 20])).tolist(), model(x).tolist()] == [
        [2, 5],
        [20, 41],
        [2, 5],
    ]


def test_the_checked_mode_gives_the_same_answer():
    plain, checked = (tw.compile(convolution_and_attention(), debug=debug)(IMAGE) for debug in (False, True))
    np.testing.assert_allclose(checked, plain, rtol=1e-4, atol=1e-5)


LAYOUTS = {
    "column-major": np.asfortranarray(PIXELS),
    "backwards": PIXELS[::-3],
    "unaligned and read-only": np.frombuffer(b"\0" + PIXELS.tobytes(), np.float32, offset=1).reshape(PIXELS.shape),
    "broadcast": np.broadcast_to(PIXELS[0], PIXELS.shape),
    "big-endian": PIXELS.astype(">f4"),
    "empty": PIXELS[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_input(model, layout):
    assert_dense(model(LAYOUTS[layout]), LAYOUTS[layout])


def test_dlpack_in_and_out(model):
    y = np.empty((32, 256), np.float32)
    model.run({"pixels": Foreign(PIXELS[::2])}, out=[Foreign(y)])
    assert_dense(y, PIXELS[::2])


@pytest.mark.parametrize("order", "CF")
def test_out_is_written_and_returned(model, order):
    y = np.empty(PIXELS.shape, np.float32, order)
    assert model.run({"pixels": PIXELS}, out=[y])[0] is y
    assert_dense(y)


def test_out_may_be_an_input(model):
    x = PIXELS.copy()
    model.run({"pixels": x}, out=[x])
    assert_dense(x)


def test_results_outlive_later_calls_and_the_model():
    model = tw.compile(dense())
    first = model(PIXELS)
    model(-PIXELS)
    del model
    gc.collect()
    assert_dense(first)


def test_results_share_no_memory():
    text = """(float[3] x) => (float[3] x, float[3] a, float[3] b, float[3] w) <float[3] w = {1,2,3}>
        { a = Relu(x)  b = Identity(a) }"""
    model = tw.compile(parse(text))
    for n, result in enumerate(results := model(x := B.copy())):
        assert not any(np.shares_memory(result, other) for other in (x, *results[:n]))
        result[:] = 0
    assert model(x)[3].tolist() == [1, 2, 3]


def test_profile(model):
    profile = model.profile({"pixels": PIXELS})
    (kernel,) = profile
    assert kernel.nodes == ("projection",)
    assert kernel.gflops * 1e9 * kernel.seconds == pytest.approx(2 * len(PIXELS) * WEIGHTS.size)
    assert all(word in str(profile) for word in ("GFLOP/s", "GB/s", "MatMul", "projection"))


def test_benchmark(model):
    found = model.benchmark({"pixels": PIXELS})
    assert 0 < found.p10 <= found.median <= found.p90 and np.isfinite(found.delta)


@pytest.mark.parametrize(("stage", "word"), STAGES.items())
def test_source(model, stage, word):
    assert word in model.source(stage)


HOSTILE = 'a"\\{0}{x}%s\nINJECTED\r\x1b[2J[bold]\u202e'


def test_names_stay_text():
    x, size, table, node, y = (f"{n}{HOSTILE}" for n in range(5))
    helper, kinds = onnx.helper, onnx.TensorProto
    graph = helper.make_graph(
        [helper.make_node("Gather", [table, x], [y], node)],
        HOSTILE,
        [helper.make_tensor_value_info(x, kinds.INT64, [size, 1])],
        [helper.make_tensor_value_info(y, kinds.FLOAT, [size, 1])],
        [onnx.numpy_helper.from_array(B, table)],
    )
    for _ in ("compiled", "from the cache"):
        model = tw.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]))
        assert [(v.name, v.shape) for v in model.inputs + model.outputs] == [(x, (size, 1)), (y, (size, 1))]
        assert model(np.int64([[2], [0]])).tolist() == [[B[2]], [B[0]]]
    texts = {stage: model.source(stage) for stage in STAGES}
    texts |= {"repr": repr(model), "profile": str(model.profile({x: np.int64([[0]])}))}
    for wrong in ([[3]], [[0, 0]], [0]):
        with pytest.raises(tw.InputError) as refusal:
            model(np.int64(wrong))
        texts[str(wrong)] = str(refusal.value)
    for where, text in texts.items():
        assert "\nINJECTED" not in text and text.replace("\n", "").replace("\t", "").isprintable(), where
