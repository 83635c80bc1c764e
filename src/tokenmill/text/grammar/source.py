"""Each kind of structured output, checked and written in llguidance's grammar format."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenmill.exceptions import UnsupportedError
from tokenmill.text.grammar.lark import (
    MAX_GRAMMAR_BYTES,
    Lark,
    Mark,
    TooLarge,
    as_regex,
    literal,
    split_marks,
)
from tokenmill.text.grammar.schema.nodes import SchemaProblem
from tokenmill.text.grammar.schema.rules import JsonRules
from tokenmill.text.grammar.schema.shapes import Compilation, Document
from tokenmill.text.grammar.schema.watch import Watch
from tokenmill.text.json_data import MAX_JSON_CHARACTERS, invalid, load_json, measure, require_short
from tokenmill.text.reply.markers import pieces_of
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
# A string, a comment, a regex, the name of a token or `%json`. Only the last two are of interest,
# but the others may hold what looks like them.
_LARK_LEXEME = re.compile(
    r'"(?:\\.|[^"\\])*+"?|(?://|#).*|/(?:\\.|[^/\\])*+/?|<[^<>\s]++>|%json\s*+'
)


class Source(NamedTuple):
    grammar: str
    first_watch: Watch | None  # On a value with which the reply may begin.
    # By the name of a capture: the text with which that ends, and the watch on what follows.
    watches: dict[str, tuple[bytes, Watch]]


class GrammarWriter:
    """Writes one constraint. Raises `SchemaProblem` and `TooLarge`."""

    def __init__(self, added_ids: Mapping[str, int], whitespace: str | None) -> None:
        self._added_ids = added_ids  # The tokenizer's added tokens, by name.
        self._whitespace = whitespace
        self._compilation = Compilation()
        self._marks: dict[str, Mark] = {}  # Their schemas are documents.
        self._parts: dict[str, str] = {}  # Inner grammars, by name.
        self._embedded_bytes = 0

    def write(
        self, kind: str, value: object, thought: Thought | None, prefix: str, tool_calls: str | None
    ) -> Source:
        watched = None
        if kind in ("json", "json_object"):
            document = self._document(value if kind == "json" else {"type": "object"}, kind)
            watched = document if document.needs_watch else None
            self._parts["answer"] = self._json(document)
        else:
            self._parts["answer"] = self._answer(kind, value)
        lark, reply = Lark("reply", self._added_ids), "@answer"
        if prefix:
            head = lark.marker(prefix)
            reply = f"{lark.mark(head, lark.head_of(prefix), watched) if watched else head} {reply}"
            watched = None
        if tool_calls is not None:
            self._parts["calls"] = self._lark(tool_calls, "tool_calls")
            reply = f"({reply} | @calls)"
        if thought is not None:
            reply = f"{self._thought(lark, thought, watched)} {reply}"
            watched = None if thought.reasoning == "started" else watched
        grammars = [{"lark_grammar": f"{_NO_FORCING}\n{lark.finish(reply)}"}]
        grammars += ({"lark_grammar": text, "name": name} for name, text in self._parts.items())
        marks = self._marks | lark.marks
        return Source(
            json.dumps({"grammars": grammars}),
            Watch.of(watched) if watched else None,
            {name: (it.head.encode(), Watch.of(it.schema, it.key)) for name, it in marks.items()},
        )

    def _answer(self, kind: str, value: Any) -> str:
        match kind:
            case "regex":
                require_unicode(value, kind)
                require_short(value, kind)
                return f"start: {as_regex(value)}"
            case "choice":
                return _choice(value)
            case "grammar":
                return self._lark(value, kind)
        return self._structural_tag(value)

    def _lark(self, text: str, parameter: str) -> str:
        require_unicode(text, parameter)
        text, marks = split_marks(text)
        require_short(text, parameter)
        documents: dict[int, Document] = {}
        for name, mark in marks.items():
            if id(mark.schema) not in documents:
                documents[id(mark.schema)] = self._document(mark.schema, parameter)
            self._marks[name] = mark._replace(schema=documents[id(mark.schema)])
        return self._resolved(text if _SIGN_OF_LARK.search(text) else _from_gbnf(text), parameter)

    def _document(self, value: object, parameter: str) -> Document:
        schema = load_json(value, parameter)
        if not isinstance(schema, dict | bool):
            raise invalid(parameter, "must be a JSON schema object")
        measure(schema, parameter, max_characters=MAX_JSON_CHARACTERS)
        return Document(schema, self._compilation)

    def _json(self, document: Document) -> str:
        lark = Lark("json", self._added_ids)
        return lark.finish(JsonRules(lark, self._whitespace).value(document.root))

    def _resolved(self, lark: str, parameter: str) -> str:
        """With ids for added tokens, since llguidance knows only special ones by name, and with
        our own rules for each `%json`, since llguidance's leave out valid values."""
        pieces, done, position = [], 0, 0
        while lexeme := _LARK_LEXEME.search(lark, position):
            text, position = lexeme[0], lexeme.end()
            if text[0] == "<" and text in self._added_ids:
                text = f"<[{self._added_ids[text]}]>"
            elif text[0] == "%":
                try:
                    schema, position = json.JSONDecoder().raw_decode(lark, position)
                except (ValueError, RecursionError):
                    raise invalid(parameter, "has a %json that is not valid JSON") from None
                if isinstance(schema, dict) and "x-guidance" in schema:  # It asks for llguidance's.
                    continue
                text = self._embedded(self._document(schema, parameter))
            pieces += [lark[done : lexeme.start()], text]
            done = position
        return "".join(pieces) + lark[done:]

    def _embedded(self, document: Document) -> str:
        if not document.is_exact:  # Nothing tells a watch where the value begins.
            raise SchemaProblem(
                "a %json says more than a grammar can; give it as a json constraint"
            )
        name = f"json_{len(self._parts)}"
        self._parts[name] = self._json(document)
        self._embedded_bytes += len(self._parts[name])
        if self._embedded_bytes > MAX_GRAMMAR_BYTES:
            raise TooLarge
        return f"@{name}"

    def _structural_tag(self, value: object) -> str:
        match load_json(value, "structural_tag"):
            case {"structures": [_, *_] as structures, "triggers": [_, *_] as triggers} if all(
                trigger and isinstance(trigger, str) for trigger in triggers
            ):
                if max(len(structures), len(triggers)) > MAX_STRUCTURES:
                    raise invalid(
                        "structural_tag", f"has more than {MAX_STRUCTURES:,} structures or triggers"
                    )
                return self._tagged(structures, triggers)
            case {"format": _}:
                raise UnsupportedError(
                    "structural_tag with 'format' is not supported; "
                    "give 'structures' and 'triggers'.",
                    parameter="structural_tag",
                )
            case _:
                raise invalid("structural_tag", "needs a list of structures and one of triggers")

    def _tagged(self, structures: list[object], triggers: Collection[str]) -> str:
        lark = Lark("tags", self._added_ids)
        rules, tags = JsonRules(lark, self._whitespace), []
        begins: dict[str, Document | None] = {}
        for structure in structures:
            match structure:
                case {"begin": str(begin), "schema": schema, "end": str(end)}:
                    trigger = next((text for text in triggers if begin.startswith(text)), None)
                case _:
                    raise invalid(
                        "structural_tag", "needs begin, schema and end in every structure"
                    )
            if trigger is None:
                raise invalid("structural_tag", f"has no trigger for {excerpt(begin, 40)!r}")
            document = self._document(schema, "structural_tag")
            watched = document if document.needs_watch else None
            if begins.setdefault(begin, watched) is not watched:  # No watch could tell them apart.
                raise invalid(
                    "structural_tag",
                    f"begins two structures with {excerpt(begin, 40)!r}; use anyOf",
                )
            if rest := begin.removeprefix(trigger):
                head = lark.mark(literal(rest), rest, watched) if watched else literal(rest)
                head = f"{lark.text_up_to(trigger)} {head}"
            else:
                head = lark.text_up_to(trigger, watched)
            ending = literal(end) if end else ""
            tags.append(lark.rule(f"{head} {rules.value(document.root)} {ending}"))
        self._marks |= lark.marks
        return lark.finish(f"({' | '.join(tags)})* {lark.any_text()}")

    def _thought(self, lark: Lark, thought: Thought, watched: Document | None) -> str:
        """The reply cannot end inside the thought, so `stop` still implies a valid answer."""
        reasoning, (start, end), _ = thought
        opening, rest = f"({lark.marker(start)})", rf"{lark.text_up_to(end, watched)} /\n{{1,2}}/?"
        if reasoning == "optional":
            return f"({opening} {rest})?"
        # Some models repeat the tag.
        return f"{opening}? {rest}" if pieces_of(start)[0] in self._added_ids else rest


def _choice(choices: object) -> str:
    if not isinstance(choices, list | tuple) or not choices:
        raise invalid("choice", "must be a list of at least one string")
    measure(choices, "choice", max_characters=MAX_JSON_CHARACTERS)
    for choice in choices:
        require_unicode(choice, "choice")
    # One terminal, since the parser limits how many rules may be alive at once.
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"


def _from_gbnf(text: str) -> str:
    if len(text) > MAX_GBNF_CHARACTERS:
        raise invalid(
            "grammar", f"is longer than GBNF's limit of {MAX_GBNF_CHARACTERS:,} characters"
        )
    if text.count("::=") > MAX_GBNF_RULES:
        raise invalid("grammar", f"has more than GBNF's limit of {MAX_GBNF_RULES:,} rules")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain Exception.
        raise invalid(
            "grammar", f"is neither Lark with a start rule nor valid GBNF: {excerpt(error)}"
        ) from error
