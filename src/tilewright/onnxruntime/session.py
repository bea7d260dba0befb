"""`InferenceSession`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.onnxruntime import loading
from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.environment import CPU_PROVIDER, Providers, check_providers
from tilewright.onnxruntime.errors import Fail, InvalidArgument, refused, translated
from tilewright.onnxruntime.metadata import ModelMetadata, NodeArg, described, metadata_of
from tilewright.onnxruntime.options import RunOptions, SessionOptions
from tilewright.onnxruntime.values import OrtValue, unwrapped

FIRST_IR_WITH_DEFAULTS = 4  # before this version of the format, every weight had to be listed as an input


class InferenceSession:
    """A model, which is compiled or taken from the cache when the session is made. Threads may share it.

    As in ONNX Runtime, keywords that are not known are ignored: libraries pass their own along.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model must be a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be this module's SessionOptions, not {type(sess_options)}")
        if int(keywords.get("read_config_from_model", 0)):
            raise refused("read_config_from_model")
        check_providers(providers, provider_options)
        given = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        # Optimum and others read these two, private though they are.
        self._model_path = given if isinstance(given, str) else None
        self._model_bytes = given if isinstance(given, bytes) else None
        self._sess_options = sess_options or SessionOptions()

        outline = loading.outline_of(given)
        self._model = loading.compiled(given, outline, self._sess_options)
        self._metadata = metadata_of(outline)
        compiled = {info.name: info for info in self._model.inputs}
        self._inputs = [described(info, compiled[info.name]) for info in outline.graph.input if info.name in compiled]
        self._outputs = list(map(described, outline.graph.output, self._model.outputs))
        self._defaults = []
        if outline.ir_version >= FIRST_IR_WITH_DEFAULTS:
            self._defaults = [described(info) for info in outline.graph.input if info.name not in compiled]
        self._required = {one.name for one in self._inputs if not one.type.startswith("optional")}
        self._positions = {one.name: position for position, one in enumerate(self._outputs)}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Returns the outputs of these names, or all of them if there are no names."""
        if missing := self._required.difference(input_feed.keys()):
            raise ValueError(f"Required inputs ({sorted(missing)}) are missing from the feed ({list(input_feed)})")
        try:
            positions = [self._positions[name] for name in output_names or ()]
        except KeyError as error:
            raise InvalidArgument(f"there is no output named {error} (they are {list(self._positions)})") from None
        _stop_if_asked(run_options)
        try:
            results = self._model.run({name: unwrapped(feed) for name, feed in input_feed.items()})
        except Error as error:
            raise translated(error) from None
        _stop_if_asked(run_options)
        return [results[position] for position in positions] if positions else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which calls `callback(results, user_data, message)`. A success has no message."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except (Error, ValueError) as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run_on(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """Has no effect, as there is one provider."""

    def disable_fallback(self) -> None:
        """Has no effect, as there is one provider."""

    def end_profiling(self) -> str:
        """Returns the name of no file, as ONNX Runtime does when it is not profiling."""
        if self._sess_options.enable_profiling:
            raise refused("the trace of enable_profiling: use `tilewright bench --profile`")
        return ""


def _stop_if_asked(options: RunOptions | None) -> None:
    if options is not None and options.terminate:
        raise Fail("the run was stopped, as its options have `terminate` set")
