from typing import Any

def allocate(bytes: int, /) -> Any:
    """Aligned memory, on huge pages if it is large, as an object with the buffer protocol."""

def create_pool(threads: int, /) -> int:
    """The address of a pool that lasts as long as the process. Its threads start when first needed."""

def create_session(entry: int, weights: int, pool: int, inputs: int, outputs: int, blocks: int, /) -> object:
    """The memory for one call at a time of a model."""

def call(session: object, arrays: list[Any], host: int, tallies: int, /) -> tuple[int, int, tuple[int, ...]] | None:
    """Runs a model on dense arrays, its inputs and then its outputs, without the GIL.

    An output given as its rank is allocated, and replaced by (memory, shape). Returns (failure, site, details) or None.
    """

def output_shape(session: object, output: int, rank: int, /) -> tuple[int, ...]: ...
def usable_cores() -> int: ...
def cache_bytes(level: int, /) -> int: ...
def evict(array: Any, /) -> None:
    """Drops a dense array from the processor's caches."""

def symbols() -> dict[str, int]:
    """The addresses of the functions that generated code calls."""
