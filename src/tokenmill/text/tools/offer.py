"""The tools that a request offers, and its `tool_choice`, checked."""

from dataclasses import dataclass
from typing import Any, Literal

from tokenmill.exceptions import UnsupportedError
from tokenmill.text.json_data import invalid, load_json
from tokenmill.utils.unicode import excerpt

MAX_TOOLS = 1024


@dataclass(frozen=True, slots=True)
class Offer:
    # In OpenAI's shape. A tool with `defer_loading` can be called but is not shown, because its
    # definition comes later in the conversation.
    shown_tools: list[dict[str, Any]]
    choice: Literal["none", "auto", "required", "named"]
    functions: dict[str, dict[str, Any]]  # By name. With "named", only that one.

    @property
    def enforced_names(self) -> list[str]:
        """The functions whose calls must fit their schemas."""
        if self.choice == "auto":
            return [name for name, each in self.functions.items() if each.get("strict") is True]
        return [] if self.choice == "none" else list(self.functions)

    @classmethod
    def of(cls, tools: object, tool_choice: object) -> "Offer":
        checked = [] if tools is None else _tool_list(tools)
        functions: dict[str, dict[str, Any]] = {}
        for index, tool in enumerate(checked):
            function = _function(tool, f"tools[{index}]")
            if functions.setdefault(function["name"], function) is not function:
                raise invalid(f"tools[{index}]", f"repeats the name {_quote(function['name'])}")
        shown = [tool for tool in checked if not tool.pop("defer_loading", False)]

        match tool_choice:
            case None | "auto":
                return cls(shown, "auto" if checked else "none", functions)
            case "none":
                return cls(shown, "none", functions)
            case "required" if checked:
                return cls(shown, "required", functions)
            case "required":
                raise invalid("tool_choice", "is 'required', but the request has no tools")
            case {"type": "function", "function": {"name": str(name)}}:
                if name not in functions:
                    raise invalid("tool_choice", f"names {_quote(name)}, which is not in tools")
                return cls(shown, "named", {name: functions[name]})
        raise invalid("tool_choice", "must be 'none', 'auto', 'required' or a named function")


def _tool_list(tools: object) -> list[Any]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise invalid("tools", f"must be a list of at most {MAX_TOOLS} tools")
    return list(load_json(tools, "tools"))


def _function(tool: object, where: str) -> dict[str, Any]:
    match tool:
        case {"type": str(kind)} if kind != "function":
            raise UnsupportedError(
                f"{where}: tools of type {_quote(kind)} are not supported, only functions.",
                parameter=where,
            )
        case {"function": {"name": str(name)} as function} if name:
            if not isinstance(function.get("parameters"), dict | None):
                raise invalid(f"{where}.function.parameters", "must be a JSON schema object")
            if not isinstance(function.get("strict"), bool | None):
                raise invalid(f"{where}.function.strict", "must be true or false")
            return dict(function)
    raise invalid(where, "must have a function with a name")


def _quote(name: str) -> str:
    return repr(excerpt(name, 64))
