"""The rates from which `tiles.cycles` estimates the time of a matmul."""

from __future__ import annotations

from typing import NamedTuple


class Rates(NamedTuple):
    """What each kind of work costs one multiprocessor. A rate is in cycles, unless its name ends in `share`."""

    fma: float  # for a warp to add one product to one accumulator in each thread
    row_read: float  # for a warp to read one element of the left operand from shared memory
    column_read: float  # and one of the right operand
    read_issue_share: float  # of the time of those reads, during which nothing else can be issued
    copy_issue: float  # to issue the copy of one byte to shared memory
    barrier: float  # for each warp, in each K block
    stall_share: float  # of a warp's time, spent waiting if it has a warp scheduler to itself
    fetch: float  # for a byte from L2
    contended_fetch: float  # extra for that byte, when all the multiprocessors are fetching
    fetch_latency: float
    block_start: float
    first_fetch_share: float  # of the first K block's fetch, which nothing hides
    prefetch_share: float  # extra for each K block that is fetched ahead
    result: float  # for each result of a block
    result_per_thread: float  # for each result that one thread finishes
    group_result: float  # for each partial result of a K group
    full_shared_memory: float  # for leaving no room in which the next kernel could start early
    warp_start: float
    split_k_launch: float  # of the kernel that adds up the partial results of split-K
    split_k_byte: float  # for a byte of those partial results


# These are estimates, fitted to no card. benchmarks/tile_rates.py can fit them to one.
FMA_RATES = Rates(
    fma=0.25,
    row_read=0.5,
    column_read=0.5,
    read_issue_share=0.12,
    copy_issue=0.004,
    barrier=6,
    stall_share=0.4,
    fetch=0.012,
    contended_fetch=0.02,
    fetch_latency=700,
    block_start=800,
    first_fetch_share=0.7,
    prefetch_share=0.1,
    result=0.1,
    result_per_thread=20,
    group_result=0.08,
    full_shared_memory=500,
    warp_start=5,
    split_k_launch=2500,
    split_k_byte=0.06,
)
TENSOR_CORE_RATES = FMA_RATES._replace(
    fma=0.016, row_read=0.125, column_read=0.0625, read_issue_share=0.25, stall_share=0.6
)
