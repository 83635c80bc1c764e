"""Asks llguidance about a schema's patterns. Python's `re` differs, and can take for ever."""

import functools
import json

import llguidance

# Each probe compiles in this process, so it must stay too small to need a trial.
MAX_PATTERN_CHARACTERS = 2000


def can_match_all(patterns: list[str]) -> bool:
    """Whether they compile, and some string matches them all."""
    return _compiles({"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]})


def are_disjoint(patterns: list[str]) -> bool:
    """Whether they compile, and no key matches two of them."""
    return _compiles({"type": "object", "patternProperties": dict.fromkeys(patterns, True)})


def matches_other_than(pattern: str, names: list[str]) -> bool:
    if not names:
        return True
    listed = " | ".join(json.dumps(name) for name in names)
    search = llguidance.regex_to_lark(pattern, "dw")
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    grammar = f'start: KEY\nKEY: (/{before}(?:{search}){after}/ & ~({listed})) "!"'
    matcher = llguidance.LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    matcher.compute_bitmask()
    return "NoExtension" not in matcher.get_error()


def _compiles(schema: dict[str, object]) -> bool:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    return not llguidance.LLMatcher.validate_grammar(grammar)


@functools.cache
def _bytes_as_tokens() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
