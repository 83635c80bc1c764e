"""Builds the messages and tools of a chat request from those of another API."""

from tokenmill.server.jobs.request import JsonObject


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


def named_choice(name: str) -> JsonObject:
    """The tool choice that forces a call of that function."""
    return {"type": "function", "function": {"name": name}}
