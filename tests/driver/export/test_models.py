"""Each kind of model exports and runs, or is refused by name."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from c_programs import RUNTIME, STRICT, run, run_example
from reference import parse
from small_models import noise

import tilewright as tw
from tilewright import te

X = noise(3, 4)
HALVES, BRAINS = np.float16(X), X.astype(ml_dtypes.bfloat16)

# A graph, and some inputs with the outputs that they give.
GRAPHS = {
    "open sizes": (
        "(float[a,b] x) => (float[b,a] y, int64[2] s) { y = Transpose(x)  s = Shape(x) }",
        [([x], [x.T, np.int64(x.shape)]) for x in (X, noise(50, 1), noise(0, 2))],
    ),
    "sizes from data": (
        "(float[n] x) => (int64[1,m] y) { y = NonZero(x) }",
        [([np.float32([0, 2, 0, 1])], [np.int64([[1, 3]])]), ([np.float32([0])], [np.zeros((1, 0), np.int64)])],
    ),
    "if": (
        """(bool c, float[3,4] x) => (float[r,4] y) { y = If<
            then_branch = a () => (float[3,4] p) { p = Neg(x) },
            else_branch = b () => (float[6,4] q) { q = Concat<axis=0>(x, x) }>(c) }""",
        [([np.True_, X], [-X]), ([np.False_, X], [np.vstack([X, X])])],
    ),
    "loop": (
        """(int64 n, float x) => (float y, float[k] all) { y, all = Loop<body = b (int64 i, bool c, float v)
            => (bool d, float w, float s) { d = Identity(c)  w = Add(v, v)  s = Identity(v) }>(n, , x) }""",
        [
            ([np.int64(3), np.float32(1)], [np.float32(8), np.float32([1, 2, 4])]),
            ([np.int64(0), np.float32(1)], [np.float32(1), np.float32([])]),
        ],
    ),
    "no inputs": ("() => (int32[2] y) { y = Constant<value = int32[2] {4, 5}>() }", [([], [np.int32([4, 5])])]),
    "outputs that repeat an input": (
        "(float[3,4] x) => (float[3,4] y, float[3,4] z, float[0] e) { y = Identity(x)  z = Identity(y)"
        "  e = Constant<value = float[0] {}>() }",
        [([X], [X, X, np.float32([])])],
    ),
    "narrow types": (
        """(float16[3,4] h, bfloat16[3,4] b, bool[2] c, uint8[1] u)
            => (float16[3,4] i, bfloat16[3,4] j, bool[2] d, double[1] v) {
            i = Add(h, h)  j = Add(b, b)  d = Not(c)  v = Cast<to=11>(u) }""",
        [
            (
                [HALVES, BRAINS, np.array([True, False]), np.uint8([200])],
                [HALVES + HALVES, (BRAINS + BRAINS).view("V2"), np.array([False, True]), np.float64([200])],
            )
        ],
    ),
    "an optional input": (
        "(optional(float[3,4]) x) => (bool y) { y = OptionalHasElement(x) }",
        [([np.bool_(present), X], [np.bool_(present)]) for present in (True, False)],
    ),
    "an optional output": (
        "(float[3,4] x) => (optional(float[3,4]) y) { y = Optional(x) }",
        [([X], [np.True_, X])],
    ),
    "a sequence output": (
        "(float[3,4] x, float[1,2] z) => (seq(float[a,b]) y) { y = SequenceConstruct(x, z) }",
        [([X, X[:1, :2]], [np.append(X, X[0, :2]), np.int64([[3, 4], [1, 2]])])],
    ),
}


@pytest.fixture
def exported(link_example, tmp_path):
    def exported(model, **options):
        tw.compile(model, threads=2, **options).export(tmp_path, name="net")
        return link_example(tmp_path)

    return exported


@pytest.mark.parametrize("kind", GRAPHS)
def test_kinds_of_graph(exported, tmp_path, kind):
    text, cases = GRAPHS[kind]
    example = exported(parse(text))
    for inputs, outputs in cases:
        for found, want in zip(run_example([example], tmp_path, inputs), outputs, strict=True):
            np.testing.assert_array_equal(found, want, strict=True)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_lone_kernel(exported, tmp_path, by_hand):
    a, b, k = te.placeholder((24, 8), name="a"), te.placeholder((8, 32), name="b"), te.reduce_axis(8)
    c = te.compute((24, 32), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    graph = te.graph([a, b], [c])
    schedule = te.Schedule(graph)
    (row, column), (depth,) = schedule[c].axes, schedule[c].reduce_axes
    outer, inner = schedule[c].split(column, 16)
    schedule[c].reorder(row, outer, depth, inner)
    schedule[c].vectorize(inner)
    schedule[c].parallel(row)
    x, y = noise(24, 8), noise(8, 32)
    (found,) = run_example([exported(graph, schedule=schedule if by_hand else None)], tmp_path, [x, y])
    np.testing.assert_allclose(found, x @ y, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(string[2] words) => (string[2] y) { y = Identity(words) }", "input 'words': strings"),
        ("(float[2] x) => (string[2] words) { words = Cast<to=8>(x) }", "output 'words': strings"),
        ("(float[2] x) => (float[2] y) { [spell] s = Cast<to=8>(x)  y = Cast<to=1>(s) }", "Cast node 'spell'"),
        ("(seq(float[2]) items) => (int64 n) { n = SequenceLength(items) }", "input 'items': it is a sequence"),
        ("(int4[2] nibbles) => (float[2] y) { y = Cast<to=1>(nibbles) }", "input 'nibbles': cast its int4"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(tmp_path, text, message):
    with pytest.raises(tw.UnsupportedError, match=message):
        tw.compile(parse(text, 21)).export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def lookup(data, indices, size, node):
    info = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gather", [data, indices], ["y"], node)],
        "main",
        [info(data, onnx.TensorProto.FLOAT, [size]), info(indices, onnx.TensorProto.INT64, [size])],
        [info("y", onnx.TensorProto.FLOAT, [size])],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)])


def failure(example, *inputs):
    for n, array in enumerate(inputs):
        np.save(example.parent / f"{n}.npy", array)
    return run(example, *(f"{n}.npy" for n in range(len(inputs))), cwd=example.parent, status=1)


def test_awkward_names_stay_text(exported, tmp_path):
    awkward = "\"' */ /* // %s %n %0 %% {} {0} {x ??/ ??) @NAME@ \n#error é漢 \\"
    data, indices, size, node = (f"{role} {awkward}" for role in ("data", "indices", "size", "node"))
    model = lookup(data, indices, size, node)
    shapes = {data: (size,), indices: (size,)}  # which makes the two one size, so that a message names it
    example = exported(model, shapes=shapes)
    run("gcc", "-std=c99", *STRICT, "-fsyntax-only", "-xc", "include/net.h", cwd=tmp_path)
    run("as", "code/net.s", "-o", "assembled.o", cwd=tmp_path)
    assert f"in order: {data} {indices}\n" in failure(example)
    assert f"the input '{data}' must be float32" in failure(example, np.int64([1]), np.int64([0]))
    for inputs in ((np.float32([1]), np.int64([5])), (np.float32([1]), np.int64([0, 0]))):
        with pytest.raises(tw.InputError) as in_python:
            tw.compile(model, shapes)(*inputs)
        assert failure(example, *inputs) == f"error: {in_python.value}\n"


def test_long_names_leave_room_for_the_reason(exported):
    example = exported(lookup("漢" * 500, "i", "n", "漢" * 500))
    assert "must be float32, but is int64" in failure(example, np.int64([1]), np.int64([0]))
    assert "out of range" in failure(example, np.float32([1]), np.int64([5]))


@pytest.fixture
def relu():
    return tw.compile(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"))


def test_bad_names(relu, tmp_path):
    for name in ("", "2nd", "_net", "a-b", "a b", "../up", "é", "net\n", "n" * 65, None, 3):
        with pytest.raises(tw.InputError, match="must be a C identifier"):
            relu.export(tmp_path, name=name)
    sources = "".join(path.read_text() for path in RUNTIME.glob("*.[ch]") if path.name != "binding.c")
    in_the_runtime = re.findall(r"\b(\w+)_(?:main|create|destroy|run|run_into|signature|handle)\(", sources)
    for name in {*in_the_runtime, "tilewright", "m", "stdio", "Math", "timer"}:
        with pytest.raises(tw.InputError, match="would clash"):
            relu.export(tmp_path, name=name)
    assert not list(tmp_path.iterdir())


def test_exporting_again_loses_nothing_of_the_users(relu, tmp_path):
    tw.compile(parse("(float[4] x) => (float[4] y) { y = Neg(x) }")).export(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    relu.export(tmp_path)
    assert "Relu" in (tmp_path / "code/model.s").read_text() and (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "example.cpp").write_text("edited")
    with pytest.raises(tw.InputError, match=r"has example\.cpp"):
        relu.export(tmp_path)
    assert (tmp_path / "example.cpp").read_text() == "edited"


def test_a_file_in_place_of_the_folder(relu, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tw.InputError, match="cannot export to"):
        relu.export(tmp_path / "file")
