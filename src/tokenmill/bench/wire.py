"""The parts of a response that the benchmarks read, streamed or not."""

from typing import Any

import msgspec

_MAX_ERROR_CHARS = 300


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    function: _Function = msgspec.field(default_factory=_Function)


class _Message(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None

    def output(self) -> str:
        calls = [call.function for call in self.tool_calls or ()]
        parts = [self.reasoning or self.reasoning_content, self.content]
        parts += [part for call in calls for part in (call.name, call.arguments)]
        return "".join(filter(None, parts))


class _TokenLogprob(msgspec.Struct):
    logprob: float | None = None


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] | None = None  # Completions use this.
    content: list[_TokenLogprob] | None = None  # Chat and llama.cpp's completions use this.

    def values(self) -> list[float | None]:
        return self.token_logprobs or [token.logprob for token in self.content or ()]


class ReceivedChoice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    def output(self) -> str | None:
        """What the model wrote, or None if this carries no token, like a role-only delta.

        It is empty for a token without text, such as the first bytes of a character.
        """
        message = self.delta or self.message
        if message is None:
            return self.text
        if text := message.output():
            return text
        is_token = message.tool_calls or (message.content == "" and message.role is None)
        return "" if is_token else None


class ReceivedUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class ReceivedChunk(msgspec.Struct):
    choices: list[ReceivedChoice] | None = None
    data: list[msgspec.Raw] | None = None  # Embeddings.
    results: list[msgspec.Raw] | None = None  # Ranked documents.
    usage: ReceivedUsage | None = None
    error: Any = None
    object: str | None = None

    def is_error(self) -> bool:
        return bool(self.error) or self.object == "error"


decode_chunk = msgspec.json.Decoder(ReceivedChunk).decode


def error_message(body: bytes) -> str:
    """One short line from an error body, in whichever of the usual shapes it comes."""
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(key) or found
    return " ".join(str(found).split())[:_MAX_ERROR_CHARS]
