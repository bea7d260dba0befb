from typing import Any

def allocate(bytes: int, /) -> Any:
    """Aligned memory, on huge pages if it is large, as an object with the buffer protocol."""

def create_pool(threads: int, cores: tuple[int, ...], openmp: int, /) -> int:
    """The address of a pool that lasts as long as the process. Its threads start when first needed.

    `openmp` is 0, or the address of two pointers: to GOMP_parallel and to omp_get_thread_num.
    """

def create_session(entry: int, weights: int, pool: int, inputs: int, outputs: int, blocks: int, /) -> object:
    """The memory for one call at a time of a model."""

def call(session: object, arrays: list[Any], host: int, tallies: int, /) -> tuple[int, int, tuple[int, ...]] | None:
    """Runs a model on dense arrays, its inputs and then its outputs, without the GIL.

    An output given as its rank is allocated, and replaced by (memory, shape). Returns (failure, site, details) or None.
    """

def output_shape(session: object, output: int, rank: int, /) -> tuple[int, ...]: ...
def usable_cores() -> int: ...
def allowed_cores() -> tuple[int, ...]:
    """Those that this thread may be pinned to, one thread of each physical core first."""

def cache_bytes(level: int, /) -> int: ...
def processor_extensions() -> int:
    """A bit for each of `target.EXTENSIONS` that this processor has."""

def evict(array: Any, /) -> None:
    """Drops a dense array from the processor's caches."""

def checksum(array: Any, /) -> int:
    """What an exported model checks its weights by."""
