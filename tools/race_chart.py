"""Draws docs/races.svg from the tables in docs/performance.md. It needs matplotlib.

python tools/race_chart.py
"""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "performance.md", DOCS / "races.svg"

# The heading of each section that is drawn, and the title of its panel.
RACES = {
    "Latency": "Fixed sizes, against ONNX Runtime and OpenVINO",
    "Models as they are shipped": "Dynamic sizes, against ONNX Runtime and OpenVINO",
    "Generating text": "SmolLM2-135M, against llama.cpp and ONNX Runtime GenAI",
    "TFLite": "TFLite, against LiteRT",
}
AHEAD, BEHIND, RULE = "#2b6cb0", "#c05621", "#444444"  # colours
WIDTH_INCHES, ROW_INCHES = 11, 0.25


def ratios(page, heading):
    """The column "ratio" of a section's first table, by the first cell of each row."""
    section = page.partition(f"\n## {heading}\n")[2]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {row[0]: float(row[titles.index("ratio")]) for row in rows}


def draw_race(axes, title, by_name):
    bars = axes.barh(list(by_name), by_name.values(), color=[AHEAD if x >= 1 else BEHIND for x in by_name.values()])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color=RULE, linewidth=1)
    axes.invert_yaxis()
    axes.set_title(title, loc="right", fontsize="medium", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.12, y=0.02)


def draw(page):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "races", "font.size": 9})  # the same file each time
    races = {title: ratios(page, heading) for heading, title in RACES.items()}
    counts = [len(by_name) for by_name in races.values()]
    heights = [max(counts[:2]), max(counts[2:])]
    size = (WIDTH_INCHES, ROW_INCHES * sum(heights) + 1)
    figure, panels = plt.subplots(2, 2, figsize=size, sharex=True, height_ratios=heights, layout="constrained")
    for axes, (title, by_name) in zip(panels.flat, races.items(), strict=True):
        draw_race(axes, title, by_name)
    figure.supxlabel("How many times as fast tilewright is as the fastest other engine", fontsize="medium")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(PAGE.read_text("utf-8"))
