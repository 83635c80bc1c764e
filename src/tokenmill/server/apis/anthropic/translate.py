"""A Messages request, as a chat request."""

from tokenmill.exceptions import VLLMValidationError
from tokenmill.server.apis.anthropic import requests
from tokenmill.server.apis.conversation import Conversation, chat_tool, named_choice
from tokenmill.server.apis.fields import read_options, refuse_if_set
from tokenmill.server.http.endpoint import RequestHead
from tokenmill.server.jobs.request import ChatRequest, JsonObject

_REFUSALS = dict.fromkeys(("container", "mcp_servers"), "this server runs no tools itself")


def as_chat(wire: requests.CountRequest, head: RequestHead) -> ChatRequest:
    refuse_if_set(wire, _REFUSALS)
    messages, is_prefilled = _without_empty_prefill(_messages(wire))
    config = wire.output_config or requests.OutputConfig()
    choice = wire.tool_choice or requests.ToolUseChoice("auto")
    output_format = config.format or wire.output_format
    formats = {"output_config.format": {"json": output_format.schema}} if output_format else {}
    options = read_options(wire, head, "msg_", formats)
    options.max_tokens_is_ceiling = True
    if isinstance(wire, requests.MessagesRequest):
        options.sampling["stop"] = wire.stop_sequences
        options.wire_names["stop"] = "stop_sequences"
    thinking = {"enable_thinking": wire.thinking.type != "disabled"} if wire.thinking else {}
    return ChatRequest(
        messages=messages,
        continue_final_message=is_prefilled,
        tools=[chat_tool(t.name, t.description, t.input_schema) for t in wire.tools or ()],
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=config.effort,
        template_kwargs=thinking | (wire.chat_template_kwargs or {}),
        options=options,
    )


def _messages(wire: requests.CountRequest) -> list[JsonObject]:
    """Neighbouring messages of one role are one turn, as the API defines."""
    conversation = Conversation()
    if wire.system:
        conversation.add_texts("system", _texts(wire.system))
    for index, message in enumerate(wire.messages):
        if isinstance(message.content, str):
            conversation.add_texts(message.role, [message.content])
            continue
        for position, block in enumerate(message.content):
            _add_block(conversation, message.role, block, f"messages[{index}].content[{position}]")
    return conversation.messages


def _add_block(
    conversation: Conversation, role: str, block: requests.InputBlock, where: str
) -> None:
    match role, block:
        case _, requests.TextBlock(text):
            conversation.add_texts(role, [text])
        case "assistant", requests.ThinkingBlock(thought):
            conversation.add_thoughts([thought])
        case "assistant", requests.RedactedThinkingBlock():
            pass
        case "assistant", requests.ToolUseBlock(call_id, name, arguments):
            conversation.add_call(call_id, name, arguments)
        case "user", requests.ToolResultBlock(call_id, content, is_error):
            notice = ["Error:"] if is_error else []  # Templates have no place for the flag.
            conversation.add_result(call_id, notice + _texts(content or []))
        case _:
            message = (
                f"{where}: a {role} message cannot hold a {block.__struct_config__.tag} block."
            )
            raise VLLMValidationError(message, parameter=where)


def _texts(content: str | list[requests.TextBlock]) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


def _without_empty_prefill(messages: list[JsonObject]) -> tuple[list[JsonObject], bool]:
    """Also tells whether the last turn is the beginning of the reply, which the model continues."""
    match messages[-1:]:
        case [{"role": "assistant", "content": texts} as last] if "tool_calls" not in last:
            return (messages, True) if any(texts) else (messages[:-1], False)
    return messages, False


def _tool_choice(choice: requests.ToolUseChoice) -> str | JsonObject:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        message = "tool_choice.name is missing; a choice of type 'tool' needs it."
        raise VLLMValidationError(message, parameter="tool_choice.name")
    return named_choice(choice.name)
