"""What each part of a product's work costs a multiprocessor, in cycles."""

from __future__ import annotations

from typing import NamedTuple


class Rates(NamedTuple):
    multiply: float  # for a warp, to add one product to a sum in each thread
    row_read: float  # and to read one of the left operand's elements from shared memory
    column_read: float
    read_issue: float  # the share of those reads' time in which nothing else can be issued
    copy_issue: float  # for a byte that goes to shared memory
    step: float  # for a warp, at each barrier
    stall: float  # the share of time that a warp waits, if it has a scheduler to itself
    fetch: float  # for a byte from the second cache
    crowded_fetch: float  # more, when all multiprocessors fetch
    latency: float
    start: float  # of a block
    first_fetch: float  # the share of a step's fetching that nothing hides
    deep_fetch: float  # and more for each step that is fetched ahead
    result: float
    result_turn: float  # for each result that one thread finishes
    part: float  # for each partial result of a group
    crowding: float  # for taking all the shared memory
    warp: float  # to start one
    launch: float  # of the kernel that adds up the parts
    gather: float  # for a byte of those


# Estimates, which benchmarks/tile_rates.py can fit to a card.
PLAIN_RATES = Rates(
    0.25, 0.5, 0.5, 0.12, 0.004, 6, 0.4, 0.012, 0.02, 700, 800, 0.7, 0.1, 0.1, 20, 0.08, 500, 5, 2500, 0.06
)
TENSOR_CORE_RATES = Rates(
    0.016, 0.125, 0.0625, 0.25, 0.004, 6, 0.6, 0.012, 0.02, 700, 800, 0.7, 0.1, 0.1, 20, 0.08, 500, 5, 2500, 0.06
)
