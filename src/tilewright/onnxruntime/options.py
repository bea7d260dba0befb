"""The options of a session and of a run. One that could change a result is either honoured or refused by name."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from tilewright.onnxruntime.environment import check_providers
from tilewright.onnxruntime.errors import InvalidArgument, refused
from tilewright.onnxruntime.values import OrtValue

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_FORMATS = ("session.load_model_format", "session.save_model_format")
# How the keys start that only steer ONNX Runtime's threads, memory, checks, and choice among equivalent kernels.
_IGNORED_ENTRIES = (
    "memory.",
    "mlas.",
    "optimization.",
    "session.allow_released_opsets_only",
    "session.disable_",
    "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.qdq",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.use_",
    "session.x64quantprecision",
)
_IGNORED_RUN_ENTRIES = ("memory.", "disable_synchronize_execution_providers", "gpu_graph_id")


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """Has slots, so that a misspelt option is an error."""

    intra_op_num_threads: int = 0  # 0 for the default
    optimized_model_filepath: str = ""

    # These have no effect.
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)
    _has_providers: bool = field(default=False, init=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        is_honoured = key == DATA_FOLDER or (key in _FORMATS and value == "ONNX")
        if not is_honoured and not key.startswith(_IGNORED_ENTRIES):
            raise refused(f"the session option {key}={value!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replaces a weight of the model."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue], /) -> None:
        if len(names) != len(values):
            raise InvalidArgument(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_provider(self, name: str, options: dict[str, str], /) -> None:
        check_providers([name], [options])
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def add_external_initializers_from_files_in_memory(self, *arguments: object) -> NoReturn:
        raise refused("add_external_initializers_from_files_in_memory")

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise refused(f"register_custom_ops_library({path!r}): give the operators to tilewright.compile as `ops`")


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False  # makes a run fail as it starts or as it ends

    # These have no effect.
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        if not key.startswith(_IGNORED_RUN_ENTRIES):
            raise refused(f"the run option {key}={value!r}")
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object, /) -> NoReturn:
        raise refused("add_active_adapter")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]
