"""The errors that users see. Each message names the file, node or input, what was expected and what was found."""


class Error(Exception):
    """The base of every error that tilewright raises on purpose."""

    def __str__(self) -> str:
        """Printable, even where it quotes bytes of a model or a path that are not valid text."""
        return super().__str__().encode(errors="backslashreplace").decode()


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


def literally(text: object) -> str:
    """Text that stands for itself in a message whose `{}` are filled in later."""
    return str(text).replace("{", "{{").replace("}", "}}")
