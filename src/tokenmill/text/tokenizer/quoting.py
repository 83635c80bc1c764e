"""Keeps a caller's text from becoming a control token on its way through a chat template.

`quote` puts a break inside each spelling of a control token, the template renders the result, and
`resolve` takes the breaks out again and remembers where they were.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.tokenizer.chat_text import BREAK, ChatText
from tokenmill.utils.cancellation import check_cancelled

MAX_BREAKS = 100_000

_PIECE_CHARACTERS = 1 << 16
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REPLY_KEYS = ("content", "reasoning", "reasoning_content", "thinking")
_TAG = re.compile(r"\s*[^\w\s].*[^\W\d].*", re.DOTALL)  # Not a word, a number or white space.
# Structure whatever the template's text holds: it may build these, or the model may write them.
_USUAL_TAG = re.compile(
    rf"<[|\uff5c].*>|\W+(?:{'|'.join(_ROLES)}|think|tool_call|tool_response)\W+", re.IGNORECASE
)
# What a model writes within its own turn, around thoughts and calls. None opens or ends a turn.
_REPLY_TAG = re.compile(
    r'think|thought|channel|(?:tool|function).?(?:call|sep)|call_id|args|arg_|python_tag|<\|"\|>',
    re.IGNORECASE,
)


def control_tokens(
    special: Iterable[str], others: Iterable[str], literals: Iterable[str]
) -> frozenset[str]:
    """The special tokens, and those other added tokens that are a template's structure.

    The rest, such as Gemma's `<table>` and its runs of spaces, are how the model reads text.
    """
    written = "\0".join(literals).replace("</", "<")
    tags = (
        token
        for token in others
        if _TAG.fullmatch(token)
        and (token.replace("</", "<") in written or _USUAL_TAG.fullmatch(token))
    )
    # One character of ASCII, such as a newline that is the EOS, is ordinary text too.
    return frozenset(it for it in (*special, *tags) if len(it.strip()) > 1 or not it.isascii())


class Quoting:
    """For one tokenizer and one template.

    `literals` are the template's own texts, and `cuts` those that it takes out of a message.
    With `folds`, the normaliser can make a control token of text that spells none.
    """

    def __init__(
        self,
        controls: frozenset[str],
        literals: Collection[str],
        cuts: Collection[str],
        folds: bool,
    ) -> None:
        self.controls, self._folds = controls, folds
        self._unbreakable = [token.strip() for token in controls if len(token.strip()) == 1]
        self._longest = max(map(len, controls), default=0)
        self._whole = re.compile(f"(?=({_any_of(controls)}))")
        self._starts = _starts_of(controls)
        self._starts_in_reply = _starts_of(it for it in controls if not _REPLY_TAG.search(it))
        self._cuts = tuple(cuts)
        # Removing a cut joins the text around it, which may then spell a control token.
        firsts = _any_of({token[0] for token in controls})
        self._firsts = re.compile(f"(?!{_any_of(cuts)}){firsts}(?!{BREAK})")
        # A template that writes '<' ~ key ~ '>' begins a token, and a text may supply the rest.
        ends = {text[-size:] for text in literals for size in range(1, self._longest)}
        rests = {it[at:] for it in controls for at in range(1, len(it)) if it[:at] in ends}
        middles = {
            rest[:at] for rest in rests for at in range(1, len(rest)) if _is_punctuation(rest[at:])
        }
        self._rest = re.compile(rf"\s*+(?={_any_of(rests)}|{_any_of(middles)}\s*\Z)")

    def quote(self, data: Any) -> Any:
        """A copy of a text or of plain JSON data, keys included."""
        return _Walk(self).data(data)

    def quote_messages(self, messages: Iterable[Any]) -> list[Any]:
        """An assistant's text keeps the tags of thoughts and calls, as the model wrote them."""
        return list(map(_Walk(self).message, messages))

    def quote_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """A variable such as `eos_token` may name one control token."""
        walk = _Walk(self)
        return {
            name: value
            if str(name).endswith("_token") and isinstance(value, str) and value in self.controls
            else walk.data(value)
            for name, value in variables.items()
        }

    def resolve(self, rendered: str) -> str:
        """A `ChatText` if any of it could pass for a control token, and else a plain string."""
        pieces = rendered.split(BREAK)
        text = "".join(pieces)
        places = itertools.accumulate(map(len, pieces[:-1]))
        breaks = [at for at in places if self._is_inside_token(text, at)]
        return ChatText(text, breaks) if breaks or self._folds else text

    def break_up(self, text: str, is_reply: bool) -> str:
        """Puts a break in each spelling of a control token. It may stop at `MAX_BREAKS`."""
        for character in self._unbreakable:
            if character in text:
                raise VLLMValidationError(
                    f"The text has {character!a}, which to this model is always a control token.",
                    parameter="messages",
                )
        starts = self._starts_in_reply if is_reply else self._starts
        if len(text) <= _PIECE_CHARACTERS:
            text = starts.sub(_then_break, text)
        else:
            text = _broken_in_pieces(starts, text)
        if self._cuts and any(cut in text for cut in self._cuts):
            text = self._firsts.sub(self._in_reply if is_reply else _then_break, text, MAX_BREAKS)
        if rest := self._rest.match(text):
            return text[: rest.end()] + BREAK + text[rest.end() :]
        return text

    def _in_reply(self, first: re.Match[str]) -> str:
        is_kept = self._whole.match(first.string, first.start())  # The others are broken already.
        return first[0] if is_kept else _then_break(first)

    def _is_inside_token(self, text: str, at: int) -> bool:
        check_cancelled()
        if self._whole.match(text, at - 1) and at:
            return True
        near = self._whole.finditer(text, max(at - self._longest, 0), at + self._longest)
        return any(found.start(1) < at < found.end(1) for found in near)


class _Walk:
    """One pass over a caller's data, which counts the breaks that it makes."""

    def __init__(self, quoting: Quoting) -> None:
        self._break_up = quoting.break_up
        self._num_breaks = 0

    def message(self, message: Any) -> Any:
        check_cancelled()
        if not isinstance(message, dict):
            return self.data(message)
        role = message.get("role")
        quoted = {
            key if str(key).isidentifier() else self.data(key): self.data(
                value, role == "assistant" and key in _REPLY_KEYS
            )
            for key, value in message.items()
        }
        # Templates build the token that opens a turn from its role.
        return quoted | {"role": role} if role in _ROLES else quoted

    def data(self, value: Any, is_reply: bool = False) -> Any:
        if isinstance(value, str):
            quoted = self._break_up(value, is_reply)
            if len(quoted) != len(value):
                self._count((len(quoted) - len(value)) // len(BREAK))
            return quoted
        if isinstance(value, Mapping):
            return {self.data(key): self.data(item, is_reply) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item, is_reply) for item in value]
        return value

    def _count(self, num_breaks: int) -> None:
        self._num_breaks += num_breaks
        if self._num_breaks >= MAX_BREAKS:
            raise VLLMValidationError(
                f"The text spells the model's control tokens {MAX_BREAKS:,} times or more, "
                "which is the limit.",
                parameter="messages",
            )


def _broken_in_pieces(starts: re.Pattern[str], text: str) -> str:
    """Searches piece by piece, to let go of the GIL. `starts` finds a token that is cut, too."""
    pieces, num_breaks = [], 0
    for at in range(0, len(text), _PIECE_CHARACTERS):
        check_cancelled()
        piece = text[at : at + _PIECE_CHARACTERS]
        if num_breaks < MAX_BREAKS:
            piece, count = starts.subn(_then_break, piece)
            num_breaks += count
        pieces.append(piece)
    return "".join(pieces)


def _then_break(found: re.Match[str]) -> str:
    return found[0] + BREAK


def _is_punctuation(end: str) -> bool:
    return not any(map(str.isalnum, end))


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the first character of a token, also of one that the next text might finish."""
    branches = [
        f"{re.escape(first)}(?=(?i:{_any_of([it[1:] for it in group], may_end=True)}))"
        for first, group in itertools.groupby(sorted(tokens), lambda token: token[0])
    ]
    return re.compile("|".join(branches) or "(?!)")


def _any_of(words: Iterable[str], *, may_end: bool = False) -> str:
    """A trie, since there may be thousands of words. With `may_end`, the text may end in one."""
    distinct = set(words)
    branches = [
        re.escape(first) + _any_of([it[1:] for it in group], may_end=may_end)
        for first, group in itertools.groupby(sorted(distinct - {""}), lambda word: word[0])
    ]
    if "" in distinct:
        branches.append("")
    elif may_end:
        branches.append(r"\s*+\Z")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
