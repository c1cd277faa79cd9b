"""The errors, told apart by what the caller can do next."""


class Error(Exception):
    """The base of pyllama's errors. An unknown keyword is a `TypeError` that names the nearest one."""


class InvalidArgumentError(Error, ValueError):
    """An argument is out of range or of the wrong kind. Nothing was changed."""


class ModelError(Error):
    """A model cannot be found, fetched or loaded, its file was overwritten, or its weights give NaN."""


class ContextFullError(Error):
    """The work needs more tokens than there is room for. The memory is as it was.

    Attributes:
        needed: The tokens that it needs.
        available: The room that there is.
    """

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
    """A state or a saved conversation is damaged, is another model's, or cannot be read or written."""


class OutputError(Error):
    """A reply is not the value that was asked for: it was cut short, or failed validation."""


class ClosedError(Error):
    """The object, or one that it depends on, has been closed."""


class EngineError(Error):
    """The engine failed in a way that no check foresaw. In a step, that clears a recurrent state."""


class QueueFullError(Error):
    """An `LLM` has as many requests waiting as its `max_queue` allows. Try again later."""


class RequestTimeoutError(Error, TimeoutError):
    """A request had not ended when its `timeout` ran out."""
