"""Why a request failed, apart from how any one API says so."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import NamedTuple

from tokenmill.api.failures import report_failure
from tokenmill.exceptions import (
    EngineDeadError,
    PromptTooLongError,
    QueueFullError,
    RequestFailedError,
    TokenmillError,
    VLLMValidationError,
)

_MAX_MESSAGE_CHARS = 2000  # A message may quote the request, which may be megabytes long.


class ApiError(TokenmillError):
    """A failure with its HTTP status. `parameter` names the field at fault, if there is one."""

    def __init__(
        self,
        status: HTTPStatus,
        message: str,
        *,
        parameter: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status = status
        self.message = message[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode()
        self.parameter = parameter
        self.headers = headers or {}
        super().__init__(self.message)


class SchemaError(ApiError):
    """The body is not JSON of the shape that the route takes."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(HTTPStatus.BAD_REQUEST, message, parameter=parameter)


class ContextOverflowError(ApiError):
    """The prompt is too long. Each API adds the words by which its clients recognise that."""

    def __init__(self, cause: PromptTooLongError) -> None:
        super().__init__(HTTPStatus.BAD_REQUEST, str(cause), parameter=cause.parameter)
        self.cause = cause


class ErrorFormat(NamedTuple):
    """How one API serializes an error."""

    wire_type: type
    describe: Callable[[ApiError], object]


@contextlib.contextmanager
def renaming(wire_names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name the field as the client wrote it, where the engine's name differs."""
    try:
        yield
    except VLLMValidationError as error:
        error.parameter = wire_names.get(error.parameter or "", error.parameter)
        raise


def as_api_error(error: Exception) -> ApiError:
    """Decides whose fault an exception is. Ours are logged, and their details kept from clients."""
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return ContextOverflowError(error)
        case VLLMValidationError():
            return ApiError(HTTPStatus.BAD_REQUEST, str(error), parameter=error.parameter)
        case QueueFullError():
            retry = {"retry-after": "1"}
            return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, str(error), headers=retry)
        case EngineDeadError():
            message = "The engine failed; the log has the cause." if error.__cause__ else str(error)
            return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message)
    failure = error if isinstance(error, RequestFailedError) else report_failure(error)
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, str(failure))
