"""Tuning records: JSON lines, each a trial of a schedule or the choice of one. `docs/tuning.md` has the format."""

from __future__ import annotations

import codecs
import hashlib
import json
import math
import os
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from tilewright.errors import InputError
from tilewright.ir.graph import Type
from tilewright.ir.kernel import Kernel
from tilewright.ir.printer import formula
from tilewright.target import Target

VERSION = 1
CLEAR_GAIN = 0.96  # a schedule that no model has confirmed must beat its baseline by this much
Steps = tuple[tuple[Any, ...], ...]
RecordsPath = str | os.PathLike[str] | None
Choices = Mapping[str, Steps | None]  # by kernel


@dataclass(frozen=True)
class Record:
    """A "trial" has a time beside its baseline's, or an error. A "choice" settles a kernel's schedule: no steps at
    all stand for the default."""

    kind: str
    kernel: str
    target: str
    threads: int
    steps: Steps | None
    seconds: float | None = None
    baseline: float | None = None
    error: str | None = None
    knobs: Mapping[str, Any] = field(default_factory=dict)
    features: Mapping[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.seconds / self.baseline if self.seconds and self.baseline else math.inf


class Standing(NamedTuple):
    ratio: float  # of its time to the baseline's, drawn toward 1 while its trials are few
    repeats: int
    trial: Record

    @property
    def is_clear(self) -> bool:
        return self.repeats > 1 and self.ratio < CLEAR_GAIN


def standings(records: Iterable[Record]) -> list[Standing]:
    """The schedules that were tried and never failed, from the fastest."""
    trials: dict[Steps | None, list[Record]] = {}
    for record in records:
        if record.kind == "trial":
            trials.setdefault(record.steps, []).append(record)
    found = [
        Standing(statistics.median(t.ratio for t in same) ** (len(same) / (len(same) + 0.5)), len(same), same[0])
        for same in trials.values()
        if all(trial.ratio < math.inf for trial in same)
    ]
    return sorted(found, key=lambda standing: standing.ratio)


def kernel_key(kernel: Kernel) -> str:
    """The same for equal kernels of any model, in any process."""
    lines = [f"{buffer}: {Type(buffer.shape, buffer.dtype)} {buffer.scope}" for buffer in kernel.operands]
    lines += [formula(buffer.name, compute) for buffer, compute in kernel.stages]
    return hashlib.sha256("\n".join([*lines, str(kernel.results)]).encode(errors="replace")).hexdigest()[:32]


def algorithm_steps(option: object) -> Steps:
    """An option of a graph pass, in the form of a schedule. The pass's knob names the record, in place of a kernel."""
    return (("algorithm", option),)


def algorithms_in(choices: Choices) -> dict[str, Any]:
    firsts = {name: steps[0] for name, steps in choices.items() if steps and isinstance(steps[0], tuple)}
    return {name: first[1] for name, first in firsts.items() if len(first) == 2 and first[0] == "algorithm"}


def target_key(target: Target) -> str:
    gpu = target.gpu
    return f"{gpu.api} {gpu.architecture or gpu.name}" if gpu else f"{target.isa.name} {target.processor}"


def default_path() -> Path:
    return Path(
        os.environ.get("TILEWRIGHT_RECORDS") or Path(platformdirs.user_data_dir("tilewright")) / "records.jsonl"
    ).expanduser()


class Records:
    """The records of one file that were measured for a target."""

    def __init__(self, path: RecordsPath, target: Target, must_exist: bool = False) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise InputError(f"records must be the path of a file, not {type(path).__name__}")
        self.path = default_path() if path is None else Path(path).expanduser()
        self._target = target
        everything = list(_read(self.path, must_exist))
        self.all = [r for r in everything if (r.target, r.threads) == (target_key(target), target.threads)]
        self.other_targets = sorted({f"{r.target} on {r.threads} threads" for r in everything} if not self.all else ())

    def choices(self) -> dict[str, Steps | None]:
        """By kernel: the last choice, or else (as after a killed run) a clear leader, or else None for the default."""
        by_kernel: dict[str, list[Record]] = {}
        for record in self.all:
            by_kernel.setdefault(record.kernel, []).append(record)
        found = {
            kernel: leader.trial.steps
            for kernel, records in by_kernel.items()
            if (leader := next((s for s in standings(records) if s.is_clear), None))
        }
        found.update((record.kernel, record.steps) for record in self.all if record.kind == "choice")
        return {kernel: found.get(kernel) for kernel in sorted(by_kernel)}

    def add(self, kind: str, kernel: str, steps: Steps | None, **details: Any) -> Record:
        """Appends a line in one write, so that writers never interleave. It starts afresh after a torn line."""
        record = Record(kind, kernel, target_key(self._target), self._target.threads, steps, **details)
        fields = {name: value for name, value in vars(record).items() if value or name == "steps"}
        self._append(json.dumps({"version": VERSION, **fields}, separators=(",", ":"), default=repr).encode() + b"\n")
        self.all.append(record)
        return record

    def check_writable(self) -> None:
        self._append(b"")

    def _append(self, line: bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b", buffering=0) as file:
                end = file.seek(0, os.SEEK_END)
                file.seek(0)
                if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                    raise InputError(f"cannot add to the records in {self.path}: save the file as UTF-8, not UTF-16")
                file.seek(max(end - 1, 0))
                file.write(b"\n" + line if line and file.read(1) not in (b"", b"\n") else line)
        except OSError as error:
            raise InputError(f"cannot write the records to {self.path}: {error.strerror}") from None


def _read(path: Path, must_exist: bool) -> Iterator[Record]:
    try:
        data = path.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not must_exist:
            return
        raise InputError(f"cannot read the records in {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8", errors="replace").replace("\ufeff", "")
    skipped, read = [], 0
    for number, line in enumerate(text.splitlines(), 1):
        for fields in _objects(line):
            if (record := _record(fields, path)) is None:
                skipped.append(number)
            else:
                read += 1
                yield record
    if skipped and not read and not text.lstrip().startswith('{"version"'[: len(text.strip())]):
        raise InputError(f"{path} is not a file of tuning records")
    if skipped:
        more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        warnings.warn(f"{path}: line {skipped[0]}{more} cannot be read as a record, and is skipped", stacklevel=2)


def _objects(line: str) -> Iterator[Any]:
    """The values on a line, of which there are two where files were joined with no line end. None stands for damage."""
    decoder = json.JSONDecoder()
    while line := line.strip():
        try:
            value, end = decoder.raw_decode(line)
        except (ValueError, RecursionError):
            value, end = None, line.find('{"version"', 1) % (len(line) + 1)
        yield value
        line = line[end:]


def _record(fields: Any, path: Path) -> Record | None:
    if not isinstance(fields, dict) or type(version := _frozen(fields.pop("version", None))) is not int:
        return None
    if version > VERSION:
        raise InputError(f"{path} has records of version {version}, and this release reads up to {VERSION}: upgrade it")
    try:
        known = (item for item in fields.items() if item[0] in Record.__annotations__)
        record = Record(**{name: value if name == "features" else _frozen(value) for name, value in known})
        numbers = [record.seconds or 1, record.baseline or 1]
        is_sound = (
            record.kind in ("trial", "choice")
            and isinstance(record.kernel, str)
            and isinstance(record.target, str)
            and isinstance(record.threads, int)
            and isinstance(record.steps, tuple | None)
            and isinstance(record.knobs, dict)
            and all(0 < n < math.inf for n in numbers)
            and all(map(math.isfinite, record.features.values()))
        )
        hash(record.steps)
    except (TypeError, AttributeError, RecursionError, OverflowError):
        return None
    return record if is_sound else None


def _frozen(value: Any) -> Any:
    if type(value) is list:  # a long file is mostly names in lists, and a call for each would slow every compile
        return tuple([item if type(item) is str else _frozen(item) for item in value])
    if isinstance(value, float) and value.is_integer():  # some tools write every number with a point
        return int(value)
    return {name: _frozen(item) for name, item in value.items()} if isinstance(value, dict) else value
