"""The pieces from which each format writes a Lark grammar of its calls."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.json_data import MAX_JSON_CHARACTERS
from tokenmill.text.reply.markers import as_lark

Schema: TypeAlias = dict[str, Any]

GAP = "GAP?"
_REMARKS = frozenset(["title", "description", "default", "examples", "$schema", "$comment"])
_DEFINITIONS = frozenset(["$defs", "definitions"])
_ANY_OBJECT = {"type": "object", "x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,40}"}}


class Inexpressible(Exception):
    """The format's syntax cannot be held to this schema."""


class CallGrammar:
    """Methods return Lark expressions. A function's schema is None if any arguments will do."""

    def __init__(
        self, schemas: Mapping[str, Schema | None], added_ids: Mapping[str, int], parallel: bool
    ) -> None:
        self._schemas, self._added_ids, self._parallel = schemas, added_ids, parallel
        self._rules: dict[str, str] = {}  # Their names, by what follows the name.
        self._size = 0
        self._root: Schema = {}  # Of the function whose rules are being written.

    def finish(self, start: str) -> str:
        rules = (name + body for body, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, r"GAP: /[ \n]/", "TEXT: /(?s:.*)/"])

    def rule(self, expression: str, options: str = "") -> str:
        if (body := f"{options}: {expression}") not in self._rules:
            self._size += len(body)
            if self._size > MAX_JSON_CHARACTERS:
                raise VLLMValidationError(
                    f"The tools' schemas are longer than the limit of {MAX_JSON_CHARACTERS:,} "
                    "characters for forced calls.",
                    parameter="tools",
                )
        return self._rules.setdefault(body, f"rule_{len(self._rules)}")

    def marker(self, text: str) -> str:
        return as_lark(text, self._added_ids)

    def text_up_to(self, marker: str) -> str:
        """Any text, and the marker. One that is a token also counts if it is written in pieces."""
        spelt = self.rule(f"TEXT {json.dumps(marker)}", "[lazy]")
        is_token = marker in self._added_ids
        return self.rule(f"{spelt} | TEXT {self.marker(marker)}") if is_token else spelt

    def one_or_more(self, expression: str, separator: str = "") -> str:
        one = self.rule(expression)
        return f"{one} ({separator} {one})*" if self._parallel else one

    def any_function(self, write: Callable[[str, Schema | None], str]) -> str:
        """`write` gets each function's name and schema."""
        calls = []
        for name, schema in self._schemas.items():
            self._root = schema or {}
            calls.append(self.rule(write(name, schema)))
        return self.rule(" | ".join(calls))

    def json(self, schema: Schema | None) -> str:
        """A function's arguments, or one part of them. It stays a document of its own."""
        # This imports llguidance, which a server without forced calls need not wait for.
        from tokenmill.text.grammar.schema.prepare import JsonStyle, prepare_schema

        if schema is None:
            return self.rule(f"%json {json.dumps(_ANY_OBJECT)}")
        if schema is not self._root and '"$ref"' in (text := json.dumps(schema)):
            if text.count('"$ref"') != sum(text.count(f'"#/{key}/') for key in _DEFINITIONS):
                raise Inexpressible
            schema = schema | {key: self._root[key] for key in _DEFINITIONS & self._root.keys()}
        return self.rule(f"%json {json.dumps(prepare_schema(schema, JsonStyle(), 'tools'))}")

    def json_call(self, arguments_key: str = "arguments") -> str:
        def write(name: str, schema: Schema | None) -> str:
            # In JSON's own lexemes, or an answer in JSON could not start alike.
            lexemes = [
                "{",
                '"name"',
                ":",
                " ",
                json.dumps(name),
                ",",
                " ",
                f'"{arguments_key}"',
                ":",
                " ",
            ]
            return f'{" ".join(map(json.dumps, lexemes))} {self.json(schema)} "}}"'

        return self.any_function(write)

    def json_calls(self) -> str:
        calls = self.one_or_more(self.json_call(), f'"," {GAP}')
        return f'"[" {calls} "]"'

    def members(
        self, schema: Schema, write: Callable[[str, Schema], str], separator: str = ""
    ) -> str:
        """An object's properties in their order, of which the optional ones may be missing."""
        require_only(schema, "type", "properties", "required", "additionalProperties")
        properties, required = schema.get("properties"), set(schema.get("required", ()))
        is_open = schema.get("additionalProperties", False) is not False
        if not isinstance(properties, dict) or is_open or required - properties.keys():
            raise Inexpressible
        first = later = '""'  # What may remain, before any member is written and after one is.
        for key, value in reversed(properties.items()):
            member = self.rule(write(key, self.resolved(value)))
            first = f"{member} {later}" if key in required else f"{member} {later} | {first}"
            later = f"({separator} {member}){'' if key in required else '?'} {later}"
            first, later = self.rule(first), self.rule(later)
        return first

    def resolved(self, schema: object) -> Schema:
        """The definition, if the schema only refers to one."""
        match schema:
            case {"$ref": str(path)} if isinstance(schema, dict):
                require_only(schema, "$ref")
                group, _, name = path.removeprefix("#/").partition("/")
                schema = self._root.get(group, {}).get(name) if group in _DEFINITIONS else None
        if not isinstance(schema, dict):
            raise Inexpressible
        return schema

    def alternatives(self, schema: Schema) -> list[Schema]:
        """Schemas of one type or of listed values, which together allow what this one does."""
        if "anyOf" in schema:
            require_only(schema, "anyOf")
            found = [self.resolved(each) for each in schema["anyOf"]]
        elif isinstance(schema.get("type"), list) and not {"enum", "const"} & schema.keys():
            found = [schema | {"type": each} for each in schema["type"]]
        else:
            found = [schema]
        if not all(isinstance(each.get("type"), str) or listed(each) for each in found):
            raise Inexpressible
        return found


def listed(schema: Schema) -> list[Any]:
    """The only values that the schema allows, if it names them."""
    if not {"enum", "const"} & schema.keys():
        return []
    require_only(schema, "type", "const" if "const" in schema else "enum")
    return [schema["const"]] if "const" in schema else list(schema["enum"])


def require_only(schema: Schema, *keywords: str) -> None:
    if schema.keys() - _REMARKS - _DEFINITIONS - set(keywords):
        raise Inexpressible
