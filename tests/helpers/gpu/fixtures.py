import pytest
from gpu.emulator import emulating

import tilewright as tw
from tilewright.runtime.gpu.find import present
from tilewright.runtime.gpu.named import gpu_named


def _if_present(api):
    try:
        present(api)
    except tw.ResourceError as error:
        pytest.skip(str(error))
    return api


@pytest.fixture(scope="session", params=["opencl", "cuda"])
def target(request):
    """Each kind of GPU that this machine has."""
    return _if_present(request.param)


@pytest.fixture(scope="session")
def cuda():
    return _if_present("cuda")


@pytest.fixture(scope="session")
def opencl():
    return _if_present("opencl")


@pytest.fixture(params=["emulated-sm_90", "emulated-sm_61", "cuda"])
def card(request):
    """A target that stands for an emulated card, or for this machine's."""
    if request.param == "cuda":
        yield _if_present("cuda")
        return
    with emulating(gpu_named(request.param.replace("emulated-", "cuda:"))):
        yield "cuda"


@pytest.fixture(params=["emulated", "cuda"])
def any_card(request):
    """For random cases, which take None to choose a card to emulate."""
    return _if_present("cuda") if request.param == "cuda" else None
