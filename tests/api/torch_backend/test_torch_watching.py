"""How the backend notices that a weight it compiled in has changed."""

import ctypes
import os

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch_checks import randn  # noqa: E402

from tilewright.api.torch_backend import watching, written_pages  # noqa: E402
from tilewright.api.torch_backend.watching import Watch  # noqa: E402

SIZE = 50_000  # many pages, the first and last of them shared with other allocations


@pytest.fixture(params=["kernel", "digests"])
def each_method(request, monkeypatch):
    if request.param == "digests":
        monkeypatch.setattr(written_pages, "_recorder", lambda process: None)


def raw_view(tensor):
    """PyTorch cannot know of this one."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


@pytest.mark.usefixtures("each_method")
@pytest.mark.parametrize("view_of", [raw_view, np.from_dlpack, torch.Tensor.numpy])
@pytest.mark.parametrize("position", [0, SIZE // 2, -1])
def test_a_write_through_an_earlier_view_is_noticed(view_of, position):
    weights = [randn(SIZE)]
    view, watch = view_of(weights[0]), Watch(weights, [0])
    view[position] *= 1  # a write, but no change
    assert watch.finds_unchanged(weights) and watch.finds_unchanged(weights)
    view[position] += 1
    assert not watch.finds_unchanged(weights)


def test_a_later_watch_does_not_hide_a_write_from_an_earlier_one():
    weights = [randn(SIZE)]
    first = Watch(weights, [0])
    weights[0][SIZE // 2] += 1
    second = Watch(weights, [0])
    assert second.finds_unchanged(weights) and not first.finds_unchanged(weights)


@pytest.mark.usefixtures("each_method")
def test_a_storage_may_be_freed_and_filled_again():
    weights = [randn(SIZE)]
    watch, storage = Watch(weights, [0]), weights[0].untyped_storage()
    storage.resize_(0)
    assert not watch.finds_unchanged(weights)
    storage.resize_(4 * SIZE)
    weights[0].copy_(randn(SIZE))
    assert watch.finds_unchanged(weights)
    weights[0].fill_(1)
    assert not watch.finds_unchanged(weights)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_notices_its_own_writes():
    weights = [randn(SIZE)]
    view, watch = raw_view(weights[0]), Watch(weights, [0])
    if not (child := os.fork()):
        try:
            view[SIZE // 2] += 1
            os._exit(watch.finds_unchanged(weights))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert watch.finds_unchanged(weights)


@pytest.mark.skipif(written_pages._recorder(os.getpid()) is None, reason="the system does not record written pages")
def test_a_call_reads_only_the_ends_of_a_large_weight(monkeypatch):
    weights, read, digest = [randn(20 * SIZE)], [], watching._digest
    watch = Watch(weights, [0])
    weights[0].sum()
    monkeypatch.setattr(watching, "_digest", lambda parts: read.extend(parts) or digest(parts))
    assert watch.finds_unchanged(weights)
    assert sum(part.nbytes for part in read) < weights[0].nbytes // 20
