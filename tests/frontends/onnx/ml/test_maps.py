"""Dictionaries as results and as feeds."""

import pickle

import numpy as np
import onnx
import pytest
from ml_models import single
from onnx import TensorProto, helper
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer

import tilewright as tw
from tilewright.api.cli.comparison import difference, relative_error
from tilewright.api.cli.job import Job
from tilewright.api.cli.run import run

SCORES = np.float32([[0.25, 0.75], [1, 0]])


def taking_a_map(operator, key_type, **attributes):
    kind = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    return single(operator, {"x": None}, types={"x": kind}, **attributes)


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [7, 3]}, {"classlabels_strings": ["no", "yes"]}])
def test_zip_map_gives_dictionaries(labels, tmp_path):
    source = single("ZipMap", {"x": SCORES}, **labels)
    model = tw.compile(source)
    model.save(tmp_path / "model.twm")
    for copy in (model, tw.load(tmp_path / "model.twm"), pickle.loads(pickle.dumps(model))):
        assert copy.run({"x": SCORES}) == onnxruntime_answer(source, {"x": SCORES})
    assert model(SCORES[:0]) == []
    with pytest.raises(tw.UnsupportedError, match=r"output 'y'.*ZipMap"):
        model.export(tmp_path / "out")


def test_the_command_line_gives_an_array_for_each_key(tmp_path):
    onnx.save(single("ZipMap", {"x": SCORES}, classlabels_int64s=[7, 3]), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", SCORES)
    run(Job(tmp_path / "model.onnx", {}, "cpu", 1), [f"x={tmp_path / 'x.npy'}"], [], tmp_path / "y.npz")
    assert {name: y.tolist() for name, y in np.load(tmp_path / "y.npz").items()} == {
        "y[7]": [0.25, 1],
        "y[3]": [0.75, 0],
    }


def test_maps_are_compared_by_key():
    assert difference([{1: 0.5, 2: 1.0}], [{2: 1.0, 1: 0.5}]) is None
    assert "0.25, not 0.5" in difference([{1: 0.25}], [{1: 0.5}])
    assert relative_error([{1: 0.25}], [{1: 0.5}]) == 0.5
    assert relative_error([{1: 0.5}], [{2: 0.5}]) == np.inf


def test_dict_vectorizer():
    source = taking_a_map("DictVectorizer", TensorProto.STRING, string_vocabulary=["a", "c", "b"])
    model, feeds = tw.compile(source), {"x": {"b": 2.0, "z": 5.0, "a": 1.5}}
    assert_same(model.run(feeds), onnxruntime_answer(source, feeds))
    assert model({}).tolist() == [[0, 0, 0]]
    with pytest.raises(tw.InputError, match="must be a dict"):
        model([1.0])


@pytest.mark.parametrize("attributes", [{"cast_to": "TO_INT64"}, {"map_form": "SPARSE", "max_map": 5}])
def test_cast_map(attributes):
    source, feeds = taking_a_map("CastMap", TensorProto.INT64, **attributes), {"x": {3: 1.5, 0: -2.0, 9: 4.0}}
    assert_same(tw.compile(source).run(feeds), onnxruntime_answer(source, feeds))
