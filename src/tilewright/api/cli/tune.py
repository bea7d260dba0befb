"""`tilewright tune`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path

from tilewright.api import tuning
from tilewright.api.cli import remote, report, terminal
from tilewright.api.cli.ceilings import measure_ceilings
from tilewright.api.cli.feeds import read_feeds
from tilewright.api.cli.job import Job
from tilewright.errors import InputError
from tilewright.runtime.files import refuse_overwriting
from tilewright.runtime.measure import duration
from tilewright.tuning.tuner import Trial

LOG_SECONDS = 10.0  # between lines of progress, where there is no terminal to redraw


def tune(job: Job, seconds: float | None, trials: int | None, page: Path | None) -> None:
    if page is not None:
        report.check_destination(page, job.files)
    if job.records is not None:
        refuse_overwriting("--records", job.records, job.calibration)  # the tuner guards the model's own files
    done: list[Trial] = []
    try:
        with terminal.progress(LOG_SECONDS) as progress:
            progress("finding the model's kernels")
            result = tuning.tune(
                job.path,
                shapes=job.shapes,
                target=job.target,
                threads=job.threads,
                precision=job.precision,
                calibration=job.calibration_feeds,
                records=job.records,
                seconds=seconds,
                trials=trials,
                callbacks=[done.append, _status(done, progress)],
                cluster=job.device,
            )
    except KeyboardInterrupt:
        terminal.note(f"interrupted after {terminal.counted(len(done), 'trial')}, which are kept in {job.records}")
        if page is not None:
            report.write(page, job, [report.summary({"trials": str(len(done))}), *report.tuning_sections(done)])
        raise
    figures = {
        "before": duration(result.before),
        "after": duration(result.after),
        "speed-up": f"{result.before / result.after:.2f}x" if result.after else "none",
        "trials": str(result.trials),
        "failed": str(result.invalid),
    }
    terminal.say_table([list(figures), list(figures.values())])
    terminal.note(f"the records are in {job.records}: pass that to --records, or to `records=` in Python")
    if job.device:
        terminal.note(f"they apply with --target {shlex.quote(result.target)} --threads {result.threads}")
    if page is not None:
        report.write(page, job, [report.summary(figures), *report.tuning_sections(done), *_kernel_sections(job)])


def _status(done: list[Trial], progress: Callable[[str], None]) -> Callable[[Trial], None]:
    def show(trial: Trial) -> None:
        failed = sum(earlier.error is not None for earlier in done)
        counts = terminal.counted(len(done), "trial")
        if failed:
            counts += f", {failed} failed"
        progress(f"{counts}; estimated latency {duration(trial.estimate)}; tuning {trial.task.name}")

    return show


def _kernel_sections(job: Job) -> list[str]:
    try:
        feeds = read_feeds(job.interface, (), (), fill=True)
        with terminal.progress() as progress:
            if job.device:
                _, profile = remote.measure(job, job.device, feeds, rounds=1, with_profile=True, progress=progress)
                assert profile is not None
                return report.kernel_sections(profile, remote.ceilings(job.device))
            model = job.compile()
            progress("timing each kernel")
            return report.kernel_sections(model.profile(feeds), measure_ceilings(job.target, job.threads))
    except InputError as error:
        terminal.note(f"the report has no times per kernel, as the model does not run on random inputs: {error}")
        return []
