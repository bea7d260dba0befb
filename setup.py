"""Builds the C runtime. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/tilewright/runtime/c")
FILES = ("binding", "dlpack", "platform", "pool", "runtime", "state")
MSVC_FLAGS = ["/std:c11", "/experimental:c11atomics"]  # from Visual Studio 2022 17.5
GNU_FLAGS = ["-std=gnu11", "-O2", "-g0", "-fvisibility=hidden"]


class BuildRuntime(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            extension.extra_compile_args = MSVC_FLAGS
        else:
            extension.extra_compile_args, extension.libraries = GNU_FLAGS, ["m"]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "tilewright.runtime._native",
            sources=[(SOURCES / f"{name}.c").as_posix() for name in FILES],
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildRuntime},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
