"""The pages that tools write are current, and their examples are true."""

import doctest
import re
import runpy

from paths import ROOT


def load_tool(name):
    return runpy.run_path(str(ROOT / "tools" / name))


def test_the_reference_is_current():
    tool = load_tool("reference_page.py")
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run python tools/reference_page.py"


def test_each_public_name_has_a_docstring():
    tool = load_tool("reference_page.py")
    for title, objects in tool["chapters"]().items():
        if title != "Schedule steps":
            for name, value in objects.items():
                assert all(part.__doc__ for part in [value, *tool["members"](value).values()]), name


def test_the_examples_of_the_reference():
    """Those with a `>>>` prompt run, in the page's order. The others need files or time, and are only parsed."""
    tool, namespace = load_tool("reference_page.py"), {}
    page = tool["page"]()
    for fragment in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        compile(fragment, "reference.md", "exec")
    exec(tool["IMPORTS"], namespace)
    sessions = "\n".join(re.findall(r"```pycon\n(.*?)```", page, re.DOTALL))
    results = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(sessions, namespace, "reference", None, 0)
    )
    assert results.attempted and not results.failed


def test_the_scheduling_lessons_print_what_they_show():
    tool = load_tool("scheduling_page.py")
    page = tool["PAGE"].read_text("utf-8")
    assert page == tool["updated"](page), "run python tools/scheduling_page.py"


def test_the_chart_shows_the_current_ratios():
    tool = load_tool("race_chart.py")
    page = tool["PAGE"].read_text("utf-8")
    ratios = [f"{ratio:.2f}" for heading in tool["RACES"] for ratio in tool["ratios"](page, heading).values()]
    labels = re.findall(r">(\d+\.\d\d)</text>", tool["CHART"].read_text("utf-8"))
    assert labels == ratios, "run python tools/race_chart.py"
