"""Checks that a schedule can be rebuilt from what it prints, and from what a tuning record stores."""

import json
import pickle

from tilewright.codegen.kernels import lower_schedule
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import replay


def assert_replays(schedule, target):
    """The printed schedule, run as Python, gives the same loops, as do its steps after a trip through JSON."""
    printed = Schedule(schedule.kernel)
    exec(str(schedule), {"s": printed})
    printed = replay(printed.kernel, printed.steps)  # as `compile` does with a user's schedule
    replayed = replay(pickle.loads(pickle.dumps(schedule.kernel)), json.loads(json.dumps(schedule.steps)))
    first, *others = ([f.outline for f in lower_schedule(s, target).functions] for s in (schedule, printed, replayed))
    assert others == [first, first]
    assert str(printed) == str(replayed) == str(schedule)
