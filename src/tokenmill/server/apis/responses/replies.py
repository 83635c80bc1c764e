"""What the server sends: a response, and the events that build it up."""

from typing import Literal

from msgspec import Struct

from tokenmill.server.apis.openai.replies import ErrorDetail
from tokenmill.server.apis.responses.requests import ReasoningOptions, TextOptions, ToolChoice
from tokenmill.server.jobs.request import JsonObject

ItemStatus = Literal["in_progress", "completed", "incomplete"]
ErrorCode = Literal["invalid_prompt", "server_error"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: tuple[()] = ()
    logprobs: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: tuple[()] = ()
    encrypted_content: str | None = None


class CallItem(Struct, tag="function_call", omit_defaults=True):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct, tag="custom_tool_call", omit_defaults=True):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class SearchCallItem(Struct, tag="tool_search_call"):
    id: str
    status: ItemStatus
    call_id: str
    arguments: JsonObject
    execution: Literal["client"] = "client"


OutputItem = MessageItem | ReasoningItem | CallItem | CustomCallItem | SearchCallItem


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseError(Struct):
    code: ErrorCode
    message: str


class Response(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: ItemStatus | Literal["failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None

    previous_response_id: str | None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[JsonObject]
    tool_choice: str | ToolChoice
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions | None
    metadata: dict[str, str]
    store: bool


class Deletion(Struct):
    id: str
    object: Literal["response.deleted"] = "response.deleted"
    deleted: bool = True


class InputTokens(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"


class ResponseEvent(Struct, omit_defaults=True):
    """`type` says which of the other fields are present."""

    type: str
    sequence_number: int
    response: Response | None = None

    output_index: int | None = None
    item: OutputItem | None = None
    item_id: str | None = None
    content_index: int | None = None
    part: OutputText | ReasoningText | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: tuple[()] | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None

    code: ErrorCode | None = None
    message: str | None = None
    error: ErrorDetail | None = None
