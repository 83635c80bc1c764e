"""The functions that a model may call, which can change in the course of a conversation."""

import json
import logging
from typing import NoReturn

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.server.apis.conversation import named_choice
from tokenmill.server.errors import SchemaError
from tokenmill.server.http.decoding import decode
from tokenmill.server.jobs.request import JsonObject
from tokenmill.text.tools.offer import MAX_TOOLS
from tokenmill.utils.unicode import excerpt

logger = logging.getLogger(__name__)


class Toolbox:
    """A function is either listed at the top of the prompt, or deferred until it is loaded.

    A loaded function is described at that point in the conversation. Listing it instead would
    change the top of the prompt, and so waste all that the prefix cache holds.
    """

    def __init__(self) -> None:
        self._functions: dict[str, JsonObject] = {}
        self._deferred: set[str] = set()
        self._available: set[str] = set()
        self._described: set[str] = set()
        self._skipped: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def declare(self, function: JsonObject, where: str, *, is_deferred: bool = False) -> None:
        name = function["name"]
        if name in self._functions:
            raise VLLMValidationError(f"{where} repeats the name {quote(name)}.", parameter=where)
        if len(self._functions) == MAX_TOOLS:
            message = f"{where}: a request may have at most {MAX_TOOLS} tools."
            raise VLLMValidationError(message, parameter=where)
        self._functions[name] = function
        if is_deferred:
            self._deferred.add(name)
        else:
            self._available.add(name)
            self._described.add(name)

    def load(self, name: str) -> str:
        """Makes a function callable, and returns the words that tell the model so."""
        if name not in self._functions:
            return f"[The function {name} is not available.]"
        self._available.add(name)
        if name in self._described:
            return f"The function {name} is available."
        self._described.add(name)
        definition = json.dumps(self._functions[name], ensure_ascii=False)
        return f"This function is now available: {definition}"

    def withdraw(self, name: str) -> str:
        self._available.discard(name)
        return f"The function {name} is no longer available."

    def force(self, name: str) -> JsonObject:
        """The tool choice that forces a call. A function that was never loaded is listed."""
        if name in self._deferred - self._described:
            self._deferred.remove(name)
            self._available.add(name)
        return named_choice(name)

    def restrict(self, names: set[str]) -> None:
        self._available &= names

    def skip(self, kind: str) -> None:
        """Leaves out a tool that the API's own servers would run. The model is told its `kind`."""
        self._skipped.add(kind)

    def describe_skipped(self) -> list[str]:
        """Else a model that was told to search would make up what it found."""
        # With no search for tools, all of them are listed, so the model lacks nothing.
        kinds = sorted(kind for kind in self._skipped if not kind.startswith("tool_search"))
        if not kinds:
            return []
        return [
            f"These tools are not available here: {', '.join(kinds)}. "
            "If a task needs one, say so, and do not make up its results."
        ]

    def offer(self, *, is_call_required: bool) -> list[JsonObject]:
        """The tools of the chat request."""
        if self._skipped:
            kinds = ", ".join(sorted(self._skipped))
            if is_call_required and not self._available:
                refuse_forced(kinds)
            logger.warning("Skipped tools that this server does not run: %s.", kinds)
        return [
            {"type": "function", "function": function}
            | ({"defer_loading": True} if name in self._deferred else {})
            for name, function in self._functions.items()
            if name in self._available
        ]


def function_of(
    name: str, texts: list[str | None], parameters: JsonObject | None, strict: bool | None = None
) -> JsonObject:
    """`texts` are the paragraphs of its description."""
    paragraphs = [text for text in texts if text is not None]
    description = "\n\n".join(paragraphs) if paragraphs else None
    function: JsonObject = {"name": name, "description": description, "parameters": parameters}
    function["strict"] = strict or None
    return {key: value for key, value in function.items() if value is not None}


def as_object(arguments: str) -> JsonObject:
    """A call's arguments. For broken JSON, an empty object would pass as a call with defaults."""
    try:
        return decode(arguments.encode(), JsonObject) if arguments else {}
    except SchemaError:
        return {"INVALID_JSON": arguments}


def refuse_forced(kind: str) -> NoReturn:
    message = f"tool_choice forces {quote(kind)}, which is not supported: no tool runs here."
    raise UnsupportedError(message, parameter="tool_choice")


def quote(name: str) -> str:
    return repr(excerpt(name, 64))
