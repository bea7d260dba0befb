"""The files of an exported model, and how they are written without losing any of the user's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

import xxhash

from tilewright import runtime
from tilewright.driver import progress
from tilewright.driver.compiler import Compiler
from tilewright.driver.export import source
from tilewright.driver.garbage import seldom_collecting
from tilewright.errors import InputError, UnsupportedError
from tilewright.frontends.interface import Request
from tilewright.runtime import _native
from tilewright.runtime.executable import Executable
from tilewright.runtime.files import refuse_overwriting, writing
from tilewright.target import EXTENSIONS, Target

MANIFEST = ".exported"  # a checksum of each file as it was written
_TEMPLATE, _RUNTIME = Path(__file__).with_name("template"), Path(runtime.__file__).with_name("c")
_RUNTIME_FILES = (
    "interface.c",
    "interface.h",
    "platform.c",
    "pool.c",
    "runtime.c",
    "runtime.h",
    "state.c",
    "tensors.c",
)
# The functions, the library or the header of one of these names would clash with the runtime's or the system's.
_TAKEN = re.compile(
    r"(tw|pthread|posix|g?omp)(_.*)?|tilewright|example|thread|timer(fd)?|sem|mtx|cnd|thrd|tss|epoll|memfd|[cm]"
    r"|std(arg|atomic|bool|def|int|io|lib)|alloca|assert|complex|ctype|endian|errno|error|fcntl|features|fenv|float"
    r"|inttypes|limits|locale|malloc|math|memory|process|sched|setjmp|signal|strings?|threads|time|unistd|wchar|wctype"
    r"|windows",
    re.IGNORECASE,
)

Contents = bytes | memoryview


def export(compiler: Compiler, request: Request, folder: Path, name: str) -> None:
    _check_name(name)
    if gpu := compiler.target.gpu:
        raise UnsupportedError(
            f"cannot export a model for the target {gpu.api!r}: Python drives its kernels. Use save, or a CPU target"
        )
    with progress.shown(), seldom_collecting():
        files = _files(compiler, request, name)
    inputs = compiler.files
    for file in (MANIFEST, *files):
        refuse_overwriting("the export", folder / file, inputs)
    _write(folder, files)


def _files(compiler: Compiler, request: Request, name: str) -> dict[str, Contents]:
    build = compiler.build_for_export(request, name)
    source.refuse_ports(build.program.inputs, build.program.outputs)
    if calls := build.host.calls:
        nodes = dict.fromkeys(f"{origin.operator} node {origin.name!r}" for node in calls for origin in node.origins)
        raise UnsupportedError(f"cannot export {', '.join(nodes)}: work on text and images needs Python")
    executable = build.executable()
    fields = _fields(executable, compiler.target, name, compiler.seed)
    files: dict[str, Contents] = {
        path.relative_to(_TEMPLATE).as_posix().replace("NAME", name): _filled(path.read_text("utf-8"), fields)
        for path in sorted(_TEMPLATE.rglob("*"))
        if path.is_file()
    }
    files |= {f"runtime/{file}": (_RUNTIME / file).read_bytes() for file in _RUNTIME_FILES}
    files["include/tilewright.h"] = (_RUNTIME / "tilewright.h").read_bytes()
    (files[f"code/{name}.o"],) = executable.objects
    files[f"code/{name}.s"] = build.text("asm").encode()
    files[f"{name}.weights"] = executable.weights.data
    return files


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise InputError(f"the name must be a C identifier of up to 64 characters, such as 'resnet50', not {name!r}")
    if _TAKEN.fullmatch(name):
        raise InputError(f"the name {name!r} would clash with the runtime's or the system's: choose another")


def _fields(executable: Executable, target: Target, name: str, seed: int | None) -> dict[str, object]:
    inputs, outputs = source.tensors_of(executable)
    states = [source.ExportedTensor(port.name, port.dtype, port.shape) for port in executable.states]
    return {
        "NAME": name,
        "TRIPLE": target.triple,
        "SYSTEM": target.system,
        "TARGET": f"{target.processor} ({', '.join([target.isa.name, *executable.extensions])})",
        "PROCESSOR_LEVEL": target.isa.level,
        "PROCESSOR_EXTENSIONS": sum(1 << EXTENSIONS.index(name) for name in executable.extensions),
        "THREADS": executable.threads,
        "BLOCK_COUNT": executable.block_count,
        "STATE_COUNT": len(states),
        "STATE_LIST": source.listing(states),
        "DRAWS": int(executable.draws),
        "IS_SEEDED": int(seed is not None),
        "SEED": seed or 0,
        "WEIGHT_BYTES": executable.weights.size,
        "WEIGHT_CHECKSUM": hex(_native.checksum(executable.weights)),
        "INPUT_COUNT": len(inputs),
        "OUTPUT_COUNT": len(outputs),
        "INPUT_LIST": source.listing(inputs),
        "OUTPUT_LIST": source.listing(outputs),
        "INPUTS": source.port_table(inputs),
        "OUTPUTS": source.port_table(outputs),
        "MESSAGES": source.message_table(executable),
        "SITES": source.site_table(executable),
    }


def _filled(template: str, fields: Mapping[str, object]) -> bytes:
    """Any other name between at signs is for CMake to fill in."""
    return re.sub(r"@([A-Z][A-Z_]*)@", lambda match: str(fields.get(match[1], match[0])), template).encode()


def _write(folder: Path, files: Mapping[str, Contents]) -> None:
    """Replaces only files that an earlier export wrote and nobody has changed."""
    known, lines = set[str](), [_manifest_line(file, contents) for file, contents in files.items()]
    try:
        with contextlib.suppress(FileNotFoundError):
            known.update((folder / MANIFEST).read_text("utf-8-sig", "replace").splitlines())
        known.update(lines)
        present = [file for file in files if (folder / file).exists()]
        if theirs := [file for file in present if _manifest_line(file, (folder / file).read_bytes()) not in known]:
            raise InputError(
                f"{folder} has {', '.join(theirs)}, which no export wrote as they are: move them, or use another folder"
            )
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}") from None
    # The manifest goes first and keeps its old lines, so that an interrupted export can be repeated.
    for file, contents in {MANIFEST: "".join(f"{line}\n" for line in sorted(known)).encode(), **files}.items():
        with writing(folder / file, durably=False) as opened:
            opened.write(contents)


def _manifest_line(file: str, contents: Contents) -> str:
    return f"{xxhash.xxh3_128_hexdigest(contents)} {file}"
