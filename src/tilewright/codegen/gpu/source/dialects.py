"""All that differs between CUDA and OpenCL. Each prelude defines the same names, and the printer uses only those."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The text that differs for one API. The strings after the first are templates for `str.format`."""

    prelude_file: str
    signature: str
    # An input is not declared as a weight is, since CUDA would then read it through the read-only cache.
    output_parameter: str
    input_parameter: str
    weight_parameter: str
    pointer_setup: str  # a statement that makes a typed pointer of a parameter, if one is needed
    barrier: str
    copy: str
    max_static_bytes: float  # of shared memory; more must be asked for at the launch

    @property
    def prelude(self) -> str:
        return resources.files(__package__).joinpath(self.prelude_file).read_text()


_OPENCL_BUFFER = "__global char *{name}memory, i64 {name}offset"
DIALECTS = {
    "cuda": Dialect(
        prelude_file="prelude.cu",
        signature='extern "C" __global__ void __launch_bounds__({threads}) {name}',
        output_parameter="{type} *__restrict__ {name}",
        input_parameter="const {type} *{name}",
        weight_parameter="const {type} *__restrict__ {name}",
        pointer_setup="",
        barrier="__syncthreads();",
        copy="copy<{count}>(&{target}, &{source}, {condition});",
        max_static_bytes=48 << 10,
    ),
    "opencl": Dialect(
        prelude_file="prelude.cl",
        signature="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}",
        output_parameter=_OPENCL_BUFFER,
        input_parameter=_OPENCL_BUFFER,
        weight_parameter=_OPENCL_BUFFER,
        pointer_setup="__global {type} *{name} = (__global {type} *)({name}memory + {name}offset);",
        barrier="barrier(CLK_LOCAL_MEM_FENCE);",
        copy="vstore{count}({condition} ? vload{count}(0, &{source}) : ({type})0, 0, &{target});",
        max_static_bytes=float("inf"),
    ),
}
