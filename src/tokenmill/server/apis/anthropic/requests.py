"""What clients send. The decoder refuses, by name, any `type` that is not listed here."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tokenmill.server.apis.fields import CommonFields, Int64, Refused
from tokenmill.server.jobs.request import JsonObject


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    """The signature is not checked."""

    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Another server's thought, which only that server can read. It is skipped."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock] | None = None
    is_error: bool | None = None


InputBlock = TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[InputBlock], Meta(min_length=1)]


class CustomTool(Struct):
    name: str
    input_schema: JsonObject
    description: str | None = None
    eager_input_streaming: bool | None = None
    type: Literal["custom"] | None = None


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    """`budget_tokens` is not enforced; `max_tokens` bounds the thought and the answer together."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(CommonFields, kw_only=True):
    """All that shapes the prompt."""

    model: str
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[TextBlock] | None = None
    tools: list[CustomTool] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingOptions | None = None
    chat_template_kwargs: JsonObject | None = None
    output_config: OutputConfig | None = None
    output_format: Annotated[OutputFormat, Meta(description="The older name.")] | None = None

    container: Refused = None
    mcp_servers: Refused = None


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: Int64
    stop_sequences: list[str] | None = None
