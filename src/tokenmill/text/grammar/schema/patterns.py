"""Regular expressions with look-around, which llguidance lacks, restated without it.

Generators put their look-aheads at the start: `^(?!\\.)(?!.*\\.\\.)...` is zod's email address.
Each of those is a condition on the whole string, and so can be a pattern of its own.
"""

import re

_TOKEN = re.compile(
    r"""\\[pPux]\{[^}]*+\}? | \\u[0-9a-fA-F]{4} | \\x[0-9a-fA-F]{2} | \\k<\w*+>? | \\.?
    | \[\^?(?:\\.?|[^\]\\])*+\]? | \(\?<?[=!] | \(\?: | .""",
    re.VERBOSE | re.DOTALL,
)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_UNSUPPORTED_ESCAPE = re.compile(r"\\(?:[bB1-9]|k<.*)")
_NOTHING = r"[^\s\S]"
_ANYTHING = r"[\s\S]*"


def is_balanced(pattern: str) -> bool:
    """False for a pattern that no dialect accepts, because a class or a group is left open."""
    tokens = _TOKEN.findall(pattern)
    has_open_class = any(token[0] == "[" and token[-1] != "]" for token in tokens)
    return not has_open_class and sum(token[0] == "(" for token in tokens) == tokens.count(")")


def without_look_around(pattern: str) -> list[str]:
    """Patterns such that a string that matches them all matches `pattern`.

    An assertion that cannot be restated is taken to fail, which leaves the other alternatives.
    """
    tokens = _TOKEN.findall(pattern)
    conditions: list[str] = []
    start = 0
    if tokens[:1] == ["^"] and len(_alternatives(tokens)) == 1:
        start = 1
        while tokens[start : start + 1] in (["(?="], ["(?!"]):
            end = _group_end(tokens, start)
            for option in _alternatives(tokens[start + 1 : end]):
                option = option[option[:1] == ["^"] :]
                if tokens[start] == "(?!":
                    conditions.append(f"^(?:{_complement(option)})$")
                else:  # Demanding the first alternative is enough.
                    conditions.append("^" + _assertions_failed(option))
                    break
            start = end + 1
    return ["^" * bool(start) + _assertions_failed(tokens[start:]), *conditions]


def _assertions_failed(tokens: list[str]) -> str:
    kept, index = [], 0
    while index < len(tokens):
        token = tokens[index]
        if token in _LOOK_AROUND:
            token, index = _NOTHING, _group_end(tokens, index)
        kept.append(_NOTHING if _UNSUPPORTED_ESCAPE.fullmatch(token) else token)
        index += 1
    return "".join(kept)


def _complement(tokens: list[str]) -> str:
    """The whole strings that do not begin with a match of `tokens`."""
    if tokens[:2] == [".", "*"]:  # It must not occur anywhere.
        match [_as_class(token) for token in tokens[2:]]:
            case [str(only)]:
                return f"[^{only}]*"
            case [str(first), str(second)] if first == second:
                return f"[{first}]?(?:[^{first}][{first}]?)*"
        return _NOTHING
    match tokens:
        case [token, "*" | "+", "$"] if repeated := _as_class(token):
            return f"[{repeated}]*[^{repeated}]{_ANYTHING}"
    is_whole = tokens[-1:] == ["$"]
    classes = [_as_class(token) for token in (tokens[:-1] if is_whole else tokens)]
    if not all(classes):
        return _NOTHING
    rest = rf"[\s\S]{_ANYTHING}" if is_whole else _NOTHING
    for characters in reversed(classes):  # The string ends here, differs here, or does so later.
        rest = f"(?:[^{characters}]{_ANYTHING}|[{characters}]{rest})?"
    return rest


def _as_class(token: str) -> str | None:
    """What stands for the token between square brackets, if it matches one character."""
    if token == ".":
        return r"\s\S"
    if token[0] in "[\\":
        return None if _UNSUPPORTED_ESCAPE.fullmatch(token) else token
    return None if token[0] in "()|?*+{}^$" else rf"\x{{{ord(token):x}}}"


def _alternatives(tokens: list[str]) -> list[list[str]]:
    options: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token[0] == "(") - (token == ")")
        if token == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(token)
    return options


def _group_end(tokens: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(tokens)):
        depth += (tokens[index][0] == "(") - (tokens[index] == ")")
        if depth == 0:
            return index
    return len(tokens)
