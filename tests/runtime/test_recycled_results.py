"""A result takes the memory of one that was dropped, so that filling it causes no page faults."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import parse

import tilewright as tw
from tilewright.runtime import _native
from tilewright.runtime.memory import aligned_bytes

resource = pytest.importorskip("resource")

KB, MB = 1 << 10, 1 << 20
MAX_SPARES, MAX_SPARE_BYTES = 128, 256 * MB
CALLS = 20


@pytest.fixture(autouse=True)
def no_spares():
    _native.free_spare_results()


def negation(size="n"):
    return tw.compile(parse(f"(float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}"), threads=1)


def ones(byte_count):
    return np.ones(byte_count // 4, np.float32)


def page_faults(model, inputs):
    """Counts those of a second pass over the inputs. Results are dropped in pairs, which makes glibc unmap them."""
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for x in inputs:
            results = [model(x), model(x)]
            del results
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def spares_expire():
    give_up = time.monotonic() + 30
    while _native.spare_result_bytes() and time.monotonic() < give_up:
        time.sleep(0.05)
    return not _native.spare_result_bytes()


@pytest.mark.parametrize("byte_count", [128 * KB, 900 * KB, 40 * MB])
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
def test_steady_calls_do_not_fault(byte_count, is_dynamic):
    x = ones(byte_count)
    model = negation() if is_dynamic else negation(x.size)
    assert page_faults(model, [x] * (CALLS if byte_count < MB else 2)) < CALLS
    assert _native.spare_result_bytes() >= 2 * byte_count


def test_sizes_that_vary_do_not_fault():
    sizes = np.random.default_rng(0).integers(200 * KB, 1500 * KB, CALLS)
    model, inputs = negation(), [ones(size) for size in sizes]
    page_faults(model, inputs)  # a small result may yet move to a block whose end has never been written
    assert page_faults(model, inputs) < CALLS


def test_a_spare_serves_only_results_of_about_its_size():
    model = negation()
    address = model(ones(1000 * KB)).ctypes.data
    reused = [model(ones(size * KB)).ctypes.data == address for size in (1100, 600, 300, 1200)]
    assert reused == [True, True, False, False]


@pytest.mark.parametrize("view", [lambda y: y[5:], memoryview, np.from_dlpack], ids=["slice", "buffer", "dlpack"])
def test_a_view_keeps_its_memory(view):
    model, x = negation(), ones(MB)
    kept = view(model(x))
    assert not _native.spare_result_bytes()
    model(2 * x)
    assert (np.asarray(kept) == -1).all()


def test_threads_never_share_a_result():
    model = negation()

    def keep_calling(number):
        x = number * ones(200 * KB)
        for _ in range(50):
            first, second = model(x), model(-x)
            assert (first == -number).all() and (second == number).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(keep_calling, range(1, 5)))


@pytest.mark.parametrize(("count", "byte_count"), [(2 * MAX_SPARES, 128 * KB), (8, 50 * MB)])
def test_spares_are_bounded(count, byte_count):
    results = [_native.allocate_result(byte_count) for _ in range(count)]
    del results
    assert 0 < _native.spare_result_bytes() <= min(MAX_SPARE_BYTES, 1.2 * MAX_SPARES * byte_count)


def test_weights_and_extreme_sizes_are_not_kept():
    aligned_bytes(MB, "weights")
    _native.allocate_result(KB)
    _native.allocate_result(MAX_SPARE_BYTES + 1)
    assert not _native.spare_result_bytes()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_unused_spares_are_freed_in_a_parent_and_in_its_child():
    _native.allocate_result(MB)
    child = os.fork()
    if not child:
        inherited = _native.spare_result_bytes()
        _native.allocate_result(MB)
        os._exit(0 if not inherited and _native.spare_result_bytes() and spares_expire() else 1)
    assert spares_expire()
    assert os.waitpid(child, 0)[1] == 0
