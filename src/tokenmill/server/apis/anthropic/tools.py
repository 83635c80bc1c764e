"""Anthropic's tools, as plain functions."""

import json

from tokenmill.server.apis.anthropic.requests import Tool, ToolChange, ToolUseChoice
from tokenmill.server.apis.conversation import needed, refuse_type
from tokenmill.server.apis.toolbox import Toolbox, function_of, refuse_forced
from tokenmill.server.jobs.request import JsonObject

_SEARCH = "tool_search_tool"
# Anthropic's servers run these. A type is one of them followed by the date of its version.
_HOSTED = ("advisor", "code_execution", "mcp_toolset", _SEARCH, "wait", "web_fetch", "web_search")


class Tools:
    def __init__(self, declared: list[Tool]) -> None:
        self.box = Toolbox()
        self._hosted_names: set[str | None] = set()
        # Where the server was to search for deferred tools, nothing would ever load them.
        can_defer = not any(_hosted_kind(tool) == _SEARCH for tool in declared)
        for index, tool in enumerate(declared):
            self._declare(tool, f"tools[{index}]", can_defer and bool(tool.defer_loading))

    def add(self, change: ToolChange, where: str) -> str:
        """Adds a tool in mid-conversation, and returns the words that tell the model so."""
        if change.type != "tool_definition":
            return self.box.load(_referenced(change, where))
        where = f"{where}.definition"
        tool = needed(change.definition, where)
        name = tool.name or needed(tool.type, f"{where}.name")
        if name not in self.box:
            self._declare(tool, where, is_deferred=True)
        return self.box.load(name)

    def remove(self, change: ToolChange, where: str) -> str:
        return self.box.withdraw(_referenced(change, where))

    def offer(self, choice: ToolUseChoice) -> tuple[list[JsonObject], str | JsonObject]:
        """The tools and the tool choice of the chat request."""
        chosen: str | JsonObject = "required" if choice.type == "any" else choice.type
        if choice.type == "tool":
            name = needed(choice.name, "tool_choice.name")
            if name in self._hosted_names and name not in self.box:
                refuse_forced(name)
            chosen = self.box.force(name)
        return self.box.offer(is_call_required=choice.type == "any"), chosen

    def _declare(self, tool: Tool, where: str, is_deferred: bool) -> None:
        if kind := _hosted_kind(tool):
            self.box.skip(kind)
            self._hosted_names.add(tool.name)
        elif tool.type is not None and tool.type != "custom":
            # The client runs these, but only Anthropic's models know their parameters.
            refuse_type(tool.type, where)
        else:
            texts = [tool.description]
            if tool.input_examples:
                texts.append(f"Examples of its input: {json.dumps(tool.input_examples)}")
            name = needed(tool.name, f"{where}.name")
            schema = needed(tool.input_schema, f"{where}.input_schema")
            function = function_of(name, texts, schema, tool.strict)
            self.box.declare(function, where, is_deferred=is_deferred)


def _hosted_kind(tool: Tool) -> str | None:
    if tool.allowed_callers and "direct" not in tool.allowed_callers and tool.input_schema:
        return "code_execution"  # Only code that the server runs could call it.
    return next((kind for kind in _HOSTED if (tool.type or "").startswith(kind)), None)


def _referenced(change: ToolChange, where: str) -> str:
    if change.type != "tool_reference":
        refuse_type(change.type, where)
    return needed(change.name, f"{where}.name")
