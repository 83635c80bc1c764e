"""Writes a text or a pair into a model's template."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from tokenmill.checkpoint.sentence_transformers.transformer import ChatSettings
from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.tokenizer.tokenizer import Tokenizer

PAIR_ROLES = ("query", "document")

_BLANK = re.compile(r"\{(query|document)\}")  # In the "rerank" template of a GGUF file.


class Template:
    """Each text is a message with its role, after the model's prompt as a system message."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        given: str | None,
        settings: ChatSettings | None,
        roles: tuple[str, ...],
        prompt: str,
        task: str | None = None,
    ) -> None:
        """`given` is the user's template. `task` tells it whether a lone text is a query."""
        self._tokenizer, self._roles, self._prompt = tokenizer, roles, prompt
        self._settings = settings or ChatSettings()
        self._variables: dict[str, Any] = {"task": task} if task else {}
        self._variables |= self._settings.variables
        self._source = given or self._settings.template
        self._blanks = None if given or settings else tokenizer.chat_templates.get("rerank")
        if self._blanks:
            return
        if not given and not settings:
            # A reranker may have kept the template of the chat model that it was made from.
            own = tokenizer.chat_templates.get("default", "")
            if not all(role in own for role in roles):
                raise _no_template()
        content_format = self._settings.content_format
        formats = ("flat", "structured") if content_format == "auto" else (content_format,)
        if (shown := next(filter(self._shows_texts, formats), None)) is None:
            wanted = "the query and the document" if roles == PAIR_ROLES else "a user's message"
            raise VLLMValidationError(
                f"The chat template leaves a text out. Give one that shows {wanted}, with "
                "--chat-template or chat_template=.",
                parameter="chat_template",
            )
        self._format = shown

    def write(self, *texts: str) -> str:
        """Takes a text for each role."""
        by_role = dict(zip(self._roles, texts, strict=True))
        if self._blanks:
            return _BLANK.sub(lambda blank: by_role[blank[1]], self._blanks)
        return self._render(by_role, self._format)

    @functools.cached_property
    def suffix(self) -> list[int]:
        """The tokens that follow the last text, whatever it is."""
        first, second = (
            self._tokenizer.encode(self.write(*[filler] * len(self._roles)), False)
            for filler in ("0", "1 2 3 4")
        )
        return common_end(first, second)

    def _shows_texts(self, content_format: str) -> bool:
        marks = {role: f"tokenmill{index}mark" for index, role in enumerate(self._roles)}
        text = self._render(marks, content_format)
        return all(mark in text for mark in marks.values())

    def _render(self, texts: Mapping[str, str], content_format: str) -> str:
        turns = ({"system": self._prompt} if self._prompt else {}) | dict(texts)
        is_flat = content_format == "flat"
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns.items()
        ]
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=self._source,
            add_generation_prompt=self._settings.add_generation_prompt,
            continue_final_message=self._settings.continue_final_message,
            tokenize=False,
            **self._variables,
        )
        return text


def common_end(first: list[int], second: list[int]) -> list[int]:
    count = 0
    while count < min(len(first), len(second)) and first[-1 - count] == second[-1 - count]:
        count += 1
    return first[len(first) - count :]


def _no_template() -> VLLMValidationError:
    return VLLMValidationError(
        "This reranker is built on a model that generates, and has no template for a query and a "
        "document. Give the one from its model card with --chat-template or chat_template=: it "
        "gets two messages, with the roles query and document. Or write whole prompts, and send "
        "them to classify.",
        parameter="chat_template",
    )
