"""Charts as inline SVG. They take their colours from the page's style sheet, and escape all text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from tilewright.api.cli.terminal import printable

Point = tuple[float, float]
_WIDTH = 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 14, 26, 42  # the margins around the plot
_MAX_TICKS = 7


def text(value: object) -> str:
    return escape(printable(str(value)))


@dataclass(frozen=True)
class Scale:
    title: str
    ticks: Sequence[float]  # the first and last are its ends
    position: Callable[[float], float] = float

    @staticmethod
    def linear(title: str, low: float, high: float, least_step: float = 0) -> Scale:
        rough = max((high - low) / (_MAX_TICKS - 2), high / 100, least_step)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
        first = math.floor(low / step)
        return Scale(title, [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)])

    @staticmethod
    def logarithmic(title: str, low: float, high: float) -> Scale:
        first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
        ticks = [10.0**power * n for power in range(first, last + 1) for n in (1, 2, 5)]
        close = [
            tick for tick in ticks if max(t for t in ticks if t <= low) <= tick <= min(t for t in ticks if t > high)
        ]
        return Scale(title, close if len(close) <= _MAX_TICKS else ticks[::3], math.log)

    def share(self, value: float) -> float:
        low, high = self.position(self.ticks[0]), self.position(self.ticks[-1])
        return (self.position(value) - low) / (high - low)


class Chart:
    def __init__(self, description: str, x: Scale, y: Scale, height: int = 280) -> None:
        self._description, self._x, self._y, self._height = description, x, y, height
        self._marks: list[str] = []
        for tick in x.ticks:
            self.line([(tick, y.ticks[0]), (tick, y.ticks[-1])], "grid")
            self.label((tick, y.ticks[0]), f"{tick:g}", "middle", down=17)
        for tick in y.ticks:
            self.line([(x.ticks[0], tick), (x.ticks[-1], tick)], "grid")
            self.label((x.ticks[0], tick), f"{tick:g}", "end", right=-6, down=4)
        self.label((x.ticks[-1], y.ticks[0]), x.title, "end", down=35)
        self.label((x.ticks[0], y.ticks[-1]), y.title, "start", right=-_LEFT, down=-13)

    def line(self, points: Sequence[Point], style: str) -> None:
        places = " ".join("{:.1f},{:.1f}".format(*self._place(point)) for point in points)
        self._marks.append(f'<polyline class="{style}" points="{places}"/>')

    def steps(self, points: Sequence[Point], style: str) -> None:
        """Holds each value until the next."""
        corners = [(x, y) for (_, y), (x, _) in zip(points, [*points[1:], points[-1]], strict=True)]
        self.line([point for pair in zip(points, corners, strict=True) for point in pair], style)

    def dot(self, point: Point, radius: float, style: str, tip: str) -> None:
        x, y = self._place(point)
        self._marks.append(
            f'<circle class="{style}" cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"><title>{text(tip)}</title></circle>'
        )

    def label(self, point: Point, words: str, anchor: str, right: float = 0, down: float = 0) -> None:
        x, y = self._place(point)
        self._marks.append(f'<text x="{x + right:.1f}" y="{y + down:.1f}" text-anchor="{anchor}">{text(words)}</text>')

    def __str__(self) -> str:
        opening = f'<svg viewBox="0 0 {_WIDTH} {self._height}" role="img" aria-label="{text(self._description)}">'
        return "\n".join([opening, *self._marks, "</svg>"])

    def _place(self, point: Point) -> Point:
        width, height = _WIDTH - _LEFT - _RIGHT, self._height - _TOP - _BOTTOM
        return _LEFT + width * self._x.share(point[0]), _TOP + height * (1 - self._y.share(point[1]))
