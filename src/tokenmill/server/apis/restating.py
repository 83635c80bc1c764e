"""The tools with which another API's request is restated as a chat request."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from tokenmill.exceptions import UnsupportedError
from tokenmill.server.apis.openai.requests import (
    CommonSampling,
    Int64,
    JsonObject,
    StructuredOutputs,
)
from tokenmill.server.limits import MAX_REQUEST_ID_CHARS

Refused = Annotated[Any, Meta(description="Refused unless null, false, zero or empty.")]


class ChatFields(CommonSampling, kw_only=True):
    """Fields that go to the chat request as they are. Most are vLLM's additions."""

    stream: bool | None = None
    logit_bias: dict[Int64, float] | None = None
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: JsonObject | None = None
    request_id: Annotated[str, Meta(max_length=MAX_REQUEST_ID_CHARS)] | None = None
    priority: Int64 | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None

    def chat_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ChatFields.__struct_fields__}


class Conversation:
    """Builds chat messages from the flat items or blocks in which other APIs hold a history."""

    def __init__(self) -> None:
        self.messages: list[JsonObject] = []

    def begin_turn(self, role: str, texts: list[str]) -> None:
        self.messages.append({"role": role, "content": texts})

    def add_texts(self, role: str, texts: list[str]) -> None:
        self._turn_of(role)["content"] += texts

    def add_thoughts(self, texts: list[str]) -> None:
        if any(texts):
            self._turn_of("assistant").setdefault("reasoning", []).extend(texts)

    def add_call(self, call_id: str, name: str, arguments: str | JsonObject) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._turn_of("assistant").setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def _turn_of(self, role: str) -> JsonObject:
        """The last turn if it is that role's, else a new one."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.begin_turn(role, [])
        return self.messages[-1]


def chat_tool(name: str, description: str | None, parameters: JsonObject | None) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def refuse_if_set(wire: Struct, reasons: dict[str, str]) -> None:
    """`reasons` says, for each field that is not implemented, why or what to do instead."""
    for name, reason in reasons.items():
        if getattr(wire, name):
            raise UnsupportedError(f"{name} is not supported: {reason}.", parameter=name)
