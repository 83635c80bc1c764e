"""Errors in vLLM's format."""

from http import HTTPStatus

from tokenmill.server.apis.openai.replies import ErrorDetail, ErrorReply
from tokenmill.server.errors import ApiError, ContextOverflowError, ErrorFormat, SchemaError

_TYPES = {
    HTTPStatus.BAD_REQUEST: "BadRequestError",
    HTTPStatus.NOT_FOUND: "NotFoundError",
    HTTPStatus.INTERNAL_SERVER_ERROR: "InternalServerError",
    HTTPStatus.NOT_IMPLEMENTED: "NotImplementedError",
}


def error_detail(error: ApiError) -> ErrorDetail:
    status = error.status
    kind = status.phrase if isinstance(error, SchemaError) else _TYPES.get(status, status.phrase)
    message = error.message
    if isinstance(error, ContextOverflowError):
        message += (
            " (context_length_exceeded)"  # OpenAI has this in `code`, where vLLM has a number.
        )
    return ErrorDetail(message, kind, error.parameter, status.value)


def _describe(error: ApiError) -> ErrorReply:
    is_stranger = error.status == HTTPStatus.UNAUTHORIZED
    return ErrorReply("Unauthorized" if is_stranger else error_detail(error))


OPENAI_ERRORS = ErrorFormat(ErrorReply, _describe)
