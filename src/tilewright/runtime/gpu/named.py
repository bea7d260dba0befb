"""The GPU that a target's name stands for. One that this machine lacks is described from its architecture."""

from __future__ import annotations

import contextlib
import re

from tilewright.errors import InputError, ResourceError
from tilewright.runtime.gpu import nvrtc
from tilewright.runtime.gpu.find import present
from tilewright.target import Gpu

# By compute capability: the multiprocessors of a common card, and the KiB of shared memory that a block can have.
_ARCHITECTURES = {
    60: (56, 48),
    61: (28, 48),
    70: (80, 96),
    75: (40, 64),
    80: (108, 163),
    86: (82, 99),
    87: (16, 163),
    89: (128, 99),
    90: (132, 227),
    100: (148, 227),
    103: (148, 227),
    110: (20, 227),
    120: (170, 99),
    121: (48, 99),
}
# Any other architecture that NVRTC knows is taken to be small, with the shared memory that every card gives a block.
_UNLISTED_ARCHITECTURE = (16, 48)
_USUAL_CAPABILITY = 75  # the oldest that NVRTC 13 knows; later cards compile its source
_LEAST_OPENCL = Gpu("opencl", "OpenCL", 0, 32, 256, 32 << 10)


def gpu_named(text: str) -> Gpu | None:
    """Reads "opencl", "cuda", "cuda:sm_90", or TVM's "cuda -arch=sm_90". None for any other kind of target."""
    api, rest = re.match(r"\s*(\w*)(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
    if api not in ("cuda", "opencl"):
        return None
    if not rest.strip():
        with contextlib.suppress(ResourceError):
            return present(api)
        return _LEAST_OPENCL if api == "opencl" else _card(_USUAL_CAPABILITY)
    found = re.fullmatch(r"(?::|\s+-arch=)sm_(\d{2,3})\s*", rest)
    if api == "opencl" or found is None or not _is_known(int(found[1])):
        capabilities = sorted({*_ARCHITECTURES, *nvrtc.known_capabilities()})
        known = ", ".join(f"'cuda:sm_{capability}'" for capability in capabilities)
        raise InputError(f"the target {text!r} is unknown: use 'opencl', 'cuda' or one of {known}")
    return _card(int(found[1]))


def _is_known(capability: int) -> bool:
    return capability in _ARCHITECTURES or capability in nvrtc.known_capabilities()


def _card(capability: int) -> Gpu:
    multiprocessors, kibibytes = _ARCHITECTURES.get(capability, _UNLISTED_ARCHITECTURE)
    return Gpu("cuda", f"sm_{capability}", capability, multiprocessors, 1024, kibibytes << 10)
