"""What `--cluster` changes for a whole model: it is compiled here, and sent as a saved file to be timed on a worker."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from tilewright.api.cli import race
from tilewright.api.cli.ceilings import Ceilings, measure_ceilings
from tilewright.api.cli.engines import afresh
from tilewright.api.cli.feeds import Feeds
from tilewright.api.cli.job import Job
from tilewright.api.cli.terminal import Progress
from tilewright.api.model import load
from tilewright.driver.variants import without_feeds
from tilewright.runtime import saved
from tilewright.runtime.measure import Benchmark, Profile, benchmark
from tilewright.runtime.threads import Threads
from tilewright.tuning.device import Device
from tilewright.tuning.devices import open_device


def device_of(
    cluster: str | None, key: str | None, tls: Path | None, insecure: bool, target: str, threads: int | None
) -> contextlib.AbstractContextManager[Device | None]:
    if cluster is None and key is None and tls is None and not insecure:
        return contextlib.nullcontext()
    return open_device(target, threads, cluster=cluster, key=key, tls=tls, insecure=insecure)


def measure(
    job: Job, device: Device, feeds: Feeds, rounds: int, with_profile: bool, progress: Progress
) -> tuple[race.RaceResult, Profile | None]:
    start = time.perf_counter()
    content = _saved(job, feeds, progress)
    seconds = time.perf_counter() - start
    progress("timing it on the device")
    turns = [race.TURN_SECONDS] * rounds
    result, profile = device.call(partial(_measure, job.path.name, content, job.threads, feeds, turns, with_profile))
    return dataclasses.replace(result, ready=seconds + result.ready), profile


def ceilings(device: Device) -> Ceilings:
    return device.call(partial(_ceilings, device.name))


def _saved(job: Job, feeds: Feeds, progress: Progress) -> bytes:
    if saved.is_saved(job.path):
        return job.path.read_bytes()
    compiler, request = job.prepare()
    overridden = [name for name in feeds if name not in job.interface.required]
    with without_feeds(), tempfile.TemporaryDirectory() as folder:
        executable = compiler.executable(dataclasses.replace(request, overridden=sorted(overridden)))
        compiler.warn_of_unused_records(executable.tuned)
        saved.save(path := Path(folder, "model.twm"), [executable], durably=False)
        return path.read_bytes()


def _measure(
    name: str, content: bytes, count: int, feeds: Feeds, turns: list[float], with_profile: bool, threads: Threads
) -> tuple[race.RaceResult, Profile | None]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content)
        start = time.perf_counter()
        model = load(path, threads=count, cores=threads.cores[:count] or None)
        run = afresh(model)
        ready, outputs = time.perf_counter() - start, run(feeds)
        times = [dataclasses.astuple(benchmark(lambda: run(feeds), seconds)) for seconds in turns]
        latency = Benchmark(*map(statistics.median, zip(*times, strict=True)))
        return race.RaceResult(ready, outputs, latency), model.profile(feeds) if with_profile else None


def _ceilings(target: str, threads: Threads) -> Ceilings:
    return measure_ceilings(target, threads.count)
