"""Proposes schedules for one task: by evolution from the default, at random, or in order."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.driver.records import Record, Steps, standings
from tilewright.schedule.knobs import Knob, Knobs
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target
from tilewright.tuning.cost_model import CostModel, relative
from tilewright.tuning.features import features_of

STRATEGIES = ("evolution", "random", "grid")
OVERSAMPLING = 5  # candidates ranked for each one measured
PARENTS = 6
MIN_DIFFERENCE = 0.5  # the share of its knobs in which a setting must differ from another, to be of another family
EXPLORATION = 0.2  # the share of each batch that the cost model does not choose
IMMIGRATION = 0.25  # the share of the ranked candidates that are random, as another structure is seldom one step away
PATIENCE = 120  # proposals in a row that have been seen, before a space counts as exhausted
CROSSOVER_RATE = 0.3  # the share of children that have two parents
MUTATION_COUNTS = (1, 1, 1, 2, 2, 3)  # how many of a child's knobs change: one of these, at random

Space = Callable[[Knobs], Schedule]


@dataclass(frozen=True)
class Candidate:
    """A schedule to try, with the knobs that made it and its features for the cost model."""

    knobs: Mapping[str, Knob]
    schedule: Schedule
    steps: Steps
    features: Mapping[str, float]

    @property
    def values(self) -> dict[str, Any]:
        """The setting of each knob that has a choice."""
        return {name: knob.value for name, knob in self.knobs.items() if len(knob.options) > 1}


class Search:
    def __init__(self, space: Space, target: Target, strategy: str, rng: random.Random) -> None:
        self._space, self._target, self._strategy, self._rng = space, target, strategy, rng
        self._default_features = features_of(space(Knobs()), target)
        self.default = self._make(Knobs())
        self._made: dict[str, Candidate] = {}
        self._grid = self._in_order({})

    def propose(
        self, count: int, trials: Sequence[Record], model: CostModel | None, in_flight: Iterable[Steps] = ()
    ) -> list[Candidate]:
        """Returns `count` schedules that are neither tried nor in flight, or fewer if the space runs out."""
        seen = {self.default.steps, *in_flight, *(trial.steps for trial in trials)}
        if self._strategy == "grid":
            return list(itertools.islice(_unseen(self._grid, seen, math.inf), count))
        if self._strategy == "random" or model is None:
            return list(itertools.islice(_unseen(self._at_random(), seen), count))
        size = count * OVERSAMPLING
        pool = list(itertools.islice(_unseen(self._children(trials), seen), round(size * (1 - IMMIGRATION))))
        pool += itertools.islice(_unseen(self._at_random(), seen), size - len(pool))
        scores = model.predict([candidate.features for candidate in pool])
        ranked = [pool[n] for n in sorted(range(len(pool)), key=scores.__getitem__)]
        batch: list[Candidate] = []
        while ranked and len(batch) < count:
            explores = self._rng.random() < EXPLORATION
            batch.append(ranked.pop(self._rng.randrange(len(ranked)) if explores else 0))
        return batch

    def _children(self, trials: Sequence[Record]) -> Iterator[Candidate]:
        """Yields children of the fastest schedules so far, which include the default, each with a few knobs changed."""
        ranking: list[tuple[float, Mapping[str, Any]]] = [(1.0, {})]  # the default sets no knob
        ranking += [(standing.ratio, standing.trial.knobs) for standing in standings(trials)]
        ranking.sort(key=lambda pair: pair[0])
        parents = [self.candidate(values) for values in _varied([values for _, values in ranking])]
        weights = [1 / (1 + rank) for rank in range(len(parents))]
        while True:
            parent, mate = self._rng.choices(parents, weights, k=2)
            values = parent.values
            if self._rng.random() < CROSSOVER_RATE:
                values |= {name: value for name, value in mate.values.items() if self._rng.random() < 0.5}
            names = list(parent.values)
            for name in self._rng.sample(names, min(len(names), self._rng.choice(MUTATION_COUNTS))):
                values[name] = self._mutated(parent.knobs[name])
            yield self.candidate(values)

    def _mutated(self, knob: Knob) -> Any:
        """Returns another option: mostly a near one if they are numbers, and otherwise an early one in the list."""
        others = [option for option in knob.options if option != knob.value]
        if all(isinstance(option, int | float) for option in knob.options):
            others.sort(key=lambda option: abs(option - knob.value))
        return self._rng.choices(others, [1 / (2 + rank) for rank in range(len(others))])[0]

    def _at_random(self) -> Iterator[Candidate]:
        while True:
            yield self._make(Knobs(otherwise=self._rng.choice))

    def _in_order(self, fixed: Mapping[str, Any]) -> Iterator[Candidate]:
        """Yields every setting of the other knobs, the last changing fastest. A knob may depend on earlier ones."""
        candidate = self._make(Knobs(fixed))
        yield candidate
        knobs = list(candidate.knobs.items())
        while len(knobs) > len(fixed):
            name, (options, value) = knobs.pop()
            earlier = {other: knob.value for other, knob in knobs}
            for option in options:
                if option != value:
                    yield from self._in_order(earlier | {name: option})

    def candidate(self, values: Mapping[str, Any]) -> Candidate:
        key = repr(sorted(values.items()))
        if key not in self._made:
            self._made[key] = self._make(Knobs(values))
        return self._made[key]

    def _make(self, knobs: Knobs) -> Candidate:
        schedule = self._space(knobs)
        features = relative(features_of(schedule, self._target), self._default_features)
        return Candidate(knobs.asked, schedule, tuple(map(tuple, schedule.steps)), features)


def _varied(ranking: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Picks the parents: by turns the fastest setting left, and the fastest that is unlike all those picked.

    Otherwise one family soon fills the ranking, and a better structure never gets the trials to overtake it.
    """
    left = list(ranking)
    picked: list[Mapping[str, Any]] = []
    while left and len(picked) < PARENTS:
        unlike = (values for values in left if all(_difference(values, other) >= MIN_DIFFERENCE for other in picked))
        picked.append(next(unlike, left[0]) if len(picked) % 2 else left[0])
        left.remove(picked[-1])
    return picked


def _difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Returns the share of their knobs in which two settings differ."""
    names = one.keys() | other.keys()
    return sum(one.get(name) != other.get(name) for name in names) / max(len(names), 1)


def _unseen(
    candidates: Iterable[Candidate], seen: set[Steps | None], patience: float = PATIENCE
) -> Iterator[Candidate]:
    """Yields and adds to `seen` the candidates that are new. It gives up after `patience` old ones in a row."""
    misses = 0
    for candidate in candidates:
        if candidate.steps not in seen:
            seen.add(candidate.steps)
            misses = 0
            yield candidate
        elif (misses := misses + 1) >= patience:
            return
