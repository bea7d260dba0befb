"""`tilewright.onnxruntime`, beside ONNX Runtime itself."""

import queue
import subprocess
import sys

import numpy as np
import onnx
import pytest
from reference import parse

import tilewright as tw
import tilewright.onnxruntime as ort

errors = ort.capi.onnxruntime_pybind11_state
X = np.float32([[1, 2], [3, 4]])
AFFINE = """(float[batch, 2] x, float[2] b, int64[?] at) => (float[batch, 2] y, float[?, ?] z)
    <float[2] w = {2, 3}, float[2] b = {1, 1}>
    { p = Mul(x, w)  y = Add(p, b)  z = Gather(y, at) }"""
FEEDS = {"x": X, "at": np.int64([1])}
Y = [[3, 7], [7, 13]]


@pytest.fixture(scope="module")
def data():
    model = parse(AFFINE)
    onnx.helper.set_model_props(model, {"characters": "abc"})
    return model.SerializeToString()


@pytest.fixture(scope="module")
def session(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_MB", "0")
        yield ort.InferenceSession(data, providers=[("CPUExecutionProvider", {"arena_extend_strategy": "any"})])


def test_the_metadata_is_onnx_runtimes(session, data):
    real = pytest.importorskip("onnxruntime").InferenceSession(data)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert list(map(str, getattr(session, method)())) == list(map(str, getattr(real, method)()))
    for name, value in vars(session.get_modelmeta()).items():
        assert value == getattr(real.get_modelmeta(), name)


def test_outputs_by_name(session):
    assert [y.tolist() for y in session.run(None, FEEDS)] == [Y, Y[1:]]
    assert [y.tolist() for y in session.run(["z", "y"], {"x": X.tolist(), "at": [0]})] == [Y[:1], Y]
    (y,) = session.run_with_ort_values(["y"], {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEEDS.items()})
    assert (y.numpy().tolist(), y.shape(), y.data_type(), y.device_name()) == (Y, [2, 2], "tensor(float)", "cpu")


def test_faults_of_a_run(session):
    with pytest.raises(ValueError, match=r"Required inputs \(\['at'\]\)"):
        session.run(None, {"x": X})
    for change, message in [
        ({"x": np.float64(X)}, "must be float32"),
        ({"q": X}, "'q'"),
        ({"at": [5]}, "out of range"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=message):
            session.run(None, FEEDS | change)
    with pytest.raises(errors.InvalidArgument, match="no output named 'p'"):
        session.run(["p"], FEEDS)
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, FEEDS, options)


def test_faults_of_a_model(tmp_path):
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    with pytest.raises(errors.NotImplemented, match="Unheard") as caught:
        ort.InferenceSession(parse("(float[1] x) => (float[1] y) { y = Unheard(x) }").SerializeToString())
    assert isinstance(caught.value, tw.UnsupportedError)


def test_a_run_in_the_background(session):
    answers = queue.Queue()
    session.run_async(["y"], FEEDS, lambda *answer: answers.put(answer), "mine")
    (y,), user_data, message = answers.get(timeout=30)
    assert (y.tolist(), user_data, message) == (Y, "mine", "")
    session.run_async(["p"], FEEDS, lambda *answer: answers.put(answer), None)
    assert "no output named" in answers.get(timeout=30)[2]


def test_bound_memory_is_read_and_written_on_each_run(session):
    x, y, binding = np.zeros_like(X), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("at", FEEDS["at"])
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x[...] = X
    session.run_with_iobinding(binding)
    assert y.tolist() == Y
    assert [result.tolist() for result in binding.copy_outputs_to_cpu()] == [Y[1:], Y]
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data

    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32))
    with pytest.raises(errors.InvalidArgument, match=r"'z' is float32\[1, 2\], but its buffer is float32\[3, 2\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(errors.NotImplemented, match="'cuda'"):
        binding.bind_output("z", "cuda")


def test_options_that_are_honoured(data, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 3, str(tmp_path / "copy.onnx")
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(np.float32([0, 1])))
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(data, options, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session._model._variants.threads.count == 3
    assert session.get_inputs()[0].shape == [2, 2]
    for one in (session, ort.InferenceSession(tmp_path / "copy.onnx")):
        assert one.run(["y"], FEEDS)[0].tolist() == [[1, 3], [1, 5]]


def test_options_that_are_refused():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(errors.NotImplemented, match=r"ep\.context_enable"):
        options.add_session_config_entry("ep.context_enable", "1")
    with pytest.raises(errors.NotImplemented, match="register_custom_ops_library"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_a_program_runs_unchanged(data, tmp_path):
    (tmp_path / "model.onnx").write_bytes(data)
    (tmp_path / "neighbour.py").write_text("FEEDS = {'x': [[1.0, 2.0]], 'at': [0]}")
    (tmp_path / "program.py").write_text(
        "import importlib.metadata, sys, neighbour, onnxruntime, tilewright.onnxruntime\n"
        "from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument\n"
        "assert onnxruntime is tilewright.onnxruntime and importlib.metadata.version('onnxruntime')\n"
        "print(__name__, onnxruntime.InferenceSession(sys.argv[1]).run(['y'], neighbour.FEEDS)[0].tolist())\n"
        "assert not any('pybind11_state' in (getattr(m, '__file__', '') or '') for m in list(sys.modules.values()))\n"
        "sys.exit(7)\n"
    )
    command = [sys.executable, "-m", "tilewright.onnxruntime", tmp_path / "program.py", tmp_path / "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (7, "__main__ [[3.0, 7.0]]"), done.stderr
