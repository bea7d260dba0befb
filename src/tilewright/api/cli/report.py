"""`--report`: one HTML page that needs no script and no network."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright import __version__
from tilewright.api.cli import files, terminal
from tilewright.api.cli.ceilings import Ceilings
from tilewright.api.cli.charts import Chart, Scale, text
from tilewright.api.cli.job import Job
from tilewright.runtime.files import writing
from tilewright.runtime.measure import KernelProfile, Profile, duration, merged_uses

if TYPE_CHECKING:
    from tilewright.tuning.tuner import Trial

MAX_NAMED_NODES = 2


def check_destination(path: Path, sources: Sequence[Path]) -> None:
    files.check_destination("--report", path, (".html", ".htm"), sources)


def write(path: Path, job: Job, sections: Sequence[str]) -> None:
    style = resources.files("tilewright.api.cli").joinpath("report.css").read_text("utf-8")
    setting = f"target {job.target}, {terminal.counted(job.threads, 'thread')}, tilewright {__version__}"
    page = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>{text(job.path.name)}</title>\n<link rel="icon" href="data:,">\n<style>\n{style}</style>',
        f"<h1>{text(job.path.name)}</h1>\n<p>{text(setting)}</p>",
        *sections,
        "</html>\n",
    ]
    with writing(path) as file:
        file.write("\n".join(page).encode())
    terminal.note(f"wrote {path}")


def summary(figures: dict[str, str]) -> str:
    items = (f"<div><dt>{text(name)}</dt><dd>{text(value)}</dd></div>" for name, value in figures.items())
    return f"<dl>{''.join(items)}</dl>"


def kernel_sections(profile: Profile, ceilings: Ceilings) -> list[str]:
    kernels = merged_uses(profile)
    return [_roofline([kernel for kernel, _ in kernels], ceilings), _kernel_table(kernels)] if kernels else []


def tuning_sections(trials: Sequence[Trial]) -> list[str]:
    if not trials:
        return []
    by_task: dict[str, list[Trial]] = {}
    for trial in trials:
        by_task.setdefault(trial.task.name, []).append(trial)
    curves = map(_task_curve, sorted(by_task.values(), key=len, reverse=True))
    return [
        "<h2>Tuning</h2>",
        "<p>The model's latency, estimated from each kernel's best time so far. It is rough until all have one.</p>",
        f'<figure class="main">{_estimate_curve(trials)}</figure>',
        "<h2>Tuning, kernel by kernel</h2>",
        "<p>Each dot is a trial. The solid line is the fastest so far, and the dashed one the default schedule.</p>",
        '<div class="multiples">',
        *curves,
        "</div>",
    ]


def _kernel_table(kernels: Sequence[tuple[KernelProfile, int]]) -> str:
    total, longest = sum(kernel.seconds for kernel, _ in kernels), kernels[0][0].seconds
    heads = "".join(f"<th>{head}</th>" for head in ("Kernel", "Time", "Share", "GFLOP/s", "GB/s"))
    rows = []
    for kernel, uses in kernels:
        nodes = ", ".join(kernel.nodes[:MAX_NAMED_NODES])
        if len(kernel.nodes) > MAX_NAMED_NODES:
            nodes += ", ..."
        figures = (
            duration(kernel.seconds),
            f"{kernel.seconds / total:.1%}",
            f"{kernel.gflops:.1f}",
            f"{kernel.gbytes_per_second:.1f}",
        )
        rows.append(
            f"<tr><td>{_named(kernel.name, uses, kernel.operators)}"
            f'<div class="bar" style="width:{kernel.seconds / longest:.1%}"></div><small>{text(nodes)}</small></td>'
            f"{''.join(f'<td>{figure}</td>' for figure in figures)}</tr>"
        )
    intro = f"<h2>Time per kernel</h2>\n<p>{duration(total)} in all. Each row adds up the uses of one kernel.</p>"
    return "\n".join([intro, f"<table>\n<tr>{heads}</tr>", *rows, "</table>"])


def _roofline(kernels: Sequence[KernelProfile], ceilings: Ceilings) -> str:
    peak, bandwidth = max(ceilings.gflops, *(kernel.gflops for kernel in kernels)), ceilings.gbytes_per_second
    points = {k: (k.gflops / k.gbytes_per_second, k.gflops) for k in kernels if k.gflops and k.gbytes_per_second}
    ridge = peak / bandwidth
    intensities = [ridge / 2, ridge * 4, *(intensity for intensity, _ in points.values())]
    x = Scale.logarithmic("operations per byte", min(intensities), max(intensities))
    rates = [x.ticks[0] * bandwidth, peak * 1.5, *(rate for _, rate in points.values())]
    chart = Chart("A roofline of the kernels", x, Scale.logarithmic("GFLOP/s", min(rates), max(rates)))
    chart.line([(x.ticks[0], x.ticks[0] * bandwidth), (ridge, peak), (x.ticks[-1], peak)], "roof")
    total = sum(kernel.seconds for kernel in kernels)
    for kernel, point in points.items():
        share = kernel.seconds / total
        tip = f"{kernel.name} ({_joined(kernel.operators)}): {share:.1%} of the time, {kernel.gflops:.1f} GFLOP/s"
        chart.dot(point, 2 + 16 * math.sqrt(share), "kernel", tip)
    return (
        f"<h2>Roofline</h2>\n<p>The roof is what compiled code reaches here: {bandwidth:.0f} GB/s reading memory, and "
        f"{peak:.0f} GFLOP/s, the best of a float32 matrix product and these kernels. "
        "A kernel above the slope has its data in cache. "
        "Larger dots take more of the time; point at one for its name. Kernels that only move data are left out.</p>\n"
        f'<figure class="main">{chart}</figure>'
    )


def _estimate_curve(trials: Sequence[Trial]) -> Chart:
    unit, size = _unit(trials[-1].estimate)
    estimates = [trial.estimate / size for trial in trials]
    y = Scale.linear(unit, min(estimates) * 0.98, max(estimates) * 1.02)
    chart = Chart("The estimated latency after each trial", Scale.linear("trials", 0, len(trials), 1), y, 220)
    chart.steps(list(enumerate([estimates[0], *estimates])), "best")
    return chart


def _task_curve(trials: Sequence[Trial]) -> str:
    task = trials[0].task
    ratios = {n: t.seconds / t.baseline for n, t in enumerate(trials, 1) if t.seconds and t.baseline}
    caption = f"<figure><figcaption>{_named(task.name, task.count, task.operators)}<br><small>"
    if not ratios:
        return f"{caption}No trial succeeded: {text(trials[0].error)}</small></figcaption></figure>"
    best = list(itertools.accumulate(ratios.values(), min, initial=1.0))
    y = Scale.logarithmic("time, relative to the default", best[-1], max(1, *ratios.values()))
    chart = Chart(f"The trials of {task.name}", Scale.linear("trials", 0, len(trials), 1), y, 200)
    chart.line([(0, 1), (len(trials), 1)], "default")
    for n, ratio in ratios.items():
        chart.dot((n, ratio), 3, "trial", f"trial {n}: {ratio:.2f}")
    chart.steps(list(zip([0, *ratios], best, strict=True)), "best")
    default = duration(statistics.median(trial.baseline for trial in trials if trial.baseline))
    failures = f", {len(trials) - len(ratios)} failed" if len(ratios) < len(trials) else ""
    return f"{caption}default {default}, best {best[-1]:.2f} of that{failures}</small></figcaption>{chart}</figure>"


def _unit(seconds: float) -> tuple[str, float]:
    return ("seconds", 1) if seconds >= 1 else ("milliseconds", 1e-3) if seconds >= 1e-3 else ("microseconds", 1e-6)


def _named(name: str, uses: int, operators: Sequence[str]) -> str:
    return f"<b>{text(name)}</b>{f' &times;{uses}' * (uses != 1)} {text(_joined(operators))}"


def _joined(operators: Sequence[str]) -> str:
    return " + ".join(dict.fromkeys(operators))
