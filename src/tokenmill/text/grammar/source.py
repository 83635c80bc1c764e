"""Each kind of structured output, checked and written in llguidance's grammar format."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.text.grammar.schema.prepare import JsonStyle, prepare_schema
from tokenmill.text.json_data import MAX_JSON_CHARACTERS, load_json, measure, require_short
from tokenmill.text.reply.markers import as_lark, pieces_of
from tokenmill.text.reply.reasoning import Thought
from tokenmill.utils.unicode import excerpt, require_unicode

MAX_STRUCTURES = 1024  # Each is compared with every trigger.
MAX_GBNF_CHARACTERS = 64 * 1024
MAX_GBNF_RULES = 2000  # Its converter takes quadratic time on a chain of rules.
# llguidance's own test for this takes quadratic time on blank lines, and holds the GIL.
_SIGN_OF_LARK = re.compile(r"^[^\S\n]*+(?:%llguidance\b|start\s*+:)", re.MULTILINE)
# Where only one text can follow, llguidance would write out and tokenise all of it for each mask,
# and a short regex can force gigabytes. With this, a mask looks no further than one token.
# An inner grammar cannot turn it off.
_NO_FORCING = '%llguidance {"no_forcing": true}'
# A string, a comment, a regex or the name of a token. Only the last is of interest, but the others
# may hold what looks like one.
_LARK_LEXEME = re.compile(r'"(?:\\.|[^"\\])*+"?|(?://|#).*|/(?:\\.|[^/\\])*+/?|<[^<>\s]++>')

Grammar = dict[str, Any]  # {"json_schema": ...} or {"lark_grammar": ...}


@dataclass(frozen=True, slots=True)
class GrammarWriter:
    added_ids: Mapping[str, int]  # The tokenizer's added tokens, by name.
    style: JsonStyle

    def write(
        self, kind: str, value: Any, thought: Thought | None, prefix: str, tool_calls: str | None
    ) -> str:
        parts = [self._answer(kind, value) | {"name": "answer"}]
        if tool_calls is not None:
            parts.append({"lark_grammar": self._lark(tool_calls, "tool_calls"), "name": "calls"})
        answer = f"{as_lark(prefix, self.added_ids)} @answer"
        reply = answer if tool_calls is None else f"({answer} | @calls)"
        rules = f"start: {reply}" if thought is None else self._after_thought(thought, reply)
        return json.dumps({"grammars": [{"lark_grammar": f"{_NO_FORCING}\n{rules}"}, *parts]})

    def _answer(self, kind: str, value: Any) -> Grammar:
        match kind:
            case "json":
                return {"json_schema": prepare_schema(value, self.style, kind)}
            case "json_object":
                return {"json_schema": prepare_schema({"type": "object"}, self.style, kind)}
            case "regex":
                require_unicode(value, kind)
                require_short(value, kind)
                lark = f"start: /{llguidance.regex_to_lark(value, '')}/"
            case "choice":
                lark = _choice(value)
            case "grammar":
                lark = self._lark(value, kind)
            case _:
                lark = self._with_token_ids(self._structural_tag(value))
        return {"lark_grammar": lark}

    def _lark(self, text: str, parameter: str) -> str:
        require_unicode(text, parameter)
        require_short(text, parameter)
        return self._with_token_ids(text if _SIGN_OF_LARK.search(text) else _from_gbnf(text))

    def _with_token_ids(self, lark: str) -> str:
        """llguidance knows only special tokens by name, and `<tool_call>` is seldom one."""

        def by_id(lexeme: re.Match[str]) -> str:
            is_added = lexeme[0][0] == "<" and lexeme[0] in self.added_ids
            return f"<[{self.added_ids[lexeme[0]]}]>" if is_added else lexeme[0]

        return _LARK_LEXEME.sub(by_id, lark)

    def _structural_tag(self, value: object) -> str:
        match load_json(value, "structural_tag"):
            case {"structures": [_, *_] as structures, "triggers": [_, *_] as triggers} if all(
                trigger and isinstance(trigger, str) for trigger in triggers
            ):
                if max(len(structures), len(triggers)) > MAX_STRUCTURES:
                    raise _invalid(
                        "structural_tag", f"has more than {MAX_STRUCTURES:,} structures or triggers"
                    )
                tags = [self._tag(structure, triggers) for structure in structures]
            case {"format": _}:
                raise UnsupportedError(
                    "structural_tag with 'format' is not supported; "
                    "give 'structures' and 'triggers'.",
                    parameter="structural_tag",
                )
            case _:
                raise _invalid("structural_tag", "needs a list of structures and one of triggers")
        bracketed = [t.trigger for t in tags if t.trigger[0] == "<" and t.trigger[-1] == ">"]
        are_tokens = all(trigger in self.added_ids for trigger in bracketed)
        return llguidance.StructTag.to_grammar(tags, assume_special=are_tokens)

    def _tag(self, structure: object, triggers: Collection[str]) -> llguidance.StructTag:
        match structure:
            case {"begin": str(begin), "schema": schema, "end": str(end)}:
                trigger = next((text for text in triggers if begin.startswith(text)), None)
                if trigger is None:
                    raise _invalid("structural_tag", f"has no trigger for {excerpt(begin, 40)!r}")
                schema = prepare_schema(schema, self.style, "structural_tag")
                return llguidance.StructTag(trigger=trigger, begin=begin, grammar=schema, end=end)
        raise _invalid("structural_tag", "needs begin, schema and end in every structure")

    def _after_thought(self, thought: Thought, reply: str) -> str:
        """The reply cannot end inside the thought, so `stop` still implies a valid answer."""
        reasoning, (start, end), _ = thought
        opening = f"({as_lark(start, self.added_ids)})"
        rest = "as_text"  # A tag that is one token also counts if it is written in pieces.
        started = "rest GAP?"
        if pieces_of(end)[0] in self.added_ids:
            rest += f" | TEXT {as_lark(end, self.added_ids)}"
        if pieces_of(start)[0] in self.added_ids:
            started = f"{opening}? {started}"  # Some models repeat the tag.
        whole = started if reasoning == "started" else f"({opening} rest GAP?)?"
        rules = [
            f"start: {whole} {reply}",
            f"rest: {rest}",
            f"as_text[lazy]: TEXT {json.dumps(end)}",
            "TEXT: /(?s:.*)/",
            r"GAP: /\n{1,2}/",
        ]
        return "\n".join(rules)


def _choice(choices: object) -> str:
    if not isinstance(choices, list | tuple) or not choices:
        raise _invalid("choice", "must be a list of at least one string")
    measure(choices, "choice", max_characters=MAX_JSON_CHARACTERS)
    for choice in choices:
        require_unicode(choice, "choice")
    # One terminal, since the parser limits how many rules may be alive at once.
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    literals = literals.replace("\x7f", r"\u007f")  # JSON allows a bare DEL, and Lark does not.
    return f"start: CHOICE\nCHOICE: {literals}"


def _from_gbnf(text: str) -> str:
    if len(text) > MAX_GBNF_CHARACTERS:
        raise _invalid(
            "grammar", f"is longer than GBNF's limit of {MAX_GBNF_CHARACTERS:,} characters"
        )
    if text.count("::=") > MAX_GBNF_RULES:
        raise _invalid("grammar", f"has more than GBNF's limit of {MAX_GBNF_RULES:,} rules")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain Exception.
        raise _invalid(
            "grammar", f"is neither Lark with a start rule nor valid GBNF: {excerpt(error)}"
        ) from error


def _invalid(kind: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{kind} {problem}.", parameter=kind)
