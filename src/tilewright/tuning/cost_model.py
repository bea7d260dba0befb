"""Ranks candidates before they are measured, from every trial so far, whatever its kernel."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.driver.records import Record

MIN_TRIALS = 12
MAX_TRIALS = 4000  # the latest are learnt from
RETRAINING_FACTOR = 1.1  # by which the number of trials must grow before the model is trained again
MAX_RATIO = 4.0  # to the baseline's time; telling slower schedules apart is of no use
_XGBOOST_SETTINGS = {
    "max_depth": 6,
    "eta": 0.15,
    "subsample": 0.8,
    "colsample_bytree": 0.8,
    "nthread": 1,
    "verbosity": 0,
}
_BOOSTING_ROUNDS = 60


def relative(features: Mapping[str, float], baseline: Mapping[str, float]) -> dict[str, float]:
    """Adds how each feature differs from the baseline's, since the model predicts times relative to that."""
    changes = {f"d.{name}": round(value - baseline.get(name, 0), 3) for name, value in features.items()}
    return {**features, **{name: change for name, change in changes.items() if change}}


class CostModel:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._names: list[str] = []
        self._booster: Any = None
        self._trained_on = 0
        try:
            import xgboost
        except ImportError:
            warnings.warn(
                "the search runs without its cost model, which needs the extra 'tune' (XGBoost)", stacklevel=2
            )
            self._xgboost: Any = None
        else:
            self._xgboost = xgboost

    def learn(self, records: Sequence[Record]) -> None:
        trials = [record for record in records if record.features]
        if self._xgboost is None or len(trials) < max(MIN_TRIALS, RETRAINING_FACTOR * self._trained_on):
            return
        self._trained_on = len(trials)
        trials = trials[-MAX_TRIALS:]
        self._names = sorted({name for trial in trials for name in trial.features})
        labels = [math.log(min(trial.ratio, MAX_RATIO)) for trial in trials]
        data = self._xgboost.DMatrix(self._table([trial.features for trial in trials]), labels, nthread=1)
        self._booster = self._xgboost.train(_XGBOOST_SETTINGS | {"seed": self._seed % 2**31}, data, _BOOSTING_ROUNDS)

    def predict(self, candidates: Sequence[Mapping[str, float]]) -> list[float]:
        """Returns the logarithm of each candidate's time over its baseline's, or zeros until it is trained."""
        if self._booster is None or not candidates:
            return [0.0] * len(candidates)
        return [float(value) for value in self._booster.inplace_predict(self._table(candidates))]

    def _table(self, rows: Sequence[Mapping[str, float]]) -> np.ndarray:
        return np.array([[row.get(name, 0.0) for name in self._names] for row in rows], np.float32)
