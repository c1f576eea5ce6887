"""The exceptions, and which of the library's status codes gives each."""


class Error(Exception):
    """The base of every error. Raised itself for a closed or locked store, or an aborted call."""


class ArgumentError(Error, ValueError):
    """Bad input. Nothing has changed."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument of the wrong type."""


class UnknownVariableError(Error, KeyError):
    """The store or save has no variable of that name."""

    # KeyError would put the message in quotes.
    __str__ = Exception.__str__


class FileError(Error, OSError):
    """A file cannot be read or written."""


class DataLossError(FileError):
    """A file is damaged, or a server has lost writes that it acknowledged."""


class FullError(Error, OSError):
    """The memory budget, the disk or a stated limit is full."""


class AccessError(Error, PermissionError):
    """A server refused the token, the certificate or the path."""


class UnavailableError(Error, ConnectionError):
    """A server or trainer cannot be reached."""


class DeadlineError(Error, TimeoutError):
    """A server or trainer did not answer in time."""


_BY_STATUS_CODE: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": ArgumentError,
    "NOT_FOUND": UnknownVariableError,
    "INTERNAL": FileError,
    "UNKNOWN": FileError,
    "DATA_LOSS": DataLossError,
    "RESOURCE_EXHAUSTED": FullError,
    "PERMISSION_DENIED": AccessError,
    "UNAUTHENTICATED": AccessError,
    "UNAVAILABLE": UnavailableError,
    "DEADLINE_EXCEEDED": DeadlineError,
}


def from_status(code: str, message: bytes) -> Error:
    """Returns the exception for a status. python/call.cc calls it."""
    return _BY_STATUS_CODE.get(code, Error)(message.decode(errors="backslashreplace"))
