"""Timing a model as a whole, and kernel by kernel."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from tilewright.runtime.runner import Runner
from tilewright.runtime.state import StateStore

SECONDS = 1.0
MIN_RUNS = 5
NOISY_SPREAD = 1.3


@dataclass(frozen=True)
class Benchmark:
    """Latency in seconds. `delta` is (T(2N) - T(N)) / N, which leaves out any fixed cost of timing."""

    median: float
    p10: float
    p90: float
    delta: float

    def __str__(self) -> str:
        median, p10, p90, delta = map(duration, astuple(self))
        return f"{median} (p10 {p10}, p90 {p90}, delta {delta})"


@dataclass(frozen=True)
class KernelProfile:
    """One use of a kernel. Its rates count the arithmetic that it really does, and each operand once."""

    name: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    seconds: float
    gflops: float
    gbytes_per_second: float


@dataclass(frozen=True)
class Profile(Sequence[KernelProfile]):
    """The kernels in the order that they run. It prints as a table, with the uses of each kernel together."""

    kernels: tuple[KernelProfile, ...]

    def __getitem__(self, at: Any) -> Any:
        return self.kernels[at]

    def __len__(self) -> int:
        return len(self.kernels)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        total = sum(kernel.seconds for kernel in self.kernels)
        yield f"{'kernel':10} {'uses':>4} {'time':>10} {'share':>6} {'GFLOP/s':>8} {'GB/s':>6}  nodes (first use)"
        for kernel, uses in merged_uses(self):
            operators = "+".join(repr(operator)[1:-1] for operator in dict.fromkeys(kernel.operators))
            nodes = ", ".join(map(repr, kernel.nodes[:2])) + ", ..." * (len(kernel.nodes) > 2)
            yield (
                f"{kernel.name:10} {uses:4} {duration(kernel.seconds):>10} {kernel.seconds / total:6.1%} "
                f"{kernel.gflops:8.1f} {kernel.gbytes_per_second:6.1f}  {operators}: {nodes}"
            )
        yield f"{'total':10} {len(self.kernels):4} {duration(total):>10}"


def merged_uses(profile: Profile) -> list[tuple[KernelProfile, int]]:
    """Each distinct kernel with its number of uses, the slowest first. It has the nodes of its first use."""
    uses: dict[str, list[KernelProfile]] = {}
    for kernel in profile:
        uses.setdefault(kernel.name, []).append(kernel)
    merged = []
    for group in uses.values():
        seconds = sum(kernel.seconds for kernel in group)
        gflops = sum(kernel.gflops * kernel.seconds for kernel in group) / seconds
        gbytes = sum(kernel.gbytes_per_second * kernel.seconds for kernel in group) / seconds
        merged.append((replace(group[0], seconds=seconds, gflops=gflops, gbytes_per_second=gbytes), len(group)))
    return sorted(merged, key=lambda item: -item[0].seconds)


def duration(seconds: float) -> str:
    return (
        f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.2f} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.1f} us"
    )


def benchmark(run: Callable[[], object], seconds: float = SECONDS) -> Benchmark:
    times = list(_repeated(lambda: _timed(run, 1), 0.7 * seconds))
    p10, median, p90 = map(float, np.percentile(times, [10, 50, 90]))
    count = max(len(times) // 7, 1)
    return Benchmark(median, p10, p90, (_timed(run, 2 * count) - _timed(run, count)) / count)


def noise_in(latency: Benchmark) -> str | None:
    """A warning, if the times are too spread out to trust."""
    if latency.p90 <= NOISY_SPREAD * latency.p10 or not latency.p10:
        return None
    return f"the machine is too noisy for these times: p90 is {latency.p90 / latency.p10:.2f} times p10"


def tally(
    runner: Runner, feeds: Mapping[str, Any], out: Sequence[Any] | None = None, state: StateStore | None = None
) -> np.ndarray:
    """Runs once, and returns the runtime's own counts for each site: nanoseconds, operations and bytes."""
    tallies = np.zeros((len(runner.executable.sites), 3), np.int64)  # of tw_tally
    runner.run(feeds, out, tallies.ctypes.data, state)
    return tallies


def profile(
    runner: Runner, feeds: Mapping[str, Any], seconds: float = SECONDS, state: StateStore | None = None
) -> Profile:
    sites, tallies = runner.executable.sites, _repeated(lambda: tally(runner, feeds, state=state), seconds)
    medians = np.median(list(itertools.islice(tallies, 1000)), axis=0).tolist()
    return Profile(
        tuple(
            KernelProfile(
                site.kernel,
                tuple(name for name, _ in site.nodes),
                tuple(operator for _, operator in site.nodes),
                nanoseconds * 1e-9,
                flops / nanoseconds,
                traffic / nanoseconds,
            )
            for site, (nanoseconds, flops, traffic) in zip(sites, medians, strict=True)
            if nanoseconds
        )
    )


def _timed(run: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        run()
    return time.perf_counter() - start


def _repeated(sample: Callable[[], Any], seconds: float) -> Iterator[Any]:
    """Samples for a while, after one that only warms up."""
    sample()
    count, end = 0, time.perf_counter() + seconds
    while count < MIN_RUNS or time.perf_counter() < end:
        yield sample()
        count += 1
