"""`tilewright compile` and `tilewright export`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tilewright.api.cli import files, terminal
from tilewright.api.cli.job import Job
from tilewright.driver.export import folder
from tilewright.driver.variants import without_feeds
from tilewright.runtime import saved


def save(job: Job, targets: Sequence[str], path: Path) -> None:
    files.check_destination("--output", path, [saved.SUFFIX], job.files)
    saved.refuse_other_file(path)
    with terminal.progress(), without_feeds():
        compiler, request = job.prepare()
        saved.save(path, compiler.executables(request, targets))
    terminal.note(f"saved {path}, for {', '.join(targets)}")


def export(job: Job, path: Path, name: str) -> None:
    with terminal.progress(), without_feeds():
        folder.export(*job.prepare(), path, name)
    terminal.note(f"exported {name} to {path}: run `make` there")
