"""A rendered chat that remembers which spellings of control tokens are only text."""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable
from typing import SupportsIndex

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

# Stands inside a spelling so that nothing matches it. Digits survive a template's `tojson`, `trim`
# and `upper`. The first and last occur nowhere else in it, so two can never overlap.
BREAK = "7" + "".join(secrets.choice("0123456") for _ in range(24)) + "8"


class ChatText(str):
    """Reads as the plain prompt, but no control token is matched across one of its `breaks`.

    Slices and `+` keep the breaks. Any other string method gives a raw prompt.
    """

    breaks: tuple[int, ...]

    def __new__(cls, text: str, breaks: Iterable[int] = ()) -> "ChatText":
        self = super().__new__(cls, text)
        self.breaks = tuple(breaks)
        return self

    def __add__(self, other: str) -> "ChatText":
        return _joined(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> "ChatText":
        return _joined(other, self) if isinstance(other, str) else NotImplemented

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = super().__getitem__(key)
        if not isinstance(key, slice) or key.step not in (None, 1):
            return text
        start, stop, _ = key.indices(len(self))
        return ChatText(text, (at - start for at in self.breaks if start < at < stop))

    def with_breaks(self) -> str:
        """For the backend that `breakable` makes."""
        text, edges = str(self), itertools.pairwise((0, *self.breaks, len(self)))
        return BREAK.join(text[start:stop] for start, stop in edges)


def _joined(first: str, second: str) -> ChatText:
    later = (len(first) + at for at in getattr(second, "breaks", ()))
    return ChatText(str(first) + str(second), (*getattr(first, "breaks", ()), *later))


def folds_into(backend: tokenizers.Tokenizer, controls: Collection[str]) -> bool:
    """Whether other text may be normalised to a control token, as full-width text is by NFKC."""
    sample = "\uff1c\u212a\x01\u0301"  # Full width, Kelvin's sign, a control code, an accent.
    if backend.normalizer is None or sample in backend.normalizer.normalize_str(sample):
        return False
    added = backend.get_added_tokens_decoder().values()
    is_found_late = any(token.normalized and token.content in controls for token in added)
    return is_found_late or isinstance(backend.model, models.Unigram)  # There it is a piece too.


def breakable(backend: tokenizers.Tokenizer, controls: Collection[str]) -> tokenizers.Tokenizer:
    """A twin that shares the vocabulary, and drops each `BREAK` once added tokens are matched.

    So the text around a break is split as it would be if the control token did not exist.
    """
    twin = tokenizers.Tokenizer(backend.model)
    own = [] if backend.normalizer is None else [backend.normalizer]
    twin.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
    steps = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    # Some vocabularies, such as Unigram's, also hold a control token as an ordinary piece.
    if pieces := [it for it in controls if [t.value for t in backend.model.tokenize(it)] == [it]]:
        starts = "|".join(f"{re.escape(it[0])}(?={re.escape(it[1:])})" for it in pieces)
        steps.append(pre_tokenizers.Split(Regex(starts), "merged_with_previous"))
    twin.pre_tokenizer = pre_tokenizers.Sequence(steps)
    twin.post_processor = backend.post_processor
    twin.encode_special_tokens = backend.encode_special_tokens
    added = [
        token.__getstate__() for _, token in sorted(backend.get_added_tokens_decoder().items())
    ]
    for token in added:  # Else a control token would be matched after the breaks have gone.
        token["normalized"] &= token["content"] not in controls
    twin.add_tokens([AddedToken(**token) for token in added])
    return twin
