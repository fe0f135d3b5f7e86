"""Failures that a user can act on. Each names its cause, and is shown without a traceback."""

from grpc import StatusCode

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"  # on which an agent compacts its history


class StartError(Exception):
    """The router cannot start with these settings."""


class RequestError(Exception):
    """One request is refused, or cannot be finished.

    `reason` is for programs, where they act on more than the code.
    """

    def __init__(
        self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT, reason: str = ""
    ) -> None:
        # It may quote half of a surrogate pair, which no transport can carry.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.code, self.reason = code, reason


class FieldError(RequestError):
    """A refusal of one field, given as a path such as `tools[0].name`.

    The message is the field and then the complaint, so an API with other names can say it in those.
    """

    def __init__(
        self,
        field: str,
        complaint: str,
        code: StatusCode = StatusCode.INVALID_ARGUMENT,
        reason: str = "",
    ) -> None:
        super().__init__(f"{field} {complaint}", code, reason)
        self.field, self.complaint = field, complaint


def first_line(error: Exception) -> str:
    """Libraries follow a cause with paragraphs of advice about themselves."""
    return str(error).strip().partition("\n")[0]
