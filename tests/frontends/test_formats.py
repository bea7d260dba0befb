"""A path is told by its content, and one that holds no model is explained. None of this needs a framework."""

import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from small_network import PIXELS, assert_dense, dense

import tilewright as tw
from tilewright.frontends.formats import MxnetCheckpoint, identify

PARAMS = struct.pack("<4Q", 0x112, 0, 0, 0)
SYMBOL = json.dumps({"nodes": [], "arg_nodes": [], "heads": []}).encode()


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"")
    return file.getvalue()


def written(save):
    save(file := io.BytesIO(), np.zeros(3))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"weight": [1.0]}), "Python pickle"),
        (struct.pack("<Q", 16) + b'{"w":{"dtype":1}}', "safetensors.*export"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (written(np.save), "NumPy"),
        (written(np.savez), "NumPy"),
        (zipped("model.onnx"), "zip archive: unpack"),
        (zipped("m/data.pkl", "m/constants.pkl"), "TorchScript"),
        (zipped("m/data.pkl")[:40], "cut short"),
        (b'{\n  "architectures": ["BertModel"]}', "JSON"),
        (b"\n\n\n<!DOCTYPE html>", "web page"),
        (PARAMS, "MXNet's weights, with no download-symbol.json"),
        (SYMBOL, "MXNet symbol with no download-0000.params"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_model(tmp_path, content, message):
    (tmp_path / "download").write_bytes(content)
    for attempt in (tw.compile, tw.tasks, tw.from_tensorflow):
        with pytest.raises(tw.ModelError, match=f"download is .*{message}"):
            attempt(tmp_path / "download")


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_state_dict_is_explained(tmp_path, as_zip):
    torch = pytest.importorskip("torch", reason="needs the extra `torch`")
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "weights.pth", _use_new_zipfile_serialization=as_zip)
    with pytest.raises(tw.ModelError, match=r"weights\.pth is .*state dict.*torch\.export"):
        tw.compile(tmp_path / "weights.pth")


@pytest.mark.parametrize("name", ["model.pb", "model.pt2", "saved_model.pb", "model.tflite"])
def test_onnx_under_any_name(tmp_path, name):
    (tmp_path / name).write_bytes(dense().SerializeToString())
    assert_dense(tw.compile(tmp_path / name)(PIXELS))
    with pytest.raises(tw.ModelError, match="not in one of TensorFlow's formats"):
        tw.from_tensorflow(tmp_path / name)


def test_a_folder_is_looked_into(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(tw.ModelError, match="weights but no graph"):
        tw.compile(tmp_path)
    (tmp_path / "encoder.onnx").touch()
    with pytest.raises(tw.ModelError, match=r"such as encoder\.onnx"):
        tw.compile(tmp_path)


def test_an_mxnet_checkpoint_is_found_from_any_of_its_names(tmp_path):
    (symbol := tmp_path / "r[1]-50-symbol.json").write_bytes(SYMBOL)
    (params := tmp_path / "r[1]-50-0007.params").write_bytes(PARAMS)
    for path in (symbol, params, tmp_path / "r[1]-50"):
        assert identify(path, "") == MxnetCheckpoint(symbol, params)
    (tmp_path / "r[1]-50-0008.params").write_bytes(PARAMS)
    assert identify(params, "") == MxnetCheckpoint(symbol, params)
    with pytest.raises(tw.InputError, match=r"2 epochs.*0008"):
        tw.compile(symbol)
