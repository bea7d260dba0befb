"""Bad files, options and feeds get an error that names the cause, and leave the model working."""

import numpy as np
import onnx
import pytest
from reference import parse
from small_network import PIXELS, assert_dense, dense, saved_with_external_data

import tilewright as tw


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (dense().SerializeToString()[:5000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"PK\x03\x04", "zip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_model(tmp_path, content, message):
    (path := tmp_path / "download.onnx").write_bytes(content)
    with pytest.raises(tw.ModelError, match=rf"download\.onnx .*{message}"):
        tw.compile(path)


@pytest.mark.parametrize("name", ["absent.onnx", ".", "nul\0.onnx"])
def test_a_path_that_cannot_be_read(tmp_path, name):
    with pytest.raises(tw.ModelError, match="cannot read"):
        tw.compile(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("(float[1] x) => (float[1] y) { t = Frob(x)  y = Twiddle(t) }", tw.UnsupportedError, ["Frob", "Twiddle"]),
        ("(float[1] x) => (float[1] y) { t = Add(x, y)  y = Relu(t) }", tw.ModelError, ["cycle"]),
        ("(float[1] x) => (float[1] y) { y = Add(x, ghost) }", tw.ModelError, ["ghost"]),
        (
            "(float[2,31] a, float[47,5] b) => (float[2,5] y) { [fc] y = MatMul(a, b) }",
            tw.ModelError,
            ["fc", "31", "47"],
        ),
    ],
)
def test_an_invalid_graph(text, error, words):
    with pytest.raises(error) as refusal:
        tw.compile(parse(text))
    assert all(word in str(refusal.value) for word in words), refusal.value


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder(tmp_path, way):
    model = onnx.load(saved_with_external_data(dense(), tmp_path / "model.onnx"), load_external_data=False)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "weights.bin")
    locations = {"parent": "../weights.bin", "absolute": str(tmp_path / "weights.bin"), "link": "link.bin"}
    model.graph.initializer[0].external_data[0].value = locations[way]
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tw.ModelError, match=r"\.bin' lies outside"):
        tw.compile(inner / "model.onnx")


def test_external_data_that_is_lost_after_a_first_compile(tmp_path):
    path, weights = saved_with_external_data(dense(), tmp_path / "model.onnx"), tmp_path / "weights.bin"
    tw.compile(path)
    with pytest.raises(tw.ModelError, match="pass its path"):
        tw.compile(path.read_bytes())
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(tw.ModelError, match=r"weights\.bin' is cut short"):
        tw.compile(path)
    weights.unlink()
    with pytest.raises(tw.ModelError, match=r"weights\.bin' is missing"):
        tw.compile(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": 7}, "not int"),
        ({"shapes": [(1, 256)]}, "must be a dict"),
        ({"shapes": {"pixel": (1, 256)}}, "'pixel'"),
        ({"shapes": {"pixels": (256,)}}, "'pixels'"),
        ({"shapes": {"pixels": (1.5, 256)}}, "'pixels'"),
        ({"outputs": ["ghost"]}, "'ghost'"),
        ({"outputs": 3}, "outputs must be"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(**{"model": dense()} | options)


def test_bad_calls():
    model, feeds = tw.compile(dense()), {"pixels": PIXELS}
    read_only = np.broadcast_to(np.float32(0), PIXELS.shape)
    refusals = [
        (lambda: model.run({}), "'pixels' is missing"),
        (lambda: model.run({"pixel": PIXELS}), "no input named 'pixel'.*takes 'pixels'"),
        (lambda: model.run([PIXELS]), "must be a dict"),
        (lambda: model(PIXELS, PIXELS), "takes 1 inputs"),
        (lambda: model(PIXELS, pixels=PIXELS), "both by position and by name"),
        (lambda: model(PIXELS[:, :255]), "'pixels'.*255.*256"),
        (lambda: model(PIXELS[0]), r"'pixels'.*\[256\]"),
        (lambda: model(PIXELS.astype(np.float64)), "'pixels' must be float32, but is float64"),
        (lambda: model(None), "'pixels' must be float32"),
        (lambda: model([[1.0], [1.0, 2.0]]), "'pixels' cannot be read"),
        (lambda: model.run(feeds, out=[]), "list of 1 arrays"),
        (lambda: model.run(feeds, out=[read_only]), "writable"),
        (lambda: model.run(feeds, out=[np.empty(PIXELS.shape)]), "float32 array for 'y', not float64"),
        (lambda: model.run(feeds, out=[np.empty((64, 255), np.float32)]), r"not \[64, 255\]"),
        (lambda: model.run(feeds, out=[np.empty((63, 256), np.float32)]), "wrong size"),
        (lambda: model.run(feeds, out=[np.empty((0, 256), np.float32)]), "wrong size"),
        (lambda: model.source("fortran"), "choose one of graph"),
    ]
    for call, message in refusals:
        with pytest.raises(tw.InputError, match=message):
            call()
        assert_dense(model(PIXELS))


def test_sizes_of_one_name_must_agree():
    model = tw.compile(parse("(float[n] a, float[n] b) => (float y) { y = MatMul(a, b) }"))
    with pytest.raises(tw.InputError, match=r"'b' has a size of 3.* 2 is expected to match axis 0 of 'a'"):
        model(np.zeros(2, np.float32), np.zeros(3, np.float32))


def test_an_index_out_of_range():
    model = tw.compile(parse("(float[64,256] x, int64[2] i) => (float[2,256] y) { [lookup] y = Gather(x, i) }"))
    for wrong in (64, -65, 10**12, -(2**63)):
        with pytest.raises(tw.InputError, match="lookup"):
            model(PIXELS, np.int64([0, wrong]))
    np.testing.assert_array_equal(model(PIXELS, np.int64([0, -1])), PIXELS[[0, -1]])


def test_integer_division_never_traps():
    model = tw.compile(parse("(int32[1] a, int32[1] b) => (int32[1] y) { [ratio] y = Div(a, b) }"))
    with pytest.raises(tw.InputError, match=r"ratio.*zero"):
        model(np.int32([1]), np.int32([0]))
    assert model(np.int32([-(2**31)]), np.int32([-1])) == -(2**31)


def test_a_tensor_too_large_for_memory():
    model = tw.compile(parse("(int64[2] s) => (float[n,m] y) { [fill] y = ConstantOfShape(s) }"))
    with pytest.raises(tw.ResourceError, match=r"fill.*cannot allocate"):
        model(np.int64([2**27, 2**28]))  # more than any address space
    for shape, message in (([2**32, 2**32], "too large"), ([-1, 2], "negative")):
        with pytest.raises(tw.InputError, match=f"fill.*{message}"):
            model(np.int64(shape))
    assert model(np.int64([1, 2])).tolist() == [[0, 0]]


def test_a_message_that_quotes_invalid_text_can_be_printed():
    with pytest.raises(tw.ModelError) as caught:
        tw.compile("missing-\udcff.onnx")
    assert b"missing-\\udcff.onnx" in str(caught.value).encode()


def test_an_attribute_of_the_wrong_type():
    with pytest.raises(tw.ModelError, match="'seed' must be of type float, but is of type string"):
        tw.compile(parse('(float[2] x) => (float[2] y) { y = RandomNormalLike<seed="7">(x) }'))


def test_a_failure_deep_in_a_fused_kernel_names_its_own_node():
    before = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(12))
    model = tw.compile(
        parse(f"(int32[2] v0, int32[2] d) => (int32[2] y) {{ {before} [ratio] q = Div(v12, d) y = Abs(q) }}")
    )
    with pytest.raises(tw.InputError, match=r"^Div node 'ratio': integer division by zero$"):
        model(np.int32([1, 2]), np.int32([1, 0]))
