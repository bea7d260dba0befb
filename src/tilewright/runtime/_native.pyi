from collections.abc import Callable
from typing import Any

MIN_RECYCLED_BYTES: int

def allocate(bytes: int, /) -> Any:
    """Aligned memory, on huge pages if it is large, as an object with the buffer protocol."""

def allocate_result(bytes: int, /) -> Any:
    """Like `allocate`, but the memory may be that of a dropped result, and is kept as a spare when it is dropped."""

def spare_result_bytes() -> int:
    """How much memory of dropped results is being kept for later ones."""

def free_spare_results() -> None:
    """Gives that memory back now, rather than when it has lain unused for a second."""

def trim_heap() -> None:
    """Gives back the memory of freed arrays that glibc would keep."""

def create_pool(threads: int, cores: tuple[int, ...], openmp: int, /) -> int:
    """The address of a pool that lasts as long as the process. Its threads start when first needed.

    `openmp` is 0, or the address of two pointers: to GOMP_parallel and to omp_get_thread_num.
    """

def create_session(entry: int, weights: int, pool: int, inputs: int, outputs: int, blocks: int, /) -> object:
    """The memory for one call at a time of a model."""

def call(
    session: object, arrays: list[Any], host: Callable[[int, int], None] | None, tallies: int, /
) -> tuple[int, int, tuple[int, ...] | BaseException] | None:
    """Runs a model on dense arrays, its inputs and then its outputs, without the GIL.

    An output given as its rank is allocated, and replaced by (memory, shape). Returns (failure, site, details) or None.
    `host` answers the model's calls, given the number of each and the address of its frame. If it raises an exception,
    that is the details.
    """

def lend_state(session: object, table: int, count: int, /) -> None:
    """Gives the next call the `tw_state_tensor`s at an address, and the blocks of the first `count` of them."""

def return_state(session: object, commits: bool, /) -> None:
    """Leaves any lent state with its new values, or else with its old ones."""

def reserve_block(block: int, bytes: int, /) -> bool:
    """Makes the `tw_block` at an address large enough, if there is memory for that."""

def free_block(block: int, /) -> None: ...
def output_shape(session: object, output: int, rank: int, /) -> tuple[int, ...]: ...
def is_oversized(session: object, /) -> bool:
    """Whether it holds far more memory than its last call needed."""

def find_signal_thread() -> None:
    """Learns which thread handles signals. Only calls on that one then take the GIL to look for Ctrl-C."""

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

# A tensor's type of device, its device, address, type (code, bits, lanes), shape, strides unless it is dense, and
# whether it may be written.
_Described = tuple[int, int, int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]

def read_capsule(capsule: object, /) -> _Described:
    """What a DLPack capsule holds. The capsule still owns it."""

def read_exchanged(api: object, tensor: object, /) -> _Described | None:
    """A tensor, through its type's `__dlpack_c_exchange_api__`, if that can and CUDA's default stream is current."""

def make_capsule(
    owner: object, device: int, address: int, type: tuple[int, int, int], shape: tuple[int, ...], versioned: bool, /
) -> object:
    """A DLPack capsule of a dense CUDA tensor, which keeps `owner` alive."""
