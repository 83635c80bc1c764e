"""What clients send. The decoder refuses, by name, any `type` that is not listed here."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tokenmill.server.apis.fields import CommonFields, Int64, Refused
from tokenmill.server.jobs.request import JsonObject


class InputPart(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class InputItem(Struct):
    """An item without a type is a message. Each type needs its own fields and reads no others."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[InputPart] | None = None


class FunctionTool(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class FunctionChoice(Struct):
    type: Literal["function"]
    name: str


ToolChoice = Literal["none", "auto", "required"] | FunctionChoice


class TextFormat(Struct, tag="text"):
    pass


class ObjectFormat(Struct, tag="json_object"):
    pass


class SchemaFormat(Struct, tag="json_schema"):
    """The schema is enforced whatever `strict` says."""

    schema: JsonObject
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | ObjectFormat | SchemaFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponsesRequest(CommonFields, kw_only=True):
    model: str | None = None
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Int64 | None = None
    stop: str | list[str] | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: JsonObject | None = None
    metadata: dict[str, str] | None = None

    include: Annotated[list[str], Meta(description="Logprobs are refused.")] | None = None
    truncation: Annotated[Literal["auto", "disabled"], Meta(description="Not auto.")] | None = None
    previous_response_id: Refused = None
    conversation: Refused = None
    prompt: Refused = None
    background: Refused = None
    context_management: Refused = None
    moderation: Refused = None
    top_logprobs: Refused = None
