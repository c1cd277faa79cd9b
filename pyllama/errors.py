"""The errors, told apart by what the caller can do next."""


class Error(Exception):
    """The base of every error that pyllama raises."""


class InvalidArgumentError(Error, ValueError):
    """An argument is out of range or of the wrong kind. Nothing was changed."""


class ModelError(Error):
    """A model cannot be found, fetched or loaded."""


class ContextFullError(Error):
    """The work needs more tokens than there is room for."""

    def __init__(self, message: str, needed: int, available: int) -> None:
        super().__init__(message, needed, available)
        self.needed = needed
        self.available = available

    def __str__(self) -> str:
        return str(self.args[0])


class UnsupportedError(Error):
    """This model, or its kind of memory, cannot do that."""


class BackendError(Error):
    """A device is missing or out of memory."""


class StateError(Error):
    """A saved state is damaged, or belongs to another model."""


class OutputError(Error):
    """A reply is not the value that was asked for: it was cut short, or failed validation."""


class ClosedError(Error):
    """The object, or one that it depends on, has been closed."""


class EngineError(Error):
    """The engine failed in a way that no check foresaw."""
