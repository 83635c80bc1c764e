"""Follows one JSON value as it is written, and refuses what its grammar is too wide to refuse.

That is a repeated key, a repeated item of a set, and a value that fails its check as it closes. A
watch never changes, so trying a token on it costs no copy.
"""

import bisect
import enum
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tokenmill.text.grammar.schema.nodes import identity
from tokenmill.text.grammar.schema.shapes import MAX_TRACKED, Document, Shape, as_json
from tokenmill.text.grammar.schema.work import Work

_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_WORD = re.compile(rb"-?(?:[0-9]++(?:\.[0-9]*+)?(?:[eE][+-]?[0-9]*+)?)?")
_CONSTANTS = {word[0]: word for word in (b"true", b"false", b"null")}
_CONSTANT_IDENTITIES = {first: identity(json.loads(word)) for first, word in _CONSTANTS.items()}
_QUOTE, _COMMA, _COLON, _BRACE, _BRACKET = b'",:{['
_MAX_PLACES = 4096
_MAX_BEFORE_QUOTE = 16  # In a token.


class Risk(enum.Enum):
    """The tokens that could be refused next."""

    WHOLE_VALUE = enum.auto()  # Those that both open and close a value.
    BRACKET = enum.auto()  # Those, and any with a closing bracket.
    STRING_THEN_VALUE = enum.auto()  # The same two, from inside a string.
    STRING_THEN_BRACKET = enum.auto()
    QUOTE = enum.auto()
    NOT_DIGITS = enum.auto()
    ANY = enum.auto()


class Choices(NamedTuple):
    """All that a key or an item can be, in the order of their texts."""

    texts: list[bytes]
    identities: list[object]

    @classmethod
    def of(cls, values: Iterable[object]) -> "Choices":
        by_text = {as_json(value).encode(): identity(value) for value in values}
        texts = sorted(by_text)
        return cls(texts, [by_text[text] for text in texts])

    def has_unused(self, start: bytes, used: frozenset[object]) -> bool:
        for index in range(bisect.bisect_left(self.texts, start), len(self.texts)):
            if not self.texts[index].startswith(start):
                break
            if self.identities[index] not in used:
                return True
        return False


class Place:
    """The shapes that the value at some path may have. Which of them it has is not followed."""

    def __init__(self, shapes: Iterable[Shape], places: dict[frozenset[Shape], "Place"]) -> None:
        self.shapes = [shape for shape in dict.fromkeys(shapes) if shape]
        self._places = places
        self._arrays = arrays = [each for shape in self.shapes for each in shape.arrays]
        self._objects = objects = [each for shape in self.shapes for each in shape.objects]
        self._below: dict[str | int | None, Place] = {}
        self._num_prefix_items = max((len(array.prefix) for array in arrays), default=0)
        self._keys = {key for each in objects for key in each.members}
        self.needs_check = any(shape.needs_check for shape in self.shapes)
        self.has_fixed_end = bool(self.shapes) and all(shape.has_fixed_end for shape in self.shapes)
        self.is_set = bool(arrays) and all(array.is_unique for array in arrays)
        self.is_set &= not (len(arrays) == 1 and arrays[0].tracked_values())
        is_large = any(len(each.members) > MAX_TRACKED for each in objects)
        self.may_repeat_keys = is_large or any(each.others for each in objects)
        self.required = frozenset(objects[0].required if is_large and len(objects) == 1 else ())
        mosts = [each.most for each in objects if each.most is not None and each.others]
        self.most_keys = max(mosts) if mosts and len(mosts) == len(objects) else None
        self.key_choices = self.item_choices = None
        if is_large and not any(each.others for each in objects):
            self.key_choices = Choices.of(self._keys)
        if self.is_set and not self._num_prefix_items:
            lists = [array.rest.only_values() for array in arrays]
            if None not in lists:
                self.item_choices = Choices.of(value for each in lists for value in each or ())

    def item(self, index: int) -> "Place":
        index = min(index, self._num_prefix_items)
        return self._below.get(index) or self._add(index, (it.item(index) for it in self._arrays))

    def member(self, key: str) -> "Place":
        step = key if key in self._keys else -1  # All other keys are alike.
        return self._below.get(step) or self._add(
            step,
            (
                shape
                for each in self._objects
                for shape in (
                    [each.members[key]] if key in each.members else (it.value for it in each.others)
                )
            ),
        )

    def other_key(self) -> "Place":
        keys = (other.key for each in self._objects for other in each.others)
        return self._below.get(None) or self._add(None, keys)

    def lists(self, key: object) -> bool:
        return key in self._keys

    def _add(self, step: str | int | None, shapes: Iterable[Shape]) -> "Place":
        found = tuple(shapes)
        place = self._places.get(frozenset(found)) or Place(found, self._places)
        if len(self._places) < _MAX_PLACES:
            self._below[step] = self._places[frozenset(found)] = place
        return place


class _Container(NamedTuple):
    """An array or an object that is open."""

    outer: "_Container | None"
    place: Place
    start: int
    is_object: bool
    is_guarded: bool  # Closing it, or one around it, may be refused.
    used: frozenset[object] = frozenset()  # Its keys, or a set's items.
    length: int = 0

    @property
    def choices(self) -> Choices | None:
        return self.place.key_choices if self.is_object else self.place.item_choices


class _Refused(Exception):
    pass


class Watch(NamedTuple):
    document: Document
    place: Place | None  # Of the value that is being written or is next. None at a key or a comma.
    inner: _Container | None = None  # The innermost one that is open.
    text: bytes = b""
    start: int = -1  # Of the string or the word that is being written.
    position: int = 0  # Before the text's end only if that is inside an escape or a word.
    awaits_key: bool = False
    is_over: bool = False  # The value has ended, or the text has turned out not to be JSON.

    @classmethod
    def of(cls, document: Document, key: str | None = None) -> "Watch":
        """On the document's value, or only on its member `key`."""
        root = document.root
        members = (each.members[key] for each in root.objects if key in each.members)
        return cls(document, Place([root] if key is None else members, {}))

    def after(self, data: bytes, work: Work | None = None) -> "Watch | None":
        """None if the text may not go on like this.

        A token that is only tried shares the `work` of its mask. One that was drawn has its own.
        """
        try:
            return self._read(self.text + data, work)
        except (_Refused, RecursionError):
            return None

    def may_end(self) -> bool:
        """False if the whole text is a number, which no character closes, and that is invalid."""
        return self.inner is not None or self.start < 0 or self.after(b" ") is not None

    def risk(self) -> Risk | None:
        inner, place, is_exact = self.inner, self.place, self.document.is_exact
        is_element = inner is not None and (self.awaits_key or not inner.is_object)
        is_guarded = inner is not None and inner.is_guarded
        is_last = inner is not None and inner.is_object and not _has_room(inner, inner.length + 1)
        is_checked = place is not None and place.needs_check
        if self.start < 0 or self.text[self.start] != _QUOTE:
            if is_last or (inner and inner.choices and (is_element or place is None)):
                return Risk.ANY
            if inner and not inner.used.isdisjoint(_CONSTANT_IDENTITIES.values()):
                return Risk.ANY
            if self.start >= 0 and (is_checked or (inner and is_element and inner.place.is_set)):
                return Risk.NOT_DIGITS
            if is_guarded:
                return Risk.BRACKET
            return Risk.WHOLE_VALUE if not is_exact or (inner and inner.used) else None
        if inner and is_element:
            place = inner.place.other_key() if self.awaits_key else place
            if inner.choices:
                return Risk.ANY
            if inner.used and place and place.has_fixed_end:
                return Risk.ANY
        if is_last or (place and place.needs_check):
            return Risk.QUOTE
        if is_guarded:
            return Risk.STRING_THEN_BRACKET
        return Risk.STRING_THEN_VALUE if not is_exact or (inner and inner.used) else None

    def repeats(self) -> list[bytes]:
        """The texts that would end the string as a repeat, if one token could be so long."""
        inner = self.inner
        if not inner or not inner.used or (inner.is_object and not self.awaits_key):
            return []
        if self.start < 0 or self.text[self.start] != _QUOTE:
            return []
        written = self.text[self.start :]
        # An escape or a character may be unfinished, so only what comes before is compared.
        start = written[1:].partition(b"\\")[0].decode(errors="ignore")
        most = len(written) + _MAX_BEFORE_QUOTE
        texts = (
            as_json(each).encode(errors="replace")
            for each in inner.used
            if isinstance(each, str) and len(each) <= most and each.startswith(start)
        )
        return [text[len(written) :] for text in texts if text.startswith(written)]

    def _read(self, text: bytes, work: Work | None) -> "Watch":
        document, place, inner, _, start, position, awaits_key, _ = self
        while position < len(text):
            byte, closed = text[position if start < 0 else start], start
            if start >= 0:
                end = _end_of_lexeme(text, start, position)
                if end is None:
                    return Watch(document, None, is_over=True)
                position, is_whole = end
                if not is_whole:
                    break
                start = -1
            elif byte in b" \t\r\n" or (byte == _COLON and inner):
                position += 1
                continue
            elif byte == _COMMA and inner:
                awaits_key, position = inner.is_object, position + 1
                place = None if awaits_key else inner.place.item(inner.length)
                if not _has_room(inner, inner.length):
                    raise _Refused
                continue
            elif byte in b"]}" and inner:
                if inner.is_object and not inner.place.required <= inner.used:
                    raise _Refused
                place, closed, inner = inner.place, inner.start, inner.outer
                awaits_key, position = False, position + 1
            elif byte in b"[{" and place:
                inner = _opened(inner, place, position, is_object=byte == _BRACE)
                awaits_key, position = inner.is_object, position + 1
                place = None if awaits_key else place.item(0)
                continue
            else:
                start, position = position, position + (byte == _QUOTE)
                continue
            if inner and awaits_key:
                key = _decoded(text[closed:position])
                if not isinstance(key, str):
                    return Watch(document, None, is_over=True)
                if not inner.place.lists(key) and inner.place.other_key().needs_check:
                    _check(document, inner.place.other_key(), text[closed:position], work)
                inner = _with(inner, key) if inner.place.may_repeat_keys else inner
                place, awaits_key = inner.place.member(key), False
                continue
            # The whole is checked in any case, once, so that nothing rests on the parts alone.
            is_final = inner is None and work is None and not document.is_exact
            if place and (place.needs_check or is_final):
                _check(document, place, text[closed:position], work)
            if inner is None:
                return Watch(document, None, is_over=True)
            if not inner.is_object and inner.place.is_set:
                inner = _with(inner, identity(_decoded(text[closed:position])))
            inner, place = inner._replace(length=inner.length + 1), None
        if inner and inner.used and start >= 0 and (awaits_key or not inner.is_object):
            _require_unused(inner, inner.place.other_key() if awaits_key else place, text[start:])
        return Watch(document, place, inner, text, start, position, awaits_key)


def _end_of_lexeme(text: bytes, start: int, position: int) -> tuple[int, bool] | None:
    """Where to read on, and whether the string or the word is whole. None if it is neither."""
    if text[start] == _QUOTE:
        body = _STRING_BODY.match(text, position)
        assert body
        is_whole = text[body.end() : body.end() + 1] == b'"'
        return body.end() + is_whole, is_whole
    if constant := _CONSTANTS.get(text[start]):
        written = text[start : start + len(constant)]
        if written == constant:
            return start + len(constant), True
        return (start, False) if constant.startswith(written) else None
    number = _WORD.match(text, start)
    if not number or not number[0]:
        return None
    return (number.end(), True) if number.end() < len(text) else (start, False)


def _opened(outer: _Container | None, place: Place, start: int, is_object: bool) -> _Container:
    is_guarded = place.needs_check or (is_object and bool(place.required))
    if outer is not None:
        is_guarded |= outer.is_guarded or (outer.place.is_set and not outer.is_object)
    return _Container(outer, place, start, is_object, is_guarded)


def _with(inner: _Container, element: object) -> _Container:
    if element in inner.used:
        raise _Refused
    return inner._replace(used=inner.used | {element})


def _has_room(inner: _Container, count: int) -> bool:
    """Whether a comma may follow so many members or items."""
    if inner.is_object and inner.place.most_keys is not None and count >= inner.place.most_keys:
        return False
    return not inner.choices or inner.choices.has_unused(b"", inner.used)


def _require_unused(inner: _Container, place: Place | None, start: bytes) -> None:
    """Refuses the start of a key or an item that could only end as a repeat."""
    if _CONSTANT_IDENTITIES.get(start[0], object()) in inner.used:
        raise _Refused
    if inner.choices:
        if not inner.choices.has_unused(start, inner.used):
            raise _Refused
    elif place and place.has_fixed_end and start[0] == _QUOTE:
        is_listed = any(shape.literals for shape in place.shapes)
        if not is_listed and start[1:].decode(errors="replace") in inner.used:
            raise _Refused


def _decoded(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        raise _Refused from None


def _check(document: Document, place: Place, text: bytes, work: Work | None) -> None:
    work, value = work or Work(), _decoded(text)
    work.left -= len(text) // 8
    if not any(document.validator.is_valid(it.nodes, value, work) for it in place.shapes):
        raise _Refused
