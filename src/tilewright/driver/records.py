"""Tuning records: JSON lines, each a trial of a schedule or the choice of one. `docs/tuning.md` has the format."""

from __future__ import annotations

import codecs
import hashlib
import io
import json
import math
import os
import statistics
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import xxhash

from tilewright.errors import InputError
from tilewright.ir.graph import Type
from tilewright.ir.kernel import Kernel
from tilewright.ir.printer import formula
from tilewright.target import Target

VERSION = 1
CLEAR_GAIN = 0.96  # a schedule that no model has confirmed must beat its baseline by this much
PRIOR_TRIALS = 0.5  # a schedule is ranked as if it had also tied with its baseline in this many trials
MAX_LUCK = 1.15  # the factor by which noise may change one trial's ratio
_RECORD_START = '{"version"'
Steps = tuple[tuple[Any, ...], ...]
RecordsPath = str | os.PathLike[str] | None
Choices = Mapping[str, Steps | None]  # by kernel


@dataclass(frozen=True)
class Record:
    """One line of the file, whose `kind` is "trial" or "choice".

    A trial has a time beside its baseline's, or an error. A choice settles a kernel's schedule, and steps of None
    stand for the default.
    """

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
    """How one schedule has done over all its trials."""

    ratio: float  # of its time to the baseline's, drawn toward 1 while its trials are few
    repeats: int
    trial: Record

    @property
    def is_clear(self) -> bool:
        return self.repeats > 1 and self.ratio < CLEAR_GAIN


class Summary(NamedTuple):
    """All that a compile needs of a file of records."""

    choices: Choices
    other_targets: tuple[str, ...]  # those that the file has, if it has nothing for the one wanted
    damage: str  # a warning of lines that were skipped, if any were

    @staticmethod
    def from_json(fields: Any) -> Summary:
        return Summary(*_frozen(fields))


def standings(records: Iterable[Record]) -> list[Standing]:
    """Returns the schedules that were tried and never failed, with the fastest first."""
    trials: dict[Steps | None, list[Record]] = {}
    for record in records:
        if record.kind == "trial":
            trials.setdefault(record.steps, []).append(record)
    found = [
        Standing(_pooled([trial.ratio for trial in same]), len(same), same[0])
        for same in trials.values()
        if all(trial.ratio < math.inf for trial in same)
    ]
    return sorted(found, key=lambda standing: standing.ratio)


def _pooled(ratios: Sequence[float]) -> float:
    """Returns the median, drawn toward 1 while the trials are few, but by no more than luck could explain."""
    median = statistics.median(ratios)
    luck = min(max(median, 1 / MAX_LUCK), MAX_LUCK)
    return median / math.pow(luck, PRIOR_TRIALS / (len(ratios) + PRIOR_TRIALS))


def choices_in(records: Iterable[Record]) -> dict[str, Steps | None]:
    """Returns each kernel's last choice, or else (as after a killed run) a clear leader, or None for the default.

    It keeps no record, and knows a schedule by a digest until its second trial, so a long file takes little memory.
    """
    chosen: dict[str, Steps | None] = {}
    ratios: dict[str, dict[bytes, list[float]]] = {}  # by kernel and schedule
    repeated: dict[bytes, str] = {}  # the steps as JSON, which is far smaller than tuples
    for record in records:
        tried = ratios.setdefault(record.kernel, {})
        if record.kind == "choice":
            chosen[record.kernel] = record.steps
            continue
        text = json.dumps(record.steps, default=repr)
        digest = xxhash.xxh3_128_digest(text.encode())
        if digest in tried:
            repeated[digest] = text
        tried.setdefault(digest, []).append(record.ratio)
    for kernel in ratios.keys() - chosen.keys():
        sound = {key: _pooled(same) for key, same in ratios[kernel].items() if len(same) > 1 and max(same) < math.inf}
        leader = min(sound, key=sound.__getitem__, default=None)
        if leader is not None and sound[leader] < CLEAR_GAIN:
            chosen[kernel] = _frozen(json.loads(repeated[leader]))
    return {kernel: chosen.get(kernel) for kernel in sorted(ratios)}


def kernel_key(kernel: Kernel) -> str:
    """Returns a digest that is the same for equal kernels of any model, in any process."""
    lines = [f"{buffer}: {Type(buffer.shape, buffer.dtype)} {buffer.scope}" for buffer in kernel.operands]
    lines += [formula(buffer.name, compute) for buffer, compute in kernel.stages]
    return hashlib.sha256("\n".join([*lines, str(kernel.results)]).encode(errors="replace")).hexdigest()[:32]


def algorithm_steps(option: object) -> Steps:
    """Returns a graph pass's option as steps. Its record has the name of the pass's knob in place of a kernel."""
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


def records_path(given: RecordsPath) -> Path:
    """Returns the file that a user names, or with None, the user's own."""
    if not isinstance(given, str | os.PathLike | None):
        raise InputError(f"records must be the path of a file, not {type(given).__name__}")
    return default_path() if given is None else Path(given).expanduser()


def summarise(path: Path, target: Target, must_exist: bool) -> Summary:
    reader = _RecordReader(path, target, must_exist)
    choices = choices_in(reader)
    return Summary(choices, () if choices else tuple(sorted(reader.other_targets)), reader.damage)


class Records:
    """The records of one file that were measured for a target, for a tuner to learn from and add to."""

    def __init__(self, path: RecordsPath, target: Target) -> None:
        self.path = records_path(path)
        self._target = target
        reader = _RecordReader(self.path, target, must_exist=False)
        shared: dict[Any, Any] = {}
        self.all = [_compact(record, shared) for record in reader]
        if reader.damage:
            warnings.warn(reader.damage, stacklevel=2)

    def choices(self) -> dict[str, Steps | None]:
        return choices_in(self.all)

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
                is_torn = file.read(1) not in (b"", b"\n")
                file.write(b"\n" + line if line and is_torn else line)
        except OSError as error:
            raise InputError(f"cannot write the records to {self.path}: {error.strerror}") from None


def _compact(record: Record, shared: dict[Any, Any]) -> Record:
    """Returns an equal record that shares its names, steps and features with earlier ones, as trials differ in few."""
    steps = record.steps and tuple([shared.setdefault(repr(step), step) for step in record.steps])
    knobs = {sys.intern(name): value for name, value in record.knobs.items()}
    features = {sys.intern(name): shared.setdefault(value, value) for name, value in record.features.items()}
    return replace(record, steps=steps, knobs=knobs, features=features)


class _RecordReader:
    """Yields the records of a file that were measured for a target, a line at a time, and notes what else it met."""

    def __init__(self, path: Path, target: Target, must_exist: bool) -> None:
        self._path, self._target, self._must_exist = path, target, must_exist
        self.other_targets: set[str] = set()
        self.damage = ""

    def __iter__(self) -> Iterator[Record]:
        wanted = target_key(self._target), self._target.threads
        skipped: list[int] = []
        opening, has_records = "", False
        for number, line in enumerate(self._lines(), 1):
            opening = opening or line.strip()[: len(_RECORD_START)]
            for fields in _objects(line):
                if (record := _record(fields, self._path)) is None:
                    skipped.append(number)
                    continue
                has_records = True
                if (record.target, record.threads) == wanted:
                    yield record
                else:
                    self.other_targets.add(f"{record.target} on {record.threads} threads")
        if skipped and not has_records and not _RECORD_START.startswith(opening):
            raise InputError(f"{self._path} is not a file of tuning records")
        if skipped:
            more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
            self.damage = f"{self._path}: line {skipped[0]}{more} cannot be read as a record, and is skipped"

    def _lines(self) -> Iterator[str]:
        try:
            with self._path.open("rb") as file:
                is_utf16 = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                with io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8", errors="replace") as text:
                    for line in text:
                        yield line.replace("\ufeff", "")
        except OSError as error:
            if self._must_exist or not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise InputError(f"cannot read the records in {self._path}: {error.strerror}") from None


def _objects(line: str) -> Iterator[Any]:
    """Yields the values on a line, and None for damage. Files joined with no line end put two on one line."""
    decoder = json.JSONDecoder()
    while line := line.strip():
        try:
            value, end = decoder.raw_decode(line)
        except (ValueError, RecursionError):
            next_record = line.find(_RECORD_START, 1)
            value, end = None, next_record if next_record >= 0 else len(line)
        yield value
        line = line[end:]


def _record(fields: Any, path: Path) -> Record | None:
    """Returns the record that a JSON value holds, or None if it is not a valid one."""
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
    """Returns a JSON value with tuples in place of lists, so that steps can be hashed."""
    if type(value) is list:  # a long file is mostly names in lists, and a call for each would slow every compile
        return tuple([item if type(item) is str else _frozen(item) for item in value])
    if isinstance(value, float) and value.is_integer():  # some tools write every number with a point
        return int(value)
    return {name: _frozen(item) for name, item in value.items()} if isinstance(value, dict) else value
