"""Records what the compiler generates for the zoo, to show that a change leaves it alone.

    python benchmarks/fingerprints.py before [WORD ...]    # words select the cases whose names hold them all
    python benchmarks/fingerprints.py after [WORD ...]     # on the changed code
    diff -r before after

Each case is a model, a target and a precision. Its file holds each kernel's key and schedule, and then the assembly
and any GPU source, with the names of symbols made plain.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import zoo

from tilewright.api.model import prepare
from tilewright.driver.precision import Precision
from tilewright.driver.records import kernel_key

TARGETS = ("haswell", "cascadelake", "neoverse-n1", "cuda:sm_90")
THREADS = 2


class Case(NamedTuple):
    model: str
    target: str
    precision: str = "f32"
    is_dynamic: bool = False

    @property
    def name(self):
        return "_".join([self.model, self.target.replace(":", "-"), self.precision, *["dynamic"] * self.is_dynamic])


CASES = [
    *(Case(model, target) for model in [*zoo.MODELS, "minilm-int8", "resnet50-int8"] for target in TARGETS),
    *(Case("minilm", target, "int8") for target in TARGETS),
    *(Case("minilm", target, "bf16") for target in ("haswell", "cooperlake", "cuda:sm_90")),
    *(Case("minilm", target, is_dynamic=True) for target in ("haswell", "cuda:sm_90")),
    Case("resnet18", "cuda:sm_90", "f16"),
]


def fingerprint(case):
    path, feeds = zoo.load(case.model)
    shapes = None if case.is_dynamic else {name: x.shape for name, x in feeds.items()}
    precision = Precision.of(case.precision)
    compiler, request = prepare(path, shapes, case.target, THREADS, outputs=None, debug=False, precision=precision)
    build = compiler.build(request)
    parts = [f"# {kernel_key(schedule.kernel)}\n{schedule}" for schedule in build.schedules.values()]
    parts.append(build.text("asm"))
    if case.target.startswith("cuda"):
        parts.append(build.text("cuda"))
    return with_plain_symbols("\n\n".join(parts))


def with_plain_symbols(text):
    """Drops the operators from kernels' names, and the copies of the table of zeros that masked loads read."""
    text = re.sub(r"\b(kernel\d+)\w*", r"\1", text)
    text = re.sub(r"\bzeros\.\d+", "zeros", text)
    return re.sub(r"\t\.type\tzeros,@object\n(.*\n)*?\t\.size\tzeros, \d+\n\n?", "", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for case in CASES:
        if all(word in case.name for word in arguments.words):
            (arguments.folder / f"{case.name}.txt").write_text(fingerprint(case))
            print(case.name, flush=True)


if __name__ == "__main__":
    main()
