import pytest

import tilewright as tw
from tilewright.runtime.gpu.find import present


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
