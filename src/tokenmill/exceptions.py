"""Errors, sorted by whose fault they are."""


class TokenmillError(Exception):
    """An error whose message is written for the user; the command line prints it as one line."""


class VLLMValidationError(TokenmillError, ValueError):
    """The caller's request or option is invalid. `parameter` names the field at fault."""

    def __init__(self, message: str, *, parameter: str | None = None, value: object = None) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.value = value


class UnsupportedError(VLLMValidationError):
    """A valid vLLM feature that tokenmill does not implement."""


class PromptTooLongError(VLLMValidationError):
    """The prompt leaves no room in the model's context."""

    max_tokens: int | None = None  # The most that a prompt may have.
    num_tokens: int | None = None  # None if the prompt was too long to be worth tokenising.


class ModelLoadError(TokenmillError, ValueError):
    """The model cannot be found, read or run on this machine."""


class QueueFullError(TokenmillError):
    """Too many requests are waiting. The same request may succeed later."""


class EngineDeadError(TokenmillError, RuntimeError):
    """The engine failed or was shut down, and takes no more requests."""


class RequestFailedError(TokenmillError, RuntimeError):
    """One request failed through no fault of its caller. The log has the cause; others go on."""


class RequestAbortedError(RequestFailedError):
    """A pooling request was aborted before it had its output."""


class GenerationError(RequestFailedError):
    """The request failed inside the engine."""
