"""The errors that users see. Each message names the file, node or input, what was expected and what was found."""


class Error(Exception):
    """The base of every error that tilewright raises on purpose."""


class ModelError(Error):
    """A model or saved file is unreadable or invalid."""


class UnsupportedError(Error):
    """A model is valid, but needs something that tilewright lacks."""


class InputError(Error):
    """The feeds or options are wrong, or hold data that the model cannot take."""


class ScheduleError(Error):
    """A schedule step is illegal."""


class ResourceError(Error):
    """Memory, a device or a toolchain is missing."""
