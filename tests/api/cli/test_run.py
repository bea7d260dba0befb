import io
import json
import random
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from tilewright.api.cli import files
from tilewright.errors import InputError
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.program import Port

NEGATE = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"
X = np.float32([[1, 2, 3], [4, 5, 6.5]])
TEXT = json.dumps(X.tolist(), indent=1)


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def outputs():
    with np.load("out.npz") as archive:
        return {name: array.tolist() for name, array in archive.items()}


FORMS = {
    "plain.npy": saved(np.save, X),
    "big-endian-fortran.npy": saved(np.save, np.asfortranarray(X.astype(">f4"))),
    "unnamed.npz": saved(np.savez, X),
    "compressed.npz": saved(np.savez_compressed, other=X + 1, x=X.astype(">f4")),
    "tensor.pb": onnx.numpy_helper.from_array(X).SerializeToString(),
    "bom-crlf.json": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.json": TEXT.encode("utf-16"),
    "object.txt": f'{{"x": {TEXT}}}'.encode("utf-16-be"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_input_gives_the_same_answer(cli, save_model, name):
    save_model(NEGATE)
    Path(name).write_bytes(FORMS[name])
    assert cli("run", "m.onnx", "--input", f"x={name}", "--output", "out.npz").status == 0
    assert outputs() == {"y": (-X).tolist()}


def test_damaged_files_are_read_or_refused(tmp_path):
    generator, refused = random.Random(0), 0
    for name, original in [*FORMS.items()] * 40:
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.randrange(256)
        (path := tmp_path / name).write_bytes(data[: generator.choice([None, generator.randrange(len(data))])])
        try:
            files.read_one(path, Port("x", FLOAT32, (2, 3)))
        except InputError as error:
            assert name in str(error)
            refused += 1
    assert refused > 160


def test_names_and_paths_may_hold_punctuation(cli, save_model):
    save_model('(float[1] a, float[n] "a=b/c:0") => (float[1] file) { file = Sub(a, "a=b/c:0") }')
    Path("lr=1.json").write_text("[5]")
    Path("all.json").write_text('{"a": [100], "a=b/c:0": [200]}')
    Path("two.json").write_text("[2]")
    inputs = ["--inputs", "all.json", "--input", "a=lr=1.json", "--input", "a=b/c:0=two.json"]
    assert cli("run", "m.onnx", *inputs, "--shape", "a=b/c:0=1", "--output", "out.npz", "--debug").status == 0
    assert outputs() == {"file": [3]}


def test_strings_sequences_and_low_precision_types_pass_through(cli, save_model):
    save_model("""(string[2] s, seq(float[n]) q, bfloat16[2] h) => (string[2] t, seq(float[n]) r, bfloat16[2] i) {
        t = Identity(s) r = Identity(q) i = Identity(h) }""")
    Path("in.json").write_text('{"s": ["é", ""], "q": [[1], [2, 3]]}', "utf-8")
    np.save("h.npy", np.array([1.5, -3], ml_dtypes.bfloat16))
    assert cli("run", "m.onnx", "--inputs", "in.json", "--input", "h=h.npy", "--output", "out.npz").status == 0
    assert outputs() == {"t": ["é", ""], "r[0]": [1], "r[1]": [2, 3], "i": [1.5, -3]}


def test_a_stored_default_may_be_overridden(cli, save_model):
    save_model("(int32[1] k) => (int32[1] y) <int32[1] k = {4}> { y = Neg(k) }")
    Path("k.json").write_text("[9]")
    assert "[-4]" in cli("run", "m.onnx").out
    assert "[-9]" in cli("run", "m.onnx", "--input", "k=k.json").out


def test_the_summary_keeps_names_as_text(cli, save_model):
    name = "[/red]\x1b[2J"
    save_model(f'(float[2, 3] x) => (float[2, 3] "{name}") {{ "{name}" = Neg(x) }}')
    np.save("x.npy", X)
    first = cli("run", "m.onnx", "--input", "x.npy").out.splitlines()[0]
    assert first == r"'[/red]\x1b[2J': float32[2, 3], min -6.5, mean -3.58333, max -1 at [0, 0]"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"[[1, 2, 3], [4]]", "cannot be read as an array"),
        (b'[[1, "N/A", 3]]', 'must hold numbers, but holds "N/A"'),
        (b"[[1, null, 3]]", "must hold numbers, but holds null"),
        (b"[[1, 2]]", "must have shape ['n', 3], but has shape [1, 2]"),
        (b"[[1, 2, 3],]", "line 1 column"),
        (b'{"x": [[1, 2, 3]], "x": [[4, 5, 6]]}', "'x' twice"),
        (b'{"a": 1, "b": 2}', "none of them is named 'x'"),
        (b"[" * 100_000, "cannot read f"),
        (saved(np.save, X.astype(np.float64)), "must be float32, but is float64"),
        (saved(np.save, X.astype(object)), "pickled objects"),
        (saved(np.savez, x=X.astype(object)), "pickled objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(cli, save_model, data, message):
    save_model(NEGATE)
    Path("f").write_bytes(data)
    result = cli("run", "m.onnx", "--input", "x=f")
    assert (result.status, result.out) == (1, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.onnx", "cannot read absent.onnx"),
        ("m.onnx", "'x' is missing"),
        ("m.onnx --input z=x.npz", "a name from ['x']"),
        ("m.onnx --input x=absent.npy", "cannot read absent.npy"),
        ("m.onnx --input x=x.npz --input x=x.npz", "given twice"),
        ("m.onnx --inputs x.npz --shape x=1,-3", "--shape must look like"),
        ("m.onnx --inputs x.npz --threads 0", "threads must be"),
        ("m.onnx --inputs x.npz --target z80", "'z80' is unknown"),
        ("m.onnx --inputs x.npz --output x.npz", "would overwrite x.npz"),
        ("m.onnx --input x=x.npz --output link.npz", "would overwrite x.npz"),
        ("m.onnx --inputs x.npz --output m.onnx", "would overwrite m.onnx"),
        ("m.onnx --inputs x.npz --output y.txt", "ends in .npz"),
        ("m.onnx --inputs x.npz --output absent/y.npz", "no folder absent"),
    ],
)
def test_a_mistaken_command_is_explained_and_changes_nothing(cli, save_model, words, message):
    save_model(NEGATE)
    np.savez("x.npz", x=X)
    Path("link.npz").symlink_to("x.npz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli("run", *words.split())
    assert (result.status, result.out) == (1, "")
    assert message in result.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "out.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(InputError, match="No space left"):
        files.write_named(path, {"y": X})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
