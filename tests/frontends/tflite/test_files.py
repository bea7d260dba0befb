import re
import subprocess
import sys

import numpy as np
import pytest
from paths import ROOT

import tilewright as tw

X = np.float32([[1, -2, 3]])
WEIGHTS = np.float32([[1, 0, 2], [0, 3, 0]])


@pytest.fixture
def small(net):
    x = net.input(X, open_axes=[0], name="serving_default_x:0")
    hidden = net.op("FULLY_CONNECTED", x, net.stored(WEIGHTS, name="dense/kernel"), None)
    net.case("RELU", hidden)
    net.graph.tensors[hidden.position].name, net.graph.tensors[-1].name = "hidden:0", "Identity:0"
    return net


def add_signature(models, net, key, inputs, outputs):
    def named(positions):
        return [models.made(models.schema.TensorMapT, name=name, tensorIndex=n) for name, n in positions.items()]

    fields = {"signatureKey": key, "subgraphIndex": net.position, "inputs": named(inputs), "outputs": named(outputs)}
    net.model.signatureDefs = [*(net.model.signatureDefs or ()), models.made(models.schema.SignatureDefT, **fields)]


def test_tensors_give_their_names(small, tmp_path):
    graph = tw.from_tensorflow(small.save(tmp_path).rename(tmp_path / "download"))
    assert [(port.name, port.shape) for port in graph.inputs] == [("serving_default_x", ("serving_default_x.0", 3))]
    assert [port.name for port in graph.outputs] == ["Identity"]
    assert graph.weights.keys() == {"dense/kernel"}
    np.testing.assert_array_equal(graph.weights["dense/kernel"], WEIGHTS)
    slope = tw.compile(tw.grad(graph, wrt=["dense/kernel"]))(X)
    np.testing.assert_array_equal(slope, [X[0], [0, 0, 0]])


def test_names_that_are_missing_or_repeated(net, tmp_path):
    net.output(a := net.input(X, name="a"), net.input(X, name="a"), net.input(X, name=""), a)
    graph = tw.from_tensorflow(net.save(tmp_path))
    assert [port.name for port in (*graph.inputs, *graph.outputs)] == ["a", "a#1", "#2", "a_1", "a#1_1", "#2_1"]


def test_a_signature_is_chosen(models, small, tmp_path):
    other = small.subgraph()
    other.case("SUB", other.input(X), other.input(X))
    add_signature(models, small, "project", {"x": 0}, {"y": small.graph.outputs[0]})
    add_signature(models, other, "compare", {"b": 1, "a": 0}, {"gap": 2})
    path = small.save(tmp_path)
    with pytest.raises(tw.InputError, match=r"\['compare', 'project'\]"):
        tw.compile(path)
    assert [port.name for port in tw.from_tensorflow(path, signature="project").outputs] == ["y"]
    np.testing.assert_array_equal(tw.compile(tw.from_tensorflow(path, signature="compare"))(b=X, a=3 * X), 2 * X)


def test_a_model_is_cut_at_any_tensor(small, tmp_path):
    small.case("Mystery", small.input(X, name="unused"))
    path = small.save(tmp_path)
    tail = tw.from_tensorflow(path, {"hidden:0": ()}, inputs=["hidden"], outputs=["Identity:0"])
    assert tw.compile(tail)(hidden=np.float32(-2)) == 0 and not tail.weights
    head = tw.from_tensorflow(path, {"serving_default_x": (5, 3)}, outputs=["hidden"])
    assert [(port.name, port.shape) for port in head.outputs] == [("hidden", (5, 2))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"serving_default_x": (1, 4)}}, "was saved with the shape"),
        ({"shapes": {"x": (1, 3)}}, r"inputs are \['serving_default_x'\]"),
        ({"signature": "serve"}, "no signature 'serve'"),
        ({"outputs": ["y"]}, "no tensor named 'y'"),
        ({"outputs": []}, "at least one"),
        ({"inputs": []}, "which inputs leaves out"),
    ],
)
def test_a_wrong_option(small, tmp_path, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.from_tensorflow(small.save(tmp_path), **options)


def test_ranks_that_depend_on_the_feeds(net, tmp_path):
    x = net.input((2, 3), open_axes=[0], name="x")
    net.case("SUM", x, net.input(0, name="axis"))
    net.case("SQUEEZE", x)
    model = tw.compile(net.save(tmp_path))
    for rows, axis in ((X, 1), (WEIGHTS, 0)):
        sums, squeezed = model(x=rows, axis=np.int32(axis))
        assert (sums.tolist(), squeezed.tolist()) == (rows.sum(axis).tolist(), rows.squeeze().tolist())


def test_sizes_stay_symbols_through_int32_arithmetic(net, tmp_path):
    x = net.input((2, 3, 4), open_axes=[0, 1], name="x")
    batch, length, _ = net.op("UNPACK", net.op("SHAPE", x, out=np.int32), out=[np.int32] * 3, num=3)
    net.case("RESHAPE", x, net.op("PACK", net.op("MUL", batch, length), 4))
    assert tw.from_tensorflow(net.save(tmp_path), {"x": ("n", "m", 4)}).outputs[0].shape in [("n * m", 4), ("m * n", 4)]


def test_sparse_weights(models, net, check):
    schema, made = models.schema, models.made

    def level(size=0, segments=None, indices=None):
        if segments is None:
            return made(schema.DimensionMetadataT, denseSize=size)
        return made(
            schema.DimensionMetadataT,
            format=schema.DimensionType.SPARSE_CSR,
            arraySegmentsType=schema.SparseIndexVector.Int32Vector,
            arraySegments=made(schema.Int32VectorT, values=segments),
            arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
            arrayIndices=made(schema.Uint8VectorT, values=indices),
        )

    for dtype, count, order, blocked, levels in (
        (np.float32, 3, [0, 1], [], [level(4), level(0, [0, 2, 2, 2, 3], [1, 5, 0])]),
        (np.int8, 3, [1, 0], [], [level(0, [0, 2], [2, 4]), level(0, [0, 1, 3], [3, 0, 2])]),
        (np.float16, 18, [0, 1, 2, 3], [0, 1], [level(2), level(0, [0, 1, 3], [1, 0, 1]), level(2), level(3)]),
    ):
        sparsity = made(schema.SparsityParametersT, traversalOrder=order, blockMap=blocked, dimMetadata=levels)
        net.case("DENSIFY", net.stored_bytes(net.random((count,), dtype).tobytes(), (4, 6), dtype, sparsity=sparsity))
    check(net, kernels="default")


def test_buffers_after_the_flatbuffer(small, tmp_path):
    buffer, offset = small.model.buffers[1], 4096
    buffer.data, buffer.offset, buffer.size = None, offset, WEIGHTS.nbytes
    (path := tmp_path / "large.tflite").write_bytes(content := small.content().ljust(offset) + WEIGHTS.tobytes())
    np.testing.assert_array_equal(tw.from_tensorflow(path).weights["dense/kernel"], WEIGHTS)
    path.write_bytes(content[:-1])
    with pytest.raises(tw.ModelError, match=r"large\.tflite.*cut short"):
        tw.from_tensorflow(path)


def test_one_error_lists_all_the_missing_operators(net, tmp_path):
    body = net.subgraph()
    body.case("SKIP_GRAM", body.input(X))
    x = net.op("Mystery", net.op("LSH_PROJECTION", net.input(X)))
    net.case("IF", True, x, then_subgraph_index=1, else_subgraph_index=1)
    with pytest.raises(tw.UnsupportedError, match=r"LSH_PROJECTION \(node .*Mystery \(node .*SKIP_GRAM \(node"):
        tw.compile(net.save(tmp_path))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("FULLY_CONNECTED", {"weights_format": 1}, "weights_format=SHUFFLED4x16INT8"),
        ("ADD", {"fused_activation_function": "TANH"}, "fused_activation_function=TANH"),
        ("CONCATENATION", {"fused_activation_function": "RELU"}, "fused_activation_function=RELU"),
        ("ADD", {"out": np.int32}, "type float32, not int32"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(net, tmp_path, kind, options, message):
    net.case(kind, net.input(X), WEIGHTS, **options)
    with pytest.raises(tw.UnsupportedError, match=f"{kind} node.*{message}"):
        tw.compile(net.save(tmp_path))


def test_what_a_newer_schema_adds_is_refused(models, small, tmp_path):
    if not hasattr(weights := small.graph.tensors[1], "externalBuffer"):
        pytest.skip("this version of TensorFlow cannot write such a file")
    weights.externalBuffer = 1
    with pytest.raises(tw.UnsupportedError, match=r"'dense/kernel' has a field of a newer schema"):
        tw.compile(small.save(tmp_path))


def test_a_negative_index_is_an_error(net, tmp_path):
    net.case("GATHER", WEIGHTS, net.input([0]))
    with pytest.raises(tw.InputError, match="an index is negative"):
        tw.compile(net.save(tmp_path))(np.int32([-1]))


def test_damaged_files_raise_only_our_errors(small, tmp_path):
    content, path, refused = small.content(), tmp_path / "damaged.tflite", 0
    for length in range(8, len(content) - 16, 23):
        path.write_bytes(content[:length])
        with pytest.raises(tw.ModelError, match=r"damaged\.tflite.*cut short or damaged"):
            tw.from_tensorflow(path)
    for position in range(8, len(content), 2):
        path.write_bytes(content[:position] + small.rng.bytes(1) + content[position + 1 :])
        try:
            tw.from_tensorflow(path)
        except tw.Error:
            refused += 1
    assert refused > len(content) // 20


def test_the_command_line_needs_no_tensorflow(small, tmp_path):
    script = "import sys; sys.modules['tensorflow'] = None; from tilewright.api.cli.main import main; main()"
    np.save(tmp_path / "x.npy", X)
    arguments = ["run", small.save(tmp_path), "--input", "serving_default_x=x.npy", "--output", "y.npz"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, cwd=tmp_path, capture_output=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["Identity"], [[7, 0]])


def test_the_missing_extra_is_named(small, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(tw.ResourceError, match=r"tilewright\[tflite\]"):
        tw.compile(small.save(tmp_path))


def test_the_manual_lists_the_operators():
    from tilewright.frontends.tflite.translator import HANDLERS

    table = (ROOT / "docs/tflite.md").read_text("utf-8").partition("## Operators")[2].partition("A model that")[0]
    assert sorted(re.findall("`(.*?)`", table)) == sorted(HANDLERS)
