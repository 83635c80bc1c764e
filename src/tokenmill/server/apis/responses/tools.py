"""Tools of every kind as plain functions, and the way back from a function to its tool."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.exceptions import VLLMValidationError
from tokenmill.server.apis.conversation import needed, refuse_type
from tokenmill.server.apis.custom_tools import custom_constraint, custom_function
from tokenmill.server.apis.responses.requests import InputFormat, Tool, ToolChoice
from tokenmill.server.apis.toolbox import Toolbox, function_of, quote, refuse_forced
from tokenmill.server.jobs.request import JsonObject

SEARCH = "tool_search"

# OpenAI's servers run these. A client loses nothing but the tool when one is left out.
HOSTED = frozenset(
    [
        "clock",
        "code_interpreter",
        "file_search",
        "image_generation",
        "mcp",
        "programmatic_tool_calling",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
    ]
)
_MAX_NAMESPACE_CHARS = 256  # It is repeated in the name of each of its tools.


class Origin(NamedTuple):
    """The client's tool for which a function stands."""

    type: str  # function, custom or tool_search.
    name: str
    namespace: str | None = None
    grammar: JsonObject | None = None  # Of a custom tool, as a constraint.


class Tools:
    def __init__(self, declared: list[Tool]) -> None:
        self.box = Toolbox()
        self._origins: dict[str, Origin] = {}
        self._by_short_name: dict[str, str | None] = {}  # None where namespaces share the name.
        # Only a client that searches can load a deferred tool. For others, all are listed.
        self._can_defer = any(_is_client_search(tool) for tool in declared)
        self.forced_grammar: Origin | None = None  # The tool whose input the whole answer is.
        self.declare(declared, "tools")

    def declare(self, tools: list[Tool], where: str) -> None:
        for function, tool, place in self._functions(tools, where):
            is_deferred = self._can_defer and bool(tool.defer_loading)
            self.box.declare(function, place, is_deferred=is_deferred)

    def load(self, tools: list[Tool], where: str) -> list[str]:
        """Adds tools in mid-conversation, and returns the words that tell the model so."""
        texts = []
        for function, _, place in self._functions(tools, where):
            if function["name"] not in self.box:
                self.box.declare(function, place, is_deferred=True)
            texts.append(self.box.load(function["name"]))
        return texts

    def origin_of(self, name: str) -> Origin:
        """A model may leave out the namespace, or call a tool that does not exist."""
        return self._origins.get(self._resolve(name)) or Origin("function", name)

    def offer(self, choice: str | ToolChoice | None) -> tuple[list[JsonObject], str | JsonObject]:
        """The tools and the tool choice of the chat request."""
        chosen: str | JsonObject
        forced = None
        if not isinstance(choice, ToolChoice):
            chosen = choice or "auto"
        elif choice.type == "allowed_tools":
            allowed = needed(choice.tools, "tool_choice.tools")
            self.box.restrict(self._names_of(allowed))
            chosen = choice.mode or "auto"
        elif choice.type in ("function", "custom"):
            forced = self._name_of(choice, "tool_choice")
            chosen = self.box.force(forced)
        else:
            refuse_forced(choice.type)
        tools = self.box.offer(is_call_required=chosen == "required")
        if chosen == "required" and len(tools) == 1:
            forced = tools[0]["function"]["name"]
        if forced and self._origins[forced].grammar:
            # A grammar cannot be enforced inside a JSON string, so the model writes the bare input.
            self.forced_grammar, chosen = self._origins[forced], "none"
        return tools, chosen

    def _functions(
        self, tools: list[Tool], where: str, namespace: Tool | None = None
    ) -> Iterator[tuple[JsonObject, Tool, str]]:
        """Yields each function with its tool and that tool's place in the request."""
        # Only the first function describes the namespace, or the prompt would grow as a product.
        preface = (namespace.description or None) if namespace else None
        prefix = namespace.name if namespace else None
        for index, tool in enumerate(tools):
            place = f"{where}[{index}]"
            kind = needed(tool.type, f"{place}.type")
            if kind in HOSTED or (kind == SEARCH and not _is_client_search(tool)):
                self.box.skip(kind)
            elif tool.allowed_callers and "direct" not in tool.allowed_callers:
                self.box.skip("programmatic_tool_calling")
            elif kind == "namespace" and not namespace:
                _check_namespace(needed(tool.name, f"{place}.name"), f"{place}.name")
                yield from self._functions(tool.tools or [], f"{place}.tools", tool)
            elif kind in ("function", "custom", SEARCH):
                name = SEARCH if kind == SEARCH else needed(tool.name, f"{place}.name")
                origin = Origin(kind, name, prefix, _grammar(tool, place))
                yield _function(self._register(origin), preface, tool), tool, place
                preface = None
            else:
                refuse_type(kind, place)

    def _register(self, origin: Origin) -> str:
        name = function_name(origin.namespace, origin.name)
        self._origins.setdefault(name, origin)
        if self._by_short_name.setdefault(origin.name, name) != name:
            self._by_short_name[origin.name] = None
        return name

    def _resolve(self, name: str) -> str:
        return name if name in self._origins else self._by_short_name.get(name) or name

    def _name_of(self, choice: ToolChoice, where: str) -> str:
        given = function_name(choice.namespace, needed(choice.name, f"{where}.name"))
        if (name := self._resolve(given)) not in self._origins:
            problem = (
                "is in several namespaces" if name in self._by_short_name else "is not in tools"
            )
            message = f"{where} names {quote(name)}, which {problem}."
            raise VLLMValidationError(message, parameter=where)
        return name

    def _names_of(self, allowed: list[ToolChoice]) -> set[str]:
        namespaces = {choice.name for choice in allowed if choice.type == "namespace"} - {None}
        names = {name for name, origin in self._origins.items() if origin.namespace in namespaces}
        for index, choice in enumerate(allowed):
            if choice.type in ("function", "custom"):
                names.add(self._name_of(choice, f"tool_choice.tools[{index}]"))
            elif choice.type == SEARCH:
                names.add(SEARCH)
        return names


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _is_client_search(tool: Tool) -> bool:
    return tool.type == SEARCH and tool.execution == "client"


def _check_namespace(name: str, where: str) -> None:
    if len(name) > _MAX_NAMESPACE_CHARS:
        message = f"{where} must have at most {_MAX_NAMESPACE_CHARS} characters."
        raise VLLMValidationError(message, parameter=where)


def _grammar(tool: Tool, where: str) -> JsonObject | None:
    if tool.type != "custom" or not tool.format or tool.format.type == "text":
        return None
    definition = needed(tool.format.definition, f"{where}.format.definition")
    return custom_constraint(tool.format.syntax, definition)


def _function(name: str, preface: str | None, tool: Tool) -> JsonObject:
    texts = [preface, tool.description]
    if tool.output_schema:
        texts.append(f"Its result has this schema: {json.dumps(tool.output_schema)}")
    if tool.type != "custom":
        return function_of(name, texts, tool.parameters, tool.strict)
    form = tool.format or InputFormat("text")
    return custom_function(name, texts, form.syntax, form.definition)
