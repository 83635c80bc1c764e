"""Regular expressions with assertions, which llguidance lacks, widened to ones without.

Generators put their look-aheads at the start: `^(?!\\.)(?!.*\\.\\.)...` is zod's email address.
Each of those is a condition on the whole string, and so can be a pattern of its own. That keeps
the model from a start that the validator would never let it end.
"""

import re

_TOKEN = re.compile(
    r"""\\[pPux]\{[^}]*+\}? | \\u[0-9a-fA-F]{4} | \\x[0-9a-fA-F]{2} | \\k<\w*+>? | \\.?
    | \[\^?(?:\\.?|[^\]\\])*+\]? | \(\?<?[=!] | \(\?: | .""",
    re.VERBOSE | re.DOTALL,
)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_BACK_REFERENCE = re.compile(r"\\(?:[1-9]|k<.*)")
_ANYTHING = r"[\s\S]*"
_ESCAPE = re.compile(r"(\\[wdsWDS])-|\\([<>])|\\.|([&~])(?=\3)")
_MAX_NESTING = 32


def respelt(pattern: str) -> str:
    """The same, without those of JavaScript's spellings that Rust refuses or reads otherwise."""

    def respell(token: re.Match[str]) -> str:
        return r"[\s\S]" if token[0] == "[^]" else _ESCAPE.sub(escape, token[0])

    def escape(found: re.Match[str]) -> str:
        before_dash, angle_bracket, doubled = found.groups()  # `&&` would be an intersection.
        if before_dash:
            return rf"{before_dash}\-"
        return rf"\x{ord(doubled):x}" if doubled else angle_bracket or found[0]

    return _TOKEN.sub(respell, pattern)


def has_assertions(pattern: str) -> bool:
    return any(map(_is_assertion, _TOKEN.findall(pattern)))


def as_whole(pattern: str) -> str | None:
    """A pattern for the whole of each string in which this one is found, if that is simple."""
    tokens = _TOKEN.findall(pattern)
    has_start, has_end = tokens[:1] == ["^"], tokens[-1:] == ["$"]
    tokens = tokens[has_start : len(tokens) - has_end]
    if len(_alternatives(tokens)) > 1 or {"^", "$"} & set(tokens) or has_assertions(pattern):
        return None
    return f"{_ANYTHING * (not has_start)}(?:{''.join(tokens)}){_ANYTHING * (not has_end)}"


def spelt_out(pattern: str) -> list[str] | None:
    """The only strings that match, if the pattern is a list of words such as `^(a|b)$`."""
    match = re.fullmatch(r"\^(?:([\w-]+)|\((?:\?:)?([\w|-]+)\))\$", pattern)
    return (match[1] or match[2]).split("|") if match else None


def widened(pattern: str) -> list[str]:
    """Patterns without assertions. A string that matches `pattern` matches them all."""
    tokens = _TOKEN.findall(pattern)
    groups = _repeats(tokens)
    conditions: list[str] = []
    start = 0
    if tokens[:1] == ["^"] and len(_alternatives(tokens)) == 1:
        start = 1
        while tokens[start : start + 1] in (["(?="], ["(?!"]):
            end = _group_end(tokens, start)
            options = [it[it[:1] == ["^"] :] for it in _alternatives(tokens[start + 1 : end])]
            if tokens[start] == "(?!":
                conditions += (f"^(?:{it})$" for it in map(_complement, options) if it)
            else:
                conditions.append("|".join(f"^{_without_assertions(it, groups)}" for it in options))
            start = end + 1
    return ["^" * bool(start) + _without_assertions(tokens[start:], groups), *conditions]


def _is_assertion(token: str) -> bool:
    return token in _LOOK_AROUND or token in _BOUNDARIES or bool(_BACK_REFERENCE.fullmatch(token))


def _repeats(tokens: list[str]) -> dict[str, str]:
    """What each of the first back-references may repeat, where that is plain."""
    starts = [index for index, token in enumerate(tokens) if token == "("][:9]
    found = {}
    for number, start in enumerate(starts, 1):
        inside = tokens[start + 1 : _group_end(tokens, start)]
        if inside[:1] == ["?"]:  # A name or a flag, which may change the numbers or the meaning.
            return {}
        if len(inside) <= _MAX_NESTING and not any(
            it in "^$" or _is_assertion(it) for it in inside
        ):
            found[f"\\{number}"] = "".join(inside) + "|"  # A group that took no part is empty.
    return found


def _without_assertions(tokens: list[str], groups: dict[str, str]) -> str:
    kept, index = [], 0
    while index < len(tokens):
        token = tokens[index]
        if _BACK_REFERENCE.fullmatch(token):
            while tokens[index + 1 : index + 2] and tokens[index + 1].isdigit():
                token, index = token + tokens[index + 1], index + 1
            token = f"(?:{groups.get(token, _ANYTHING)})"
        elif _is_assertion(token):
            index = _group_end(tokens, index)
            token = "(?:)" if tokens[index + 1 : index + 2] in (["*"], ["+"], ["?"], ["{"]) else ""
        kept.append(token)
        index += 1
    return "".join(kept)


def _complement(tokens: list[str]) -> str | None:
    """The whole strings that do not begin with a match of `tokens`, if that is simple."""
    if tokens[:2] == [".", "*"]:  # It must not occur in the first line.
        later_lines = rf"(?:\n{_ANYTHING})?"
        match [_as_class(token) for token in tokens[2:]]:
            case [str(only)]:
                return f"[^{only}]*" + ("" if only == r"\s" else later_lines)
            case [str(first), str(second)] if first == second:
                return f"[{first}]?(?:[^{first}][{first}]?)*{later_lines}"
        return None
    match tokens:
        case [token, "*" | "+" as times, "$"] if repeated := _as_class(token):
            return f"(?:[{repeated}]*[^{repeated}]{_ANYTHING}){'?' * (times == '+')}"
    is_whole = tokens[-1:] == ["$"]
    classes = [_as_class(token) for token in (tokens[:-1] if is_whole else tokens)]
    if not all(classes) or len(classes) > _MAX_NESTING:
        return None
    rest = rf"[\s\S]{_ANYTHING}" if is_whole else r"[^\s\S]"
    for characters in reversed(classes):  # The string ends here, differs here, or does so later.
        rest = f"(?:[^{characters}]{_ANYTHING}|[{characters}]{rest})?"
    return rest


def _as_class(token: str) -> str | None:
    """What stands for the token between square brackets, if it matches one character."""
    if token[0] in "[\\":
        return None if _is_assertion(token) else token
    return None if token[0] in "().|?*+{}^$" else rf"\x{{{ord(token):x}}}"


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
