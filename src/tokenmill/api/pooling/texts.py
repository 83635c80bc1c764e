"""Reads texts and pairs into the token ids that a pooling model takes."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.api.loading import LoadedModel
from tokenmill.api.prompts import Tokenization, checked_prompt, encode_text, require_tokenizer
from tokenmill.exceptions import PromptTooLongError, VLLMValidationError
from tokenmill.text.tokenizer.frames import Frame, shares_of_pair
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils import checks

_BLANK = re.compile(r"\{(query|document)\}")  # In the "rerank" template of a GGUF file.
_MARKS = {"query": "\U000f0001", "document": "\U000f0002"}  # Characters for private use.
_MAX_CUTS = 8


@dataclass(frozen=True, slots=True)
class Limited:
    """A text of which only the first tokens count."""

    text: str
    max_tokens: int | None = None
    cache_salt: str | None = None


@dataclass(frozen=True, slots=True)
class Query(Limited):
    """One that is embedded after its documents, so its place among the prompts tells nothing."""

    index: int = 0


@dataclass(frozen=True, slots=True)
class Pair:
    query: Limited
    document: Limited
    chat_template: str | None = None


class TokenizedText(NamedTuple):
    token_ids: list[int]
    pair_start: int | None = None
    cache_salt: str | None = None


class TextReader:
    """For the prompts of one call that share their settings. `prefix` is the model's own prompt."""

    def __init__(self, model: LoadedModel, tokenization: Tokenization, prefix: str) -> None:
        assert model.config.pooling is not None
        self._model = model
        self._tokenization = tokenization
        self._prefix = prefix
        self._templates_pairs = model.config.pooling.templates_pairs
        self._context = model.config.max_model_len
        self._keeps_end = tokenization.truncation_side == "left"
        limit = tokenization.truncate_prompt_tokens
        if limit is not None and limit > self._context:
            checks.refuse("truncate_prompt_tokens", f"at most {self._context}, or -1", limit)
        self._limit = self._context if limit == -1 else limit
        self._query: tuple[Limited, list[int]] | None = None  # The latest, which often comes again.

    def read(self, prompt: object) -> TokenizedText:
        if isinstance(prompt, Pair):
            join = self._fill_template if self._templates_pairs else self._frame_pair
            read = join(prompt)._replace(cache_salt=prompt.document.cache_salt)
        elif isinstance(prompt, Limited):
            read = TokenizedText(self._frame_text(prompt), None, prompt.cache_salt)
        else:
            text, ids, salt = checked_prompt(prompt)
            if ids is None:
                ids = self._frame_text(Limited(text or ""))
            else:
                ids = checks.token_ids("prompt", ids if self._limit is None else self._cut(ids, 0))
            read = TokenizedText(ids, None, salt)
        if not read.token_ids:
            raise VLLMValidationError("The prompt is empty: it has no tokens.", parameter="prompt")
        if (length := len(read.token_ids)) > self._context:
            raise self._too_long(f"{length} tokens", length)
        checks.token_ids("prompt", [max(read.token_ids)], self._model.config.vocab_size)
        return read

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return require_tokenizer(self._model, "prompt")

    def _frame_text(self, text: Limited) -> list[int]:
        frame = self._tokenizer.frame if self._tokenization.add_special_tokens else Frame()
        ids = self._encode(text, self._prefix)
        if self._limit is not None:
            ids = self._cut(ids, len(frame))
        return [*frame.before, *ids, *frame.after]

    def _frame_pair(self, pair: Pair) -> TokenizedText:
        frame = self._tokenizer.pair_frame if self._tokenization.add_special_tokens else Frame()
        query, document = self._encode_query(pair.query, self._prefix), self._encode(pair.document)
        if self._limit is not None:
            shares = shares_of_pair(len(query), len(document), self._room(len(frame)))
            query, document = map(self._keep, (query, document), shares)
        first = [*frame.before, *query]
        pair_start = None if frame.type_change is None else len(first) + frame.type_change
        return TokenizedText([*first, *frame.between, *document, *frame.after], pair_start)

    def _fill_template(self, pair: Pair) -> TokenizedText:
        """Only the two texts are cut, since the model answers at the template's end."""
        render = functools.partial(self._render, pair.chat_template or self._model.given_template)
        texts = (pair.query, pair.document)
        if self._limit is None and all(text.max_tokens is None for text in texts):
            return TokenizedText(render(pair.query.text, pair.document.text))
        ids = (self._encode_query(pair.query), self._encode(pair.document))
        room = sum(map(len, ids)) if self._limit is None else self._room(len(render("", "")))
        for _ in range(_MAX_CUTS):  # A text's tokens may change where it meets the template.
            shares = shares_of_pair(len(ids[0]), len(ids[1]), max(room, 0))
            filled = render(*map(self._shortened, texts, ids, shares))
            if self._limit is None or len(filled) <= self._limit:
                return TokenizedText(filled)
            room = sum(shares) - (len(filled) - self._limit)
        raise self._too_long(f"{len(filled)} tokens in its template", len(filled))

    def _shortened(self, text: Limited, ids: list[int], count: int) -> str:
        if count == len(ids) and count != text.max_tokens:
            return text.text
        return self._tokenizer.decode(self._keep(ids, count))

    def _render(self, template: str | None, query: str, document: str) -> list[int]:
        tokenizer, texts = self._tokenizer, {"query": query, "document": document}
        if template is None and (blanks := tokenizer.chat_templates.get("rerank")):
            text = _BLANK.sub(lambda blank: texts[blank[1]], blanks)
        elif template is not None or self._has_own_template:
            text = self._apply(template, texts)
            if template is not None and not self._shows_pair(template):
                checks.refuse(
                    "chat_template", "one that shows the query and the document", template
                )
        else:  # As in vLLM, the caller has written the model's prompt around them.
            special = self._tokenization.add_special_tokens
            return self._encode(Limited(query + document), self._prefix, special)
        return self._encode(Limited(text))

    def _apply(self, template: str | None, texts: dict[str, str]) -> str:
        turns = ({"system": self._prefix} if self._prefix else {}) | texts
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        return str(
            self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        )

    def _shows_pair(self, template: str | None) -> bool:
        text = self._apply(template, _MARKS)
        return all(mark in text for mark in _MARKS.values())

    @functools.cached_property
    def _has_own_template(self) -> bool:
        """A reranker may have kept the chat template of the model that it was made from."""
        source = self._tokenizer.chat_templates.get("default", "")
        return "query" in source and "document" in source and self._shows_pair(None)

    def _encode_query(self, query: Limited, prefix: str = "") -> list[int]:
        if self._query is None or self._query[0] != query:
            self._query = query, self._encode(query, prefix)
        return self._query[1]

    def _encode(self, text: Limited, prefix: str = "", special_tokens: bool = False) -> list[int]:
        side = None if self._limit is None else "left" if self._keeps_end else "right"
        side = side if text.max_tokens is None else "right"
        ids = encode_text(self._model, prefix + text.text, special_tokens, side, self._too_long)
        return ids if text.max_tokens is None else ids[: text.max_tokens]

    def _cut(self, ids: list[int], num_special: int) -> list[int]:
        return self._keep(ids, self._room(num_special))

    def _keep(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self._keeps_end else ids[:count]

    def _room(self, num_special: int) -> int:
        assert self._limit is not None
        if self._limit <= num_special:
            expected = f"more than the {num_special} tokens that surround the text"
            checks.refuse("truncate_prompt_tokens", expected, self._limit)
        return self._limit - num_special

    def _too_long(self, size: str, num_tokens: int | None = None) -> PromptTooLongError:
        error = PromptTooLongError(
            f"This model's maximum context length is {self._context} tokens. This prompt has "
            f"{size}. To have it cut, set truncate_prompt_tokens to -1.",
            parameter="prompt",
        )
        error.max_tokens, error.num_tokens = self._context, num_tokens
        return error
