"""A Responses request, as a chat request."""

from typing import TypeVar

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.server.apis.conversation import Conversation, chat_tool, named_choice
from tokenmill.server.apis.fields import read_options, refuse_if_set
from tokenmill.server.apis.responses import requests
from tokenmill.server.http.endpoint import RequestHead
from tokenmill.server.jobs.request import ChatRequest, JsonObject

T = TypeVar("T")

_NOTHING_IS_STORED = "this server stores nothing, so send the whole conversation as input"
_USE_CHAT = "/v1/chat/completions gives logprobs"
_REFUSALS = {
    "previous_response_id": _NOTHING_IS_STORED,
    "conversation": _NOTHING_IS_STORED,
    "prompt": _NOTHING_IS_STORED,
    "background": "a response cannot be fetched later",
    "context_management": "the input is never compacted",
    "moderation": "this server has no moderation model",
    "top_logprobs": _USE_CHAT,
}
_LOGPROBS = "message.output_text.logprobs"


def as_chat(wire: requests.ResponsesRequest, head: RequestHead) -> ChatRequest:
    _check(wire)
    options = read_options(wire, head, "resp_", {"text.format": _constraint(wire.text)})
    options.sampling["max_tokens"] = wire.max_output_tokens
    options.wire_names |= {"messages": "input", "max_tokens": "max_output_tokens"}
    choice = wire.tool_choice
    return ChatRequest(
        messages=_messages(wire),
        tools=[chat_tool(t.name, t.description, t.parameters) for t in wire.tools or ()],
        tool_choice=named_choice(choice.name)
        if isinstance(choice, requests.FunctionChoice)
        else choice,
        parallel_tool_calls=wire.parallel_tool_calls is not False,
        reasoning_effort=wire.reasoning.effort if wire.reasoning else None,
        template_kwargs=wire.chat_template_kwargs,
        options=options,
    )


def _check(wire: requests.ResponsesRequest) -> None:
    refuse_if_set(wire, _REFUSALS)
    if _LOGPROBS in (wire.include or ()):
        message = f"include: {_LOGPROBS} is not supported: {_USE_CHAT}."
        raise UnsupportedError(message, parameter="include")
    if wire.truncation == "auto":
        message = "truncation: 'auto' is not supported: the input is never shortened."
        raise UnsupportedError(message, parameter="truncation")


def _messages(wire: requests.ResponsesRequest) -> list[JsonObject]:
    conversation = Conversation()
    if wire.instructions:
        conversation.begin_turn("system", [wire.instructions])
    if isinstance(wire.input, str):
        conversation.begin_turn("user", [wire.input])
    else:
        for index, item in enumerate(wire.input):
            _add_item(conversation, item, f"input[{index}]")
    return conversation.messages


def _add_item(conversation: Conversation, item: requests.InputItem, where: str) -> None:
    def needed(name: str, value: T | None) -> T:
        if value is None:
            message = f"{where}.{name} is missing; a {item.type or 'message'} item needs it."
            raise VLLMValidationError(message, parameter=f"{where}.{name}")
        return value

    match item.type:
        case "reasoning":
            conversation.add_thoughts(_texts(item.content or item.summary or []))
        case "function_call":
            call_id, name = needed("call_id", item.call_id), needed("name", item.name)
            conversation.add_call(call_id, name, needed("arguments", item.arguments))
        case "function_call_output":
            call_id = needed("call_id", item.call_id)
            conversation.add_result(call_id, _texts(needed("output", item.output)))
        case _:
            role, texts = needed("role", item.role), _texts(needed("content", item.content))
            if role == "assistant":  # The items of one earlier response were one turn.
                conversation.add_texts(role, texts)
            else:
                conversation.begin_turn(role, texts)


def _texts(content: str | list[requests.InputPart]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _constraint(text: requests.TextOptions | None) -> JsonObject:
    match text and text.format:
        case requests.SchemaFormat(schema):
            return {"json": schema}
        case requests.ObjectFormat():
            return {"json_object": True}
    return {}
