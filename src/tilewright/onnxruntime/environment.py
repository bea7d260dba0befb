"""What holds for the whole process: the version, the providers and the seed."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import tilewright

INTERFACE_VERSION = "1.32.0"  # of ONNX Runtime, which libraries compare with the least that they need
CPU_PROVIDER = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, dict[Any, Any]]]

seed: int | None = None


def get_version_string() -> str:
    return INTERFACE_VERSION


def get_build_info() -> str:
    return f"tilewright {tilewright.__version__}, with the interface of ONNX Runtime {INTERFACE_VERSION}"


def get_device() -> str:
    return "CPU"


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def check_providers(providers: Providers | None, options: Sequence[dict[Any, Any]] | None) -> None:
    """Warns of each provider that is not the CPU's, which then takes its place as it does in ONNX Runtime."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, such as [{CPU_PROVIDER!r}], but is {providers!r}")
    if options is not None and len(options) != len(providers):
        raise ValueError(f"there are {len(providers)} providers, but {len(options)} provider_options")
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple) and provider else provider
        if not isinstance(name, str):
            raise ValueError(f"a provider must be a name, or a name and a dict of options, but is {provider!r}")
        if name != CPU_PROVIDER:
            warnings.warn(f"the provider {name!r} is not available, so the model runs on the CPU", stacklevel=3)


def set_seed(value: int, /) -> None:
    """Makes the random operators of later sessions reproducible."""
    global seed
    seed = value % 2**64


def set_default_logger_severity(level: int, /) -> None:
    """Has no effect, as there is no log."""


def set_default_logger_verbosity(level: int, /) -> None:
    """Has no effect, as there is no log."""


def enable_telemetry_events() -> None:
    """Has no effect, as there is no telemetry."""


def disable_telemetry_events() -> None:
    """Has no effect, as there is no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect, as compiled code needs none of those libraries."""
