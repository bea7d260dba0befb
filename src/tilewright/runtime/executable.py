"""A compiled model as plain data. `saved_fields.py` says how each field is stored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.dtypes import DType
from tilewright.ir.program import Port
from tilewright.runtime.memory import aligned_bytes

ENTRY = "tw_main"
_MAX_NAMED_NODES = 8
ExternalData = tuple[tuple[str, int, int, str], ...]  # for each tensor its file, offset, length and digest


@dataclass(frozen=True)
class TensorKind:
    dtype: str
    shape: tuple[int | None, ...]  # None for a size that each run decides


@dataclass(frozen=True)
class StatePort:
    """A tensor that is kept between calls, under the name of the input that it was."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    moved_axis: int  # which comes first in memory
    initial_offset: int | None  # of its first values among the weights, unless those are zeros


@dataclass(frozen=True)
class Site:
    """A step of the host program, as profiles and errors name it."""

    kernel: str
    nodes: tuple[tuple[str, str], ...]  # name and operator
    suspects: tuple[tuple[str, str], ...]  # those of them that data can make fail
    first_message: int = 0  # where its kernel's messages start in the model's, since a kernel numbers its own

    @property
    def where(self) -> str:
        """The start of a message about it."""
        nodes = [f"{operator} node {name!r}" for name, operator in self.suspects or self.nodes]
        return f"{', '.join(nodes[:_MAX_NAMED_NODES])}: " if nodes else ""


@dataclass(frozen=True)
class TextCall:
    """A Python function that generated code calls for work on text."""

    function: str  # its key in `TEXT_FUNCTIONS`
    keywords: dict[str, Any]
    inputs: tuple[TensorKind, ...]
    outputs: tuple[TensorKind, ...]


@dataclass(frozen=True)
class DeviceKernel:
    """It takes its pointers, then its sizes as 64-bit integers, and then, if it may fail, a pointer to two int32 and
    its site as an int32. The first failure leaves its message's number and that site there. In OpenCL each of the
    first pointers is a buffer and a 64-bit offset in bytes. The grid and the blocks have one dimension."""

    name: str
    source: str  # which follows the prelude
    threads: int  # of a block
    shared_bytes: int  # in all
    dynamic_bytes: int  # those of them that a launch must ask for
    pointers: int
    sizes: int
    may_fail: bool


@dataclass(frozen=True)
class DeviceCode:
    api: str  # "cuda" or "opencl"
    architecture: str  # such as "sm_90", or "" for OpenCL
    prelude: str
    kernels: tuple[DeviceKernel, ...]
    binaries: tuple[bytes, ...] = ()  # one for each kernel, or none if the source is to be compiled on loading

    @property
    def capability(self) -> int:
        return int(self.architecture.removeprefix("sm_") or 0)


@dataclass(frozen=True)
class Executable:
    triple: str
    processor: str
    instruction_set: str
    threads: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    output_tensors: tuple[TensorKind, ...]
    strings: tuple[str, ...]
    messages: tuple[str, ...]  # failure n at a site has message `first_message + n - 1`
    sites: tuple[Site, ...]
    calls: tuple[TextCall, ...]
    block_count: int
    objects: tuple[bytes, ...]
    weights: np.ndarray
    tuned: tuple[bool, ...] = ()  # for each distinct kernel, whether tuning records had it
    defaults: tuple[str, ...] = ()  # inputs that were compiled in, at their stored values
    external_data: ExternalData = ()  # where the weights came from, if not from the model's own file
    extensions: tuple[str, ...] = ()  # of the instruction set, that the code uses
    device: DeviceCode | None = None  # the kernels, if they run on a GPU
    warnings: tuple[str, ...] = ()  # that compiling it gave
    draws: bool = False  # whether the code takes the random state, after the tensors of its inputs
    seed: int | None = None  # that the model was compiled with; the code does not depend on it
    states: tuple[StatePort, ...] = ()

    @property
    def input_count(self) -> int:
        """How many tensors the code takes."""
        return sum(port.tensor_count for port in self.inputs) + self.draws

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Unpickled arrays are not aligned as generated code expects, and joblib's are views of a temporary file."""
        weights = aligned_bytes(fields["weights"].size, "the weights")
        weights[...] = fields["weights"]
        vars(self).update(fields, weights=weights)
