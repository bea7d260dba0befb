"""Runs a Python program with tilewright in place of ONNX Runtime."""

from __future__ import annotations

import os
import runpy
import sys

from tilewright.onnxruntime import install

USAGE = "usage: python -m tilewright.onnxruntime (PROGRAM.py | -m MODULE) [ARGUMENT ...]"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help"]:
            print(f"{USAGE}\n\n{__doc__}")
        case ["-m", module, *rest]:
            install()
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [program, *_] if not program.startswith("-"):
            if not os.path.exists(program):
                sys.exit(f"there is no program {program}")
            install()
            sys.argv = arguments
            if not sys.flags.safe_path:  # Python itself puts a program's folder first, where -m put the current one
                sys.path[0] = os.path.dirname(os.path.realpath(program))
            runpy.run_path(program, run_name="__main__")
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main(sys.argv[1:])
