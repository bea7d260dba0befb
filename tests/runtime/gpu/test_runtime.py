"""The host program on a GPU: memory, control flow, work left to the CPU, failures, files, and tensors on the device."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx_cases import assert_same
from reference import parse
from small_models import noise

import tilewright as tw
from tilewright.runtime import _native
from tilewright.runtime.executable import DeviceCode, DeviceKernel
from tilewright.runtime.gpu import find, nvrtc
from tilewright.runtime.gpu.tensors import DeviceArray, borrowed, gathered

WEIGHT = noise(8, 8)
LOOKUP = """(float[n, 8] x, int64[m] rows) => (float[n, 8] y, float[m, 8] picked) {
    p = MatMul(x, w)  y = Relu(p)  picked = Gather(y, rows) }"""
# It doubles the length of a value, and stacks a sum that takes either arm of a branch.
LOOP = """(int64 n, float[k] x) => (float[] y, float[] sums) <bool go = {1}, int64 two = {2}> {
    y, sums = Loop(n, go, x) <body = b (int64 i, bool c, float[?] a) => (bool d, float[?] longer, float chosen) {
        d = Identity(c)  longer = Concat <axis = 0> (a, a)  total = ReduceSum <keepdims = 0> (a)  early = Less(i, two)
        chosen = If(early) <then_branch = t () => (float u) { u = Neg(total) },
                            else_branch = e () => (float v) { v = Identity(total) }> }> }"""
ENDLESS = """(int64 n, float[2] x) => (float[2] y) <bool go = {1}> { y = Loop(n, go, x)
    <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] s) { d = Identity(c)  s = Neg(a) }> }"""


def lookup():
    model = parse(LOOKUP)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


def feeds_of(count, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.standard_normal((count, 8), np.float32), "rows": rng.integers(0, count or 1, count // 2)}


def assert_looked_up(results, feeds):
    y = np.maximum(feeds["x"] @ WEIGHT, 0)
    assert_same(list(results), [y, y[feeds["rows"]]], 1e-4, 1e-5)


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_MB", "0")
        patch.setenv("TILEWRIGHT_RECORDS", str(tmp_path_factory.mktemp("records") / "records.jsonl"))
        return tw.compile(lookup(), target=target)


def test_sizes_come_and_go_and_results_stay_the_callers(model):
    feeds = [feeds_of(count, seed) for seed, count in enumerate([4, 4, 4, 0, 300, 4, 4, 300, 1, 0, 0, 5000, 4, 4])]
    for given, results in zip(feeds, list(map(model.run, feeds)), strict=True):
        assert all(type(result) is np.ndarray for result in results)
        assert_looked_up(results, given)


def test_arrays_larger_than_the_staging_memory(model):
    assert_looked_up(model.run(feeds := feeds_of(300_000)), feeds)


def test_known_shapes_are_replayed_without_the_host_program(model, target, monkeypatch):
    for _ in range(3):
        model.run(feeds_of(6))
    monkeypatch.delattr(_native, "call")
    if target == "cuda":
        monkeypatch.delattr("cuda.bindings.driver.cuLaunchKernelEx")  # they are all in one graph
    assert_looked_up(model.run(feeds := feeds_of(6, seed=1)), feeds)


def test_out_may_be_strided_or_an_input(model):
    feeds = feeds_of(6)
    given = {"x": feeds["x"].copy(), "rows": np.repeat(feeds["rows"], 2)[::2]}
    out = [given["x"], np.zeros((8, 3), np.float32).T]
    assert all(result is target for result, target in zip(model.run(given, out), out, strict=True))
    assert_looked_up(out, feeds)
    with pytest.raises(tw.InputError, match=r"out= needs shape \[3, 8\] for 'picked', not \[2, 8\]"):
        model.run(feeds, [out[0], np.zeros((2, 8), np.float32)])


def test_failures_are_the_cpus_and_leave_the_model_usable(model):
    on_cpu, good = tw.compile(lookup()), feeds_of(6)
    for bad in (good | {"rows": np.int64([0, 6, 1])}, good | {"x": noise(6, 7)}):
        with pytest.raises(tw.InputError) as wanted:
            on_cpu.run(bad)
        for earlier_runs in (0, 3):
            for _ in range(earlier_runs):
                assert_looked_up(model.run(good), good)
            with pytest.raises(tw.InputError) as found:
                model.run(bad)
            assert str(found.value) == str(wanted.value)
    assert_looked_up(model.run(good), good)


def test_threads_share_a_model_and_each_keeps_its_own_failure(model):
    feeds = [feeds_of(2 + 40 * (n % 3), n) for n in range(60)]
    for given in feeds[::10]:
        given["rows"][0] = 1000
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(model.run, given) for given in feeds]
    for n, (given, call) in enumerate(zip(feeds, calls, strict=True)):
        if n % 10:
            assert_looked_up(call.result(), given)
        else:
            assert isinstance(call.exception(), tw.InputError)


def test_a_saved_model_loads_and_frees_its_memory(model, target, tmp_path, monkeypatch):
    model.save(tmp_path / "model.twm")
    loaded, device, alive = tw.load(tmp_path / "model.twm"), find.device(target), weakref.WeakSet()
    allocate = device.allocate

    class Witness:
        pass

    def watched(size):
        memory = allocate(size)
        memory.witness = Witness()
        alive.add(memory.witness)
        return memory

    monkeypatch.setattr(device, "allocate", watched)
    gc.disable()  # it must not take a collection
    try:
        for _ in range(3):
            assert_looked_up(loaded.run(feeds := feeds_of(6)), feeds)
        assert alive
        del loaded
        assert not alive
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn(model):
    def refused():
        with pytest.raises(tw.ResourceError, match="spawn"):
            model.run(feeds)

    model.run(feeds := feeds_of(6))
    child = multiprocessing.get_context("fork").Process(target=refused)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_looked_up(model.run(feeds), feeds)


def test_loops_and_branches(target):
    on_gpu, on_cpu = tw.compile(parse(LOOP), target=target), tw.compile(parse(LOOP))
    for count in (5, 5, 0, 1, 9):
        feeds = {"n": np.int64(count), "x": np.float32([1, 2, count])}
        assert_same(on_gpu.run(feeds), on_cpu.run(feeds))
    assert all(kernel.seconds > 0 for kernel in on_gpu.profile(feeds | {"n": np.int64(3)}))


def test_ctrl_c_stops_a_long_loop(target):
    model, x = tw.compile(parse(ENDLESS), target=target), np.float32([1, 2])
    model(np.int64(1), x)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in (0.01, 0.02, 0.03, 0.05):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(delay, signal.raise_signal, (signal.SIGINT,)).start()
                model(np.int64(2**62), x)
            assert model(np.int64(3), x).tolist() == [-1, -2]
    finally:
        signal.signal(signal.SIGINT, before)


def test_only_routines_run_on_the_cpu_between_copies(target):
    source = parse("""(float[n] x) => (int64[1, ?] found, float[n] y) <int64[1] k = {2}, float[2] marks = {7, 8}> {
        r = Relu(x)  found = NonZero(r)  top, at = TopK(r, k)  y = ScatterElements(r, at, marks) }""")
    model = tw.compile(source, target=target)
    for x in ([1, -1, 3, 2], [-1, 5, -3, 2], [4, 1, 3, 2]):
        assert_same(model.run(feeds := {"x": np.float32(x)}), tw.compile(source).run(feeds))
    rows = {(kernel.name, operator) for kernel in model.profile(feeds) for operator in kernel.operators}
    assert {operator for name, operator in rows if name in ("download", "upload")} == {"NonZero"}
    assert any(name.startswith("kernel") and operator == "Relu" for name, operator in rows)


def test_strings_sequences_and_optionals(target):
    text = """(string[n] words, seq(float[?]) items, optional(float[2]) extra)
        => (string[n] doubled, seq(float[?]) more, bool present) <float[1] one = {1}> {
        doubled = StringConcat(words, words)  more = SequenceInsert(items, one)
        present = OptionalHasElement(extra) }"""
    on_gpu, on_cpu = tw.compile(parse(text, 20), target=target), tw.compile(parse(text, 20))
    for words, items, extra in ((["a", "bc"], [noise(3), noise(0)], noise(2)), (["d", "e"], [], None)):
        feeds = {"words": np.array(words, object), "items": items, "extra": extra}
        assert_same(on_gpu.run(feeds), on_cpu.run(feeds))


def test_too_little_device_memory(target):
    model = tw.compile(parse("(float[1] x, int64[1] size) => (float[?] y) { y = Expand(x, size) }"), target=target)
    with pytest.raises(tw.ResourceError, match=r"Expand node .* 4,398,046,511,104 bytes of device memory"):
        model(np.float32([3]), np.int64([2**40]))
    assert model(np.float32([3]), np.int64([2])).tolist() == [3, 3]


def test_a_model_for_a_card_that_is_not_here(tmp_path):
    try:
        if find.present("cuda").capability >= 120:
            pytest.skip("this machine has the card")
    except tw.ResourceError:
        pass
    model, feeds = tw.compile(lookup(), target="cuda:sm_120"), feeds_of(6)
    assert "__global__" in model.source("cuda")
    with pytest.raises(tw.ResourceError, match=r"cannot run here: .*(cuda-bindings|driver|sm_120)"):
        model.run(feeds)
    with pytest.raises(tw.UnsupportedError, match="cannot export a model for the target 'cuda'"):
        model.export(tmp_path / "folder")
    model.save(tmp_path / "one.twm")
    with pytest.raises(tw.ResourceError, match="its code for sm_120 cannot"):
        tw.load(tmp_path / "one.twm")
    model.save(tmp_path / "both.twm", targets=["cuda:sm_120", "cpu"])
    assert_looked_up(tw.load(tmp_path / "both.twm").run(feeds), feeds)


def test_load_prefers_the_gpu(model, target, tmp_path):
    model.save(tmp_path / "both.twm", targets=["cpu", target])
    assert tw.load(tmp_path / "both.twm")._variants.usual.executable.device.api == target


@pytest.mark.parametrize(
    ("api", "setting", "message"),
    [
        ("opencl", "sys.modules['pyopencl'] = None", "pip install 'tilewright[opencl]'"),
        ("cuda", "sys.modules['cuda'] = None", "pip install 'tilewright[cuda]'"),
        ("opencl", "os.environ['PYOPENCL_CTX'] = 'no such maker'", "OpenCL"),
        ("cuda", "os.environ['CUDA_VISIBLE_DEVICES'] = ''", "NVIDIA driver"),
    ],
)
def test_what_is_missing_is_named(api, setting, message):
    if "environ" in setting:
        pytest.importorskip({"opencl": "pyopencl", "cuda": "cuda.bindings"}[api])
    script = f"import os, sys; {setting}; from tilewright.runtime.gpu.find import present; present({api!r})"
    complaint = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "ResourceError" in complaint and message in complaint


def test_nvrtc_needs_no_gpu_and_names_what_it_lacks():
    if reason := nvrtc.why_not_compilable(90):
        pytest.skip(reason)

    def code(architecture, body):
        kernel = DeviceKernel("k", f'extern "C" __global__ void k(T* x) {{ {body}; }}', 1, 0, 0, 1, 0, False)
        return DeviceCode("cuda", architecture, "typedef float T;", (kernel,))

    assert nvrtc.binaries(code("sm_90", "*x = 1"))[0].startswith(b"\x7fELF")
    assert bool(nvrtc.binaries(code("sm_61", "*x = 1"))) == (nvrtc.why_not_compilable(61) is None)
    assert "NVRTC 12" in nvrtc.why_not_compilable(35)
    with pytest.raises(tw.ResourceError, match=r"cannot compile k for sm_90: .*nonsense"):
        nvrtc.binaries(code("sm_90", "nonsense"))


@pytest.mark.parametrize("versioned", [False, True])
def test_a_capsule_keeps_its_owner_while_it_lasts(versioned):
    owner = np.zeros(1)
    capsule, alive = _native.make_capsule(owner, 0, 4096, (2, 32, 1), (2, 1, 3), versioned), weakref.ref(owner)
    del owner
    assert _native.read_capsule(capsule) == (2, 0, 4096, (2, 32, 1), (2, 1, 3), None, True)
    assert alive() is not None
    del capsule
    assert alive() is None


def test_tensors_are_read_as_their_producers_describe_them():
    array = np.broadcast_to(np.zeros((4, 6), np.int16)[::-1, 1::2], (2, 4, 3))
    described = _native.read_capsule(array.__dlpack__(max_version=(1, 0)))
    assert described == (1, 0, array.ctypes.data, (0, 16, 1), (2, 4, 3), (0, -6, 2), False)
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16)[1:].T
    described = _native.read_exchanged(torch.Tensor.__dlpack_c_exchange_api__, tensor)
    assert described == (1, 0, tensor.data_ptr(), (4, 16, 1), (6, 3), (1, 6), True)


class HostMemory:
    """Stands in for a device and its queue, with the host's memory."""

    def allocate(self, size):
        data = np.arange(size // 4, dtype=np.int32)
        return SimpleNamespace(data=data, address=data.ctypes.data, size=size)

    def queue(self):
        return contextlib.nullcontext(self)

    def download(self, array, source, offset):
        ctypes.memmove(array.ctypes.data, source.address + offset, array.nbytes)

    def wait(self):
        pass


def test_a_device_arrays_memory_is_used_again_only_when_that_is_safe():
    device, spares, values = HostMemory(), deque(), np.arange(6, dtype=np.int32).reshape(2, 3)
    array = DeviceArray(values.shape, values.dtype, device, spares)
    assert_same(np.from_dlpack(array, device="cpu"), values)
    tensor = borrowed(array)
    flipped = tensor._replace(address=tensor.address + 8, shape=(3, 2), strides=(-1, 3))
    assert_same(gathered(flipped, device), values.T[::-1])
    address = array.address
    del array, flipped
    assert not spares
    del tensor
    array = DeviceArray(values.shape, values.dtype, device, spares)
    assert array.address == address
    array.__dlpack__(stream=0x1000)
    del array
    assert not spares


class TestDeviceTensors:
    @pytest.fixture
    def torch(self, cuda):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch is built without CUDA")
        return torch

    @pytest.fixture
    def model(self, torch):
        return tw.compile(lookup(), target="cuda")

    def test_they_come_in_and_go_out(self, model, torch):
        feeds = [feeds_of(count, seed) for seed, count in enumerate([6, 6, 6, 6, 0, 50])]
        kept = [model.run({name: torch.tensor(x).cuda() for name, x in given.items()}) for given in feeds]
        for given, (y, picked) in zip(feeds, kept, strict=True):
            assert y.__dlpack_device__() == (2, 0) and (y.shape, y.dtype) == (given["x"].shape, np.float32)
            assert_looked_up([torch.from_dlpack(y).cpu().numpy(), np.asarray(picked)], given)
        shared, rows = torch.from_dlpack(kept[0][0]), feeds[0]["rows"]
        wanted = pickle.loads(pickle.dumps(kept[0][0]))
        assert_looked_up(model(kept[0][0], rows), {"x": wanted, "rows": rows})
        del kept, y, picked
        for _ in range(3):
            model(-shared, rows)
        assert_same(shared.cpu().numpy(), wanted)

    def test_strides_gradients_and_out(self, model, torch):
        feeds = feeds_of(6)
        x, rows = torch.tensor(feeds["x"]).cuda(), feeds["rows"]
        shifted = torch.cat([x.new_zeros(1), x.ravel()])[1:].view(6, 8)
        for view in (x.T.contiguous().T, shifted, x.clone().requires_grad_()):
            assert_looked_up(model(view, rows), feeds)
        out = [torch.zeros(6, 8).cuda(), np.zeros((3, 8), np.float32)]
        model.run(feeds, out)
        assert_looked_up([out[0].cpu().numpy(), out[1]], feeds)
        with pytest.raises(tw.InputError, match="must be contiguous"):
            model.run(feeds, [torch.zeros(8, 6).cuda().T, out[1]])
        with pytest.raises(tw.InputError, match="'x' must be float32, but is bfloat16"):
            model(x.bfloat16(), rows)
        with pytest.raises(tw.InputError, match="'rows' is missing"):
            model.run({"x": x})
        assert_looked_up(tw.compile(lookup())(x, rows), feeds)

    @pytest.mark.parametrize("on_side_stream", [False, True])
    def test_stream_order(self, model, torch, on_side_stream):
        feeds = feeds_of(6)
        x, rows = torch.tensor(feeds["x"]).cuda(), feeds["rows"]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else torch.cuda.default_stream()):
            for _ in range(4):
                late, zeros = torch.zeros_like(x), torch.zeros_like(x)
                torch.cuda._sleep(20_000_000)
                late.copy_(x)
                results = list(map(torch.from_dlpack, model(late, rows)))
                torch.cuda._sleep(20_000_000)
                copies = [result.clone() for result in results]
                del results
                with torch.cuda.stream(torch.cuda.default_stream()):
                    model(zeros, rows)  # must not write over what is yet to be copied
                assert_looked_up([copy.cpu().numpy() for copy in copies], feeds)
