"""Errors in Anthropic's format."""

from http import HTTPStatus

from tokenmill.exceptions import PromptTooLongError
from tokenmill.server.apis.anthropic.replies import Failure, FailureReply
from tokenmill.server.errors import ApiError, ContextOverflowError, ErrorFormat

_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
}


def failure_reply(error: ApiError) -> FailureReply:
    """The format has no field for the parameter at fault, so the message must name it."""
    is_named = not error.parameter or error.parameter in error.message
    message = error.message if is_named else f"{error.parameter}: {error.message}"
    if isinstance(error, ContextOverflowError):
        message = f"{_too_long(error.cause)}. {error.message}"
    return FailureReply("error", Failure(_type_of(error), message))


def _too_long(cause: PromptTooLongError) -> str:
    """Clients match these words, and Claude Code also reads the numbers."""
    if cause.num_tokens is None:
        return "prompt is too long"
    return f"prompt is too long: {cause.num_tokens} tokens > {cause.max_tokens} maximum"


def _type_of(error: ApiError) -> str:
    if error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return _TYPES.get(error.status, "invalid_request_error")
    return "overloaded_error" if "retry-after" in error.headers else "api_error"


ANTHROPIC_ERRORS = ErrorFormat(FailureReply, failure_reply)
