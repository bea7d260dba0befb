"""All that differs between CUDA and OpenCL. Each prelude defines the same names, and the printer uses only those."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class Dialect:
    """Each field but the first is a template."""

    file: str
    head: str
    output: str  # parameters; CUDA would read an input through the wrong cache if it were declared as a weight is
    input: str
    weight: str
    pointer: str  # a statement that makes the pointer to one of those
    barrier: str
    copy: str
    max_static_bytes: float  # of shared memory; more must be asked for at the launch

    @property
    def prelude(self) -> str:
        return resources.files(__package__).joinpath(self.file).read_text()


_BUFFER = "__global char *{name}memory, i64 {name}offset"
DIALECTS = {
    "cuda": Dialect(
        "prelude.cu",
        'extern "C" __global__ void __launch_bounds__({threads}) {name}',
        "{type} *__restrict__ {name}",
        "const {type} *{name}",
        "const {type} *__restrict__ {name}",
        "",
        "__syncthreads();",
        "copy<{count}>(&{target}, &{source}, {condition});",
        48 << 10,
    ),
    "opencl": Dialect(
        "prelude.cl",
        "__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}",
        _BUFFER,
        _BUFFER,
        _BUFFER,
        "__global {type} *{name} = (__global {type} *)({name}memory + {name}offset);",
        "barrier(CLK_LOCAL_MEM_FENCE);",
        "vstore{count}({condition} ? vload{count}(0, &{source}) : ({type})0, 0, &{target});",
        float("inf"),
    ),
}
