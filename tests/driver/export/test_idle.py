from c_programs import build_with_export, run
from reference import parse

import tilewright as tw


def test_spare_memory_is_given_back(tmp_path):
    source = parse("(float[n] x) => (float[n] y) <int64 axis = {0}> { sums = CumSum(x, axis)  y = Neg(sums) }")
    tw.compile(source, threads=2).export(tmp_path, name="net")
    assert run(build_with_export(tmp_path, "idle_memory", tmp_path / "idle_memory"), cwd=tmp_path) == ""
