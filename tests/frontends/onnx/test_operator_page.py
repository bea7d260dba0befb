import runpy

import pytest
from paths import ROOT

TOOL = ROOT / "tools" / "operator_page.py"


def test_the_page_of_operators_is_current():
    tool = runpy.run_path(str(TOOL))
    page = tool["PAGE"].read_text("utf-8")
    assert tool["START"] in page
    if tool["onnx_release"]() not in page:
        pytest.skip("the installed onnx has another opset than the page was written for")
    assert page == tool["updated"](page), "run python tools/operator_page.py"
