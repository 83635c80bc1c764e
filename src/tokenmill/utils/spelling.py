"""Tells a misspelt name from one that is merely unknown."""

from collections.abc import Iterable

_MAX_LENGTH = 64


def meant_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is a slip for, as `contnet` and `maxTokens` are."""
    import difflib

    if len(name) > _MAX_LENGTH:
        return None
    by_letters = {_letters(each): each for each in known}
    close = difflib.get_close_matches(_letters(name), by_letters, n=1, cutoff=0.85)
    return by_letters[close[0]] if close else None


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
