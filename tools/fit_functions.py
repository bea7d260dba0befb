"""Fits the coefficients in `math_functions.py`, by least squares reweighted toward the largest errors."""

import math

import numpy as np


def fit(function, low, high, degree, denominator_degree=0):
    """P and Q, lowest power first and with Q(0) = 1, for which P / Q is near `function` in relative terms."""
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)) / 2
    y, scale = np.array([function(point) for point in x]), max(abs(low), abs(high))
    above, below = (np.vander(x / scale, n + 1, increasing=True) for n in (degree, denominator_degree))
    weights, q = np.ones_like(x), np.ones_like(x)
    for _ in range(300):
        rows = np.sqrt(weights) / (y * q)
        found = np.linalg.lstsq(np.hstack([above, -y[:, None] * below[:, 1:]]) * rows[:, None], y * rows, rcond=None)[0]
        p_terms, q_terms = found[: degree + 1], np.append(1, found[degree + 1 :])
        q = below @ q_terms
        error = np.abs(above @ p_terms / q / y - 1)
        weights = weights * error / (weights * error).mean() + 1e-12
    unscaled = [[float(f"{c / scale**n:.9g}") for n, c in enumerate(terms)] for terms in (p_terms, q_terms)]
    return *unscaled, f"{error.max():.1e}"


def odd(function):
    """f(x) / x as a function of x squared."""
    return lambda square: function(math.sqrt(square)) / math.sqrt(square)


print("exp", *fit(lambda r: (math.expm1(r) - r) / r**2, -0.3467, 0.3467, 4))
print("log", *fit(lambda f: (math.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8))
print("erf", *fit(odd(math.erf), 0, 4.0**2, 5, 5))
