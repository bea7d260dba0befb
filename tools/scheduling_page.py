"""Runs the code in docs/scheduling.md, and rewrites the output that follows each block of it.

python tools/scheduling_page.py
"""

import contextlib
import io
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "scheduling.md"
CODE_AND_OUTPUT = re.compile(r"```python\n(?P<code>.*?)```\n(\n```text\n.*?```\n)?", re.DOTALL)


def updated(page):
    namespace = {}

    def run(block):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block["code"], namespace)
        text = f"```python\n{block['code']}```\n"
        if output := printed.getvalue().rstrip():
            text += f"\n```text\n{output}\n```\n"
        return text

    return CODE_AND_OUTPUT.sub(run, page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
