"""`tilewright run`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilewright.api.cli import files, terminal
from tilewright.api.cli.feeds import input_files, read_feeds
from tilewright.api.cli.job import Job

_SHOWN_IN_FULL = 64  # elements


def run(job: Job, singles: Sequence[str], bundles: Sequence[Path], destination: Path | None) -> None:
    if destination is not None:
        sources = job.files + input_files(job.interface, singles, bundles)
        files.check_destination("--output", destination, [".npz"], sources)
    feeds = read_feeds(job.interface, singles, bundles)
    with terminal.progress() as progress:
        model = job.compile()
        progress("running")
        results = model.run(feeds, state=model.new_state())
    arrays: dict[str, np.ndarray] = {}
    for output, result in zip(model.outputs, results, strict=True):
        if isinstance(result, np.ndarray):
            arrays[output.name] = result
        elif result and isinstance(result, list) and isinstance(result[0], dict):
            arrays.update((f"{output.name}[{key!r}]", np.array([row[key] for row in result])) for key in result[0])
        elif result:
            arrays.update((f"{output.name}[{n}]", item) for n, item in enumerate(result))
        else:
            terminal.note(f"{output.name!r} is an empty {'optional' if result is None else 'sequence'}")
    if destination is not None:
        files.write_named(destination, arrays)
        terminal.note(f"wrote {', '.join(map(repr, arrays))} to {destination}")
    else:
        for name, array in arrays.items():
            terminal.say(_summary(name, array))


def _summary(name: str, array: np.ndarray) -> str:
    parts = [f"{name!r}: {'string' if array.dtype == object else array.dtype}{list(array.shape)}"]
    array = files.in_numpy_type(array)
    if array.size > 1 and array.dtype.kind in "iuf":
        finite = array[np.isfinite(array)]
        if finite.size:
            parts.append(f"min {finite.min():.6g}, mean {finite.mean(dtype=np.float64):.6g}, max {finite.max():.6g}")
        if finite.size < array.size:
            parts.append(f"{array.size - finite.size} NaN or infinite")
        else:
            parts[-1] += f" at {[int(i) for i in np.unravel_index(array.argmax(), array.shape)]}"
    values = np.array2string(array, max_line_width=100, precision=6, threshold=_SHOWN_IN_FULL)
    return f"{', '.join(parts)}\n{textwrap.indent(values, '  ')}"
