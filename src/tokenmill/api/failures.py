"""Errors of one request: which prompt is at fault, and what a caller is told of our own faults."""

import contextlib
import logging
from collections.abc import Iterator

from tokenmill.exceptions import RequestFailedError, VLLMValidationError

logger = logging.getLogger(__name__)


def report_failure(cause: BaseException) -> RequestFailedError:
    """Logs the traceback, and returns an error whose message is safe to show to a client."""
    logger.error("A request failed.", exc_info=cause)
    if isinstance(cause, MemoryError):
        return RequestFailedError("There was not enough memory for this request.")
    return RequestFailedError("The request failed; the log has the cause.")


class naming_prompt:
    """Makes a refusal say which of a call's prompts it is about."""

    def __init__(self, index: int, among_many: bool) -> None:
        self._index, self._among_many = index, among_many

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._among_many and isinstance(error, VLLMValidationError):
            about_prompt(error, self._index)


@contextlib.contextmanager
def naming_query(index: int) -> Iterator[None]:
    try:
        yield
    except VLLMValidationError as error:
        if error.parameter == "prompt":
            error.args, error.parameter = (f"Query at index {index}: {error.args[0]}",), "queries"
        raise


def about_prompt(error: Exception, index: int) -> Exception:
    error.args = (f"Prompt at index {index}: {error}",)
    return error
