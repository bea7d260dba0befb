"""`tilewright bench`."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.cli import remote, report, terminal
from tilewright.api.cli.ceilings import measure_ceilings
from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.engines import loaders, require_peer
from tilewright.api.cli.feeds import input_files, read_feeds
from tilewright.api.cli.job import Job
from tilewright.api.cli.race import RaceResult, race
from tilewright.errors import InputError
from tilewright.runtime.measure import Profile, duration, noise_in

ROUNDS = 3


def bench(
    job: Job,
    singles: Sequence[str],
    bundles: Sequence[Path],
    against: str,
    profile: bool,
    as_json: bool,
    page: Path | None,
) -> None:
    peers = list(dict.fromkeys(against.replace(",", " ").split()))
    if peers and job.device:
        raise InputError("a worker runs only tilewright's code, so --against cannot go with --cluster")
    for peer in peers:
        require_peer(peer)
    if page is not None:
        report.check_destination(page, job.files + input_files(job.interface, singles, bundles))
    feeds = read_feeds(job.interface, singles, bundles, fill=True)
    shapes = {name: x.shape for name, x in feeds.items() if isinstance(x, np.ndarray)}
    job = job.with_default_shapes({name: shape for name, shape in shapes.items() if name in job.interface.required})
    with terminal.progress() as progress:
        if job.device:
            result, kernels = remote.measure(job, job.device, feeds, ROUNDS, profile or bool(page), progress)
            results = {"tilewright": result}
        else:
            results = race(loaders(job, ["tilewright", *peers]), feeds, ROUNDS, progress)
            kernels = job.compile().profile(feeds) if profile or page else None
    if noise := noise_in(results["tilewright"].latency):
        terminal.note(f"warning: {noise}")
    if page is not None and kernels is not None:
        latencies = report.summary(
            {f"latency in {engine}": duration(result.latency.median) for engine, result in results.items()}
        )
        roofs = remote.ceilings(job.device) if job.device else measure_ceilings(job.target, job.threads)
        report.write(page, job, [latencies, *report.kernel_sections(kernels, roofs)])
    kernels = kernels if profile else None
    if as_json:
        setting = {"model": str(job.path), "target": job.target, "threads": job.threads, "shapes": shapes}
        terminal.say(json.dumps(setting | _figures(results, kernels), indent=2))
        return
    where = f", on a worker with {job.target}" if job.device else ""
    terminal.say(f"{job.path}, {terminal.counted(job.threads, 'thread')}{where}")
    terminal.say_table(_table(results))
    if kernels is not None:
        terminal.say(f"\n{kernels}")


def _table(results: Mapping[str, RaceResult]) -> list[list[str]]:
    ours = results["tilewright"]
    rows = [["engine", "median", "p10", "p90", "delta", "ready in", "relative time", "difference"]]
    for engine, result in results.items():
        times = map(duration, (*dataclasses.astuple(result.latency), result.ready))
        error = "" if result is ours else f"{relative_error(ours.outputs, result.outputs):.0e}"
        rows.append([engine, *times, f"{result.latency.median / ours.latency.median:.2f}", error])
    return rows if len(results) > 1 else [row[:-2] for row in rows]


def _figures(results: Mapping[str, RaceResult], kernels: Profile | None) -> dict[str, Any]:
    engines = {}
    for engine, result in results.items():
        error = relative_error(results["tilewright"].outputs, result.outputs)
        extra = {"ready": result.ready, "difference": error if math.isfinite(error) else None}
        engines[engine] = dataclasses.asdict(result.latency) | extra
    return {"engines": engines} | ({} if kernels is None else {"profile": list(map(dataclasses.asdict, kernels))})
