import numpy as np
import pytest
from numpy import float32
from operator_checks import check, check_refused

from tilewright.errors import Error, ModelError


def einsum_model(equation, shapes):
    feeds = {f"x{n}": np.random.default_rng(n).normal(size=shape).astype(float32) for n, shape in enumerate(shapes)}
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feeds.items())
    return f'({inputs}) => (float[] y) {{ y = Einsum<equation="{equation}">({", ".join(feeds)}) }}', feeds


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij, kl, jk, l -> i", [(2, 3), (4, 2), (3, 4), (2,)]),
        ("...ij,...jk", [(2, 1, 2, 3), (3, 3, 2)]),
        ("iij,kB", [(2, 2, 3), (2, 4)]),
        ("i,i,i,j->", [(3,), (3,), (3,), (2,)]),
        ("ij,jk->ki", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    text, feeds = einsum_model(equation, shapes)
    check(text, feeds, [np.asarray(np.einsum(equation, *feeds.values()))])


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "has 1 operands"),
        ("ij,ij", "must agree"),
        ("i,jk", "rank 2"),
        ("ij,jk->ii", "once"),
        ("i1,jk", "letters"),
    ],
)
def test_bad_equations(equation, message):
    check_refused(*einsum_model(equation, [(2, 3), (3, 2)]), ModelError, message)


def test_determinants_pivot():
    x = float32([[[0, 1, 2], [3, 0, 1], [4, 5, 0]], [[0, 1, 2], [0, 2, 4], [0, 1, 1]]])
    check("(float[2,3,3] x) => (float[2] y) { y = Det(x) }", {"x": x}, [float32([34, 0])])


def test_inner_sizes_are_checked_at_run_time():
    x = np.ones((2, 3), float32)
    check_refused("(float[n,m] x) => (float[n,m] y) { y = MatMul(x, x) }", {"x": x}, Error, "are 3 and 2")
