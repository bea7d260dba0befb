"""Which cards can run a binary that was compiled for another."""

from __future__ import annotations

# The compute capabilities of the Tegra chips. Thor's is 101 in CUDA 12, and 110 in CUDA 13.
_TEGRA = frozenset({53, 62, 72, 87, 88, 101, 110})


def runs_cubin(card: int, compiled_for: int) -> bool:
    """Whether a card of one compute capability runs the machine code for another.

    By "Binary Compatibility" in CUDA's programming guide, a cubin also runs on later minor revisions of its own major
    one, but only among desktop cards: never to or from a Tegra.
    """
    if card in _TEGRA or compiled_for in _TEGRA:
        return card == compiled_for
    return card // 10 == compiled_for // 10 and card >= compiled_for
