"""The forms of a prompt."""

from typing import NotRequired, TypeAlias, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]  # Only requests with equal salts share cached prefixes.


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]  # Not read; returned as the output's `prompt`.
    cache_salt: NotRequired[str | None]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt
