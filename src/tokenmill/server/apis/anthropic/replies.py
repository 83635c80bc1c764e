"""What the server sends: a message, and the events that build it up."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenmill.server.jobs.request import JsonObject


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: JsonObject


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock
StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]


class ThinkingDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    """The three counts of input add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingDetails | None


class Message(Struct, tag="message"):
    id: str
    model: str
    content: list[OutputBlock]
    usage: MessageUsage
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputDelta(Struct, tag="input_json_delta"):
    partial_json: str


BlockDelta = TextDelta | ThinkingDelta | SignatureDelta | InputDelta


class Ending(Struct):
    stop_reason: StopReason
    stop_sequence: str | None


class MessageEvent(Struct, omit_defaults=True):
    """`type` says which of the other fields are present."""

    type: str
    message: Message | None = None
    index: int | None = None
    content_block: OutputBlock | None = None
    delta: Annotated[Any, Meta(description="More of a block, or the message's ending.")] = None
    usage: MessageUsage | None = None


class Failure(Struct):
    type: str
    message: str


class FailureReply(Struct):
    """The body of a refusal, and the last event of a stream that fails."""

    type: Literal["error"]
    error: Failure
