"""Support vector machines, laid out as LIBSVM has them: one classifier for each pair of classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.routine import Array, RoutineBuilder
from tilewright.operators.activations import sigmoid
from tilewright.operators.elementwise import elementwise
from tilewright.operators.linalg import matmul, squared_distances
from tilewright.operators.sizes import same_size

# LIBSVM's limits. Its iteration stops well short of convergence, so other ones would give other probabilities.
MIN_PROBABILITY = 1e-7
MAX_SWEEPS = 100
TOLERANCE = 0.005  # divided by the number of classes


class KernelFunction(NamedTuple):
    name: str
    gamma: float = 0.0
    offset: float = 0.0
    degree: float = 0.0


def similarities(x: Tensor, vectors: np.ndarray, kernel: KernelFunction) -> Tensor:
    """Returns the kernel function of each row and each support vector."""
    same_size(x.shape[1], vectors.shape[1], "the features of the input and of the support vectors")
    columns = constant(vectors.T.copy(), x.dtype)
    match kernel.name:
        case "LINEAR":
            return matmul(x, columns)
        case "POLY":
            return elementwise(
                lambda dot: scalar.power(dot * kernel.gamma + kernel.offset, kernel.degree), matmul(x, columns)
            )
        case "SIGMOID":
            return elementwise(lambda dot: scalar.tanh(dot * kernel.gamma + kernel.offset), matmul(x, columns))
        case "RBF":
            return elementwise(lambda distance: scalar.exp(distance * -kernel.gamma), squared_distances(x, columns))
    raise ModelError(f"the kernel must be LINEAR, POLY, RBF or SIGMOID, but is {kernel.name!r}")


def pair_scores(similar: Tensor, counts: Sequence[int], coefficients: np.ndarray, intercepts: np.ndarray) -> Tensor:
    """Returns the score of each pair of classes, which is positive if the first wins.

    The support vectors are sorted by class, and `counts` has how many each class has. A vector has a coefficient
    against each of the other classes: those are the rows of `coefficients`.
    """
    rows, classes, most = similar.shape[0], len(counts), max(counts)
    is_real = np.arange(most) < np.array(counts)[:, None]
    vectors = np.zeros((classes, most), np.int32)
    vectors[is_real] = np.arange(sum(counts))
    weights = np.zeros((classes, most, classes - 1), np.float32)
    weights[is_real] = coefficients.T

    chosen = constant(vectors)
    by_class = compute((classes, rows, most), lambda c, row, k: similar[row, chosen[c, k]])
    sums = matmul(by_class, constant(weights))
    first, second = (constant(members, INT32) for members in np.triu_indices(classes, 1))
    bias = constant(intercepts, FLOAT32)

    def score(row: Expr, pair: Expr) -> Expr:
        return sums[first[pair], row, second[pair] - 1] + sums[second[pair], row, first[pair]] + bias[pair]

    return compute((rows, len(intercepts)), score)


def votes(scores: Tensor, classes: int) -> Tensor:
    """Counts the pairs that each class wins."""
    pairs, other = _pair_numbers(classes), reduce_axis(classes)

    def count(row: Expr, own: Expr) -> Expr:
        first_wins = scores[row, pairs[own, other]] > 0
        return total(scalar.cast(((own < other) & first_wins) | ((other < own) & ~first_wins), INT32), [other])

    return compute((scores.shape[0], classes), count)


def probabilities(scores: Tensor, classes: int, slopes: np.ndarray, offsets: np.ndarray) -> Tensor:
    """Returns the probability of each class, from a sigmoid of each pair's score (Platt's scaling)."""
    rows, pairs, other = scores.shape[0], _pair_numbers(classes), reduce_axis(classes)
    first_wins = elementwise(
        lambda score, a, b: scalar.clamp(sigmoid(-(score * a + b)), MIN_PROBABILITY, 1 - MIN_PROBABILITY),
        scores,
        constant(slopes, FLOAT32),
        constant(offsets, FLOAT32),
    )

    def beats(row: Expr, i: Expr, j: Expr) -> Expr:
        chance = first_wins[row, pairs[i, j]]
        return scalar.where(scalar.eq(i, j), 0, scalar.where(i < j, chance, 1 - chance))

    wins = compute((rows, classes, classes), beats)
    diagonal = compute((rows, classes), lambda row, i: total(wins[row, other, i] * wins[row, other, i], [other]))
    return _minimizers(
        compute(
            wins.shape,
            lambda row, i, j: scalar.where(scalar.eq(i, j), diagonal[row, i], -wins[row, i, j] * wins[row, j, i]),
        )
    )


def _pair_numbers(classes: int) -> Tensor:
    numbers = np.zeros((classes, classes), np.int32)
    numbers[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    return constant(numbers + numbers.T)


def _minimizers(q: Tensor) -> Tensor:
    """For each matrix Q, returns the p that sums to 1 and minimises p'Qp (the second method of Wu, Lin and Weng)."""
    rows, classes, _ = q.shape
    assert isinstance(classes, int)
    r, zero = RoutineBuilder(), scalar.const(0, FLOAT32)
    p = r.result((rows, classes), FLOAT32)

    def slope(row: Expr, i: Expr) -> Expr:
        """Returns element i of Qp."""
        running = r.variable(zero)
        with r.loop(classes) as j:
            running.set(running.value + q[row, i, j] * p[row, j])
        return running.value

    def sweep(row: Expr, objective: Array) -> None:
        with r.loop(classes) as i:
            own = slope(row, i)
            change = r.let((objective.value - own) / q[row, i, i])
            growth = 1 + change
            objective.set((objective.value + change * (change * q[row, i, i] + 2 * own)) / (growth * growth))
            p[row, i] = p[row, i] + change
            with r.loop(classes) as j:
                p[row, j] = p[row, j] / growth

    with r.loop(rows, parallel=True) as row:
        with r.loop(classes) as i:
            p[row, i] = 1 / classes
        sweeps_left = r.variable(MAX_SWEEPS)
        with r.repeat_while(sweeps_left.value > 0):
            objective, error = r.variable(zero), r.variable(zero)
            with r.loop(classes) as i:
                own = slope(row, i)
                objective.set(objective.value + p[row, i] * own)
            with r.loop(classes) as i:
                own = slope(row, i)
                error.set(scalar.maximum(error.value, scalar.absolute(own - objective.value)))
            with r.when(error.value < TOLERANCE / classes):
                sweeps_left.set(0)
            with r.otherwise():
                sweep(row, objective)
                sweeps_left.set(sweeps_left.value - 1)
    return r.finish()[0]
