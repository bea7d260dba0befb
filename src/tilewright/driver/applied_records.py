"""What a compile takes from a file of tuning records. For a long file that is kept in the cache."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.driver import cache
from tilewright.driver.records import RecordsPath, Summary, records_path, summarise, target_key
from tilewright.runtime.files import digest_of
from tilewright.target import Target

MIN_CACHED_BYTES = 1 << 16  # a shorter file is parsed in a few milliseconds


@dataclass(frozen=True)
class RecordsFile:
    """Where a compiler's choices came from."""

    path: Path  # absolute, as the process may change its folder
    named_as: str | None = None  # by the user, who then expects it to match
    other_targets: tuple[str, ...] = ()  # those that it has, if it has nothing for the compiler's own

    def warn_if_unused(self, matched: Sequence[bool]) -> None:
        """`matched` says of each kernel whether the records knew it."""
        if self.named_as and matched and not any(matched):
            elsewhere = f", as they were measured for {' and '.join(self.other_targets)}" if self.other_targets else ""
            message = f"the records in {self.named_as} match none of the model's kernels{elsewhere}"
            warnings.warn(message, stacklevel=2)


def read_summary(given: RecordsPath, target: Target, must_exist: bool) -> Summary:
    """Parses the file only if it has changed since it was last summarised for this target."""
    path = records_path(given)
    name = cache.key("records", str(path.absolute()), target_key(target), target.threads)
    digest = _digest_if_long(path)
    if digest is not None and (note := cache.load_note(name)) is not None:
        noted_digest, fields = json.loads(note)
        if noted_digest == digest:
            return Summary.from_json(fields)
    summary = summarise(path, target, must_exist)
    if digest is not None and _digest_if_long(path) == digest:  # a tuner may be adding to it
        cache.store_note(name, json.dumps([digest, summary]).encode())
    return summary


def _digest_if_long(path: Path) -> str | None:
    with contextlib.suppress(OSError):  # which the parser explains
        if path.is_file() and path.stat().st_size >= MIN_CACHED_BYTES:
            return digest_of(path)
    return None
