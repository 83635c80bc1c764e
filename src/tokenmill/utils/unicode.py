"""A Python string may hold half of a surrogate pair, which no tokenizer or encoder accepts."""

from tokenmill.exceptions import VLLMValidationError


def require_unicode(text: object, parameter: str) -> None:
    if not isinstance(text, str):
        raise VLLMValidationError(
            f"{parameter} must be text, not {type(text).__name__}.", parameter=parameter
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise VLLMValidationError(
            f"{parameter} is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X}, half of a character.",
            parameter=parameter,
        ) from None


def excerpt(text: object, limit: int = 500) -> str:
    """Someone else's message, made short and encodable enough to quote in an error."""
    whole = str(text).strip()
    short = whole if len(whole) <= limit else whole[:limit] + "..."
    return short.encode(errors="backslashreplace").decode()
