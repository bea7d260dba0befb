"""The public functions `tasks` and `tune`."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.api.model import Model, ModelSource, Operators, prepare
from tilewright.api.te.schedule import GraphSchedule
from tilewright.api.te.templates import Template
from tilewright.api.tuning_targets import TemplateTuningTarget, prepare_for, with_template
from tilewright.driver.precision import Feeds, Precision
from tilewright.driver.records import Records, records_path
from tilewright.errors import InputError, ResourceError
from tilewright.frontends.interface import Shapes
from tilewright.frontends.state_names import StateNames
from tilewright.frontends.typical_sizes import Typical, checked_typical
from tilewright.runtime.files import refuse_overwriting
from tilewright.tuning.confirm import Confirmed, WholeModel, clear_leaders
from tilewright.tuning.device import Device, name_of
from tilewright.tuning.devices import open_device
from tilewright.tuning.local import LocalDevice
from tilewright.tuning.measure import Limits, default_builders
from tilewright.tuning.search import STRATEGIES
from tilewright.tuning.targets import TuningTarget
from tilewright.tuning.tasks import Task, TaskSchedule
from tilewright.tuning.tuner import Budget, Trial, Tuner

DEFAULT_SECONDS = 60
# Shares of the time budget.
ALGORITHM_SHARE = 0.25  # the most for choosing algorithms
MIN_SEARCH_SHARE = 0.5  # the least for searching schedules, even if the model is slow to compile
COMPARISON_SHARE = 0.025  # for each comparison of two whole models
CONFIRMING_CHALLENGES = 2  # the model is built and timed with all the leaders, and then with those that are kept


@dataclass(frozen=True)
class Result:
    """What `tune` found.

    Attributes:
        trials: The number of schedules that were tried.
        invalid: How many of those failed to build, to finish in time or to give the right values.
        before: The latency in seconds with the default schedules.
        after: The latency in seconds with the chosen ones.
        target: The target that was measured, as `compile` takes it.
        threads: The number of threads that it was measured with.
    """

    trials: int
    invalid: int
    before: float
    after: float
    target: str
    threads: int
    _compile: Callable[[], Model] = field(repr=False)

    def compile(self) -> Model:
        """Returns the `Model` with the records applied, for the target and threads that they were measured for.

        Example:
            model = tw.tune("model.onnx", seconds=300).compile()
        """
        return self._compile()


def tasks(
    model: ModelSource,
    shapes: Shapes | None = None,
    *,
    typical: Typical | None = None,
    target: str = "cpu",
    threads: int | None = None,
    outputs: Sequence[str] | None = None,
    state: StateNames | None = None,
    ops: Operators | None = None,
    precision: str = "f32",
    calibration: Iterable[Feeds] | None = None,
) -> list[Task]:
    """Lists the kernels that `tune` would work on, and generates no code. The arguments are those of `compile`.

    Returns:
        A `Task` for each distinct kernel, with the most costly first.

    Example:
        >>> a, b = te.placeholder((64, 32), name="a"), te.placeholder((32, 48), name="b")
        >>> [task.flops for task in tw.tasks(te.graph([a, b], [ops.matmul(a, b)]))]
        [196608]
    """
    checked_precision = Precision.of(precision, calibration)
    compiler, request = prepare(
        model, shapes, target, threads, outputs, debug=False, state=state, ops=ops, precision=checked_precision
    )
    return TuningTarget(compiler, replace(request, typical=checked_typical(typical))).tasks(typical or {})


def tune(
    model: ModelSource | Template | Task | Sequence[Task],
    shapes: Shapes | None = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    cores: Iterable[int] | None = None,
    threading: str = "pool",
    outputs: Sequence[str] | None = None,
    state: StateNames | None = None,
    ops: Operators | None = None,
    precision: str = "f32",
    calibration: Iterable[Feeds] | None = None,
    records: str | os.PathLike[str] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    early_stopping: int | None = None,
    seed: int = 0,
    strategy: str = "evolution",
    builders: int | None = None,
    build_timeout: float = 20.0,
    timeout: float = 5.0,
    repeat: int = 3,
    min_repeat_ms: float = 5.0,
    typical: Typical | None = None,
    callbacks: Sequence[Callable[[Trial], object]] = (),
    cluster: object = None,
    device: str | None = None,
    tls: str | os.PathLike[str] | None = None,
    insecure: bool = False,
) -> Result:
    """Searches for faster schedules, and adds them to a file of records that later compiles apply.

    The arguments from `shapes` to `calibration` are those of `compile`.

    Args:
        model: Anything that `compile` takes, one or more tasks from `tasks`, or a `te.template`.
        records: The file to resume from and add to. The default is the user's own.
        trials: The most schedules to try.
        seconds: The time to spend. The default is a minute, unless `trials` is given.
        early_stopping: The number of trials without a gain after which a task is left alone.
        seed: The seed of the search.
        strategy: "evolution", "random" or "grid".
        builders: The number of processes that build candidates. The default is one for each core.
        build_timeout: The seconds allowed for building a candidate.
        timeout: The seconds allowed for timing one.
        repeat: The rounds of timing in a trial.
        min_repeat_ms: The least length of each round.
        typical: Values of the dynamic sizes to tune for, such as `{"batch": [1, 8]}`.
        callbacks: Functions to call with each `Trial`.
        cluster: A Dask scheduler's address or a client, to measure on its workers and for their target.
        device: The key of the workers to measure on, if the cluster has several kinds.
        tls: The folder of the cluster's certificates.
        insecure: Whether to allow a cluster on other machines without TLS.

    Returns:
        A `Result`.

    Example:
        result = tw.tune("model.onnx", records="model.jsonl", seconds=300)
        print(f"{result.before / result.after:.2f} times as fast")
    """
    start = time.monotonic()
    _check_positive(int, trials=trials, early_stopping=early_stopping, builders=builders, repeat=repeat)
    _check_positive(float, seconds=seconds, build_timeout=build_timeout, timeout=timeout, min_repeat_ms=min_repeat_ms)
    if strategy not in STRATEGIES:
        raise InputError(f"the strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions, but is {callbacks!r}")
    first = model() if isinstance(model, Template) else None
    given: Any = first.task if isinstance(first, TaskSchedule) else model
    given = [given] if isinstance(given, Task) else given
    is_model = not isinstance(given, list | tuple | Template)
    checked_precision = Precision.of(precision, calibration)
    if not is_model and (shapes or outputs or state or ops or checked_precision.name != "f32"):
        raise InputError(
            "tasks and templates are tuned as they stand, without shapes, outputs, state, ops or a precision"
        )
    given_tasks = given if isinstance(given, list | tuple) else None
    owner = None if given_tasks is None else _tuning_target_of(given_tasks, target, threads)
    threads = owner.compiler.target.threads if owner else threads
    seconds = DEFAULT_SECONDS if seconds is None and trials is None else seconds
    limits = Limits(builders or default_builders(), build_timeout, timeout, repeat, min_repeat_ms)

    with contextlib.ExitStack() as stack:
        if isinstance(cluster, Device):  # the command line has opened it already
            place = cluster
        else:
            place = stack.enter_context(open_device(target, threads, cores, threading, cluster, device, tls, insecure))
        if owner and cluster is None and owner.compiler.target != place.target:  # tasks bring their own
            place = LocalDevice(name_of(owner.compiler.target), place.threads, owner.compiler.target)
        if owner:
            tuning_target = owner.on(place)
        elif isinstance(first, GraphSchedule):
            tuning_target = TemplateTuningTarget(given, first, place)
        else:
            prepared = prepare_for(place, given, shapes, outputs, state=state, ops=ops, precision=checked_precision)
            tuning_target = TuningTarget(*prepared)
        refuse_overwriting("the records", records_path(records), tuning_target.compiler.source.files)
        log = Records(records, place.target)
        log.check_writable()
        settled = log.choices()
        if is_model:
            tuning_target = tuning_target.changed(choices=settled)

        whole = WholeModel(tuning_target, place, typical or {}, COMPARISON_SHARE * (seconds or 0))
        if is_model and seconds:
            for name, steps in whole.choose_algorithms(settled, start + ALGORITHM_SHARE * seconds).items():
                log.add("choice", name, steps)
        to_tune = whole.tuning_target.tasks(typical or {})
        if given_tasks is not None:
            to_tune = _among(to_tune, given_tasks, place)
            if isinstance(model, Template):
                to_tune = [with_template(task, model) for task in to_tune]
        deadline = math.inf
        if seconds:
            confirming_seconds = CONFIRMING_CHALLENGES * whole.challenge_seconds
            deadline = max(start + seconds - confirming_seconds, time.monotonic() + MIN_SEARCH_SHARE * seconds)
        tuner = Tuner(to_tune, log, strategy, seed, callbacks)
        try:
            with place.trial_runner(limits) as trial_runner:
                tuner.run(trial_runner, Budget(trials or math.inf, deadline, early_stopping or math.inf))
            outcome = whole.confirm(tuner.progress)
        except ResourceError as error:
            raise ResourceError(
                f"{error}. All finished trials are in {log.path}, for another run to go on from"
            ) from None

    outcome = outcome or Confirmed(clear_leaders(tuner.progress), tuner.estimate(tuned=False), tuner.estimate())
    for progress in tuner.progress:
        if progress.trials:
            log.add("choice", progress.task._key, outcome.choices.get(progress.task._key))
    return Result(
        trials=tuner.trials,
        invalid=tuner.invalid,
        before=outcome.before,
        after=outcome.after,
        target=place.name,
        threads=place.target.threads,
        _compile=lambda: Model(tuning_target.compile(log)),
    )


def _tuning_target_of(given: Sequence[Any], target: str, threads: int | None) -> TuningTarget:
    if not given or not all(
        isinstance(task, Task) and task._tuning_target is given[0]._tuning_target for task in given
    ):
        raise InputError("a list to tune must hold one or more tasks, all from one call of tw.tasks")
    tuning_target: TuningTarget = given[0]._tuning_target
    if target != "cpu" or threads not in (None, tuning_target.compiler.target.threads):
        raise InputError("tasks are made for a target and a number of threads: give those to tw.tasks")
    return tuning_target


def _among(found: Sequence[Task], wanted: Sequence[Task], device: Device) -> list[Task]:
    keys = {task._key for task in found}
    if missing := [task.name for task in wanted if task._key not in keys]:
        raise InputError(f"the device has no such kernel as {missing[0]}: give target={device.name!r} to tw.tasks")
    return [task for task in found if any(task._key == one._key for one in wanted)]


def _check_positive(kind: type, **options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not (isinstance(value, (int, kind)) and value > 0):
            wanted = "whole number" if kind is int else "number"
            raise InputError(f"{name} must be a positive {wanted}, but is {value!r}")
