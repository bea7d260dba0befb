"""Builds the C runtime. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/tilewright/runtime/c")

setup(
    ext_modules=[
        Extension(
            "tilewright.runtime._native",
            sources=[str(SOURCES / f"{name}.c") for name in ("binding", "platform", "pool", "runtime")],
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=["-std=gnu11", "-O2", "-g0", "-fvisibility=hidden"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
