"""Writes a text or a pair into a model's template."""

import functools
import re
from collections.abc import Sequence

from tokenmill.checkpoint.sentence_transformers.transformer import ChatSettings
from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.tokenizer.tokenizer import Tokenizer

PAIR_ROLES = ("query", "document")

_BLANK = re.compile(r"\{(query|document)\}")  # In the "rerank" template of a GGUF file.


class Template:
    """Each text is a message with its role, after the model's prompt as a system message.

    No text becomes a control token. The prompt is the model's own, so it may hold them.
    """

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
        self._settings = chat = settings or ChatSettings()
        variables = ({"task": task} if task else {}) | dict(chat.variables)
        self._variables = tokenizer.template_variables(None, None, variables)
        self._blanks = None if given or settings else tokenizer.chat_templates.get("rerank")
        if not (given or settings or self._blanks):
            # A reranker may have kept the template of the chat model that it was made from.
            own = tokenizer.chat_templates.get("default", "")
            if not all(role in own for role in roles):
                raise _no_template()
        self._source = self._blanks or tokenizer.get_chat_template(given or chat.template)
        self._quoting = tokenizer.quoting(self._source)
        named = chat.content_format
        formats = ("flat", "structured") if named == "auto" else (named,)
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
        return self._render(self._quoting.quote(texts), self._format)

    def as_text(self, text: str) -> str:
        """A text by itself, to be tokenised as it would be inside the template."""
        return self._quoting.resolve(self._quoting.quote(text))

    @functools.cached_property
    def suffix(self) -> list[int]:
        """The tokens that follow the last text, whatever it is."""
        first, second = (
            self._tokenizer.encode(self.write(*[filler] * len(self._roles)), False)
            for filler in ("0", "1 2 3 4")
        )
        return common_end(first, second)

    def _shows_texts(self, content_format: str) -> bool:
        marks = [f"tokenmill{index}mark" for index in range(len(self._roles))]
        text = self._render(marks, content_format)
        return all(mark in text for mark in marks)

    def _render(self, quoted: Sequence[str], content_format: str) -> str:
        texts = dict(zip(self._roles, quoted, strict=True))
        if self._blanks:
            return self._quoting.resolve(_BLANK.sub(lambda blank: texts[blank[1]], self._blanks))
        is_flat = content_format == "flat"
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in (({"system": self._prompt} if self._prompt else {}) | texts).items()
        ]
        return self._tokenizer.render(
            self._source,
            messages,
            self._variables,
            add_generation_prompt=self._settings.add_generation_prompt,
            continue_final_message=self._settings.continue_final_message,
        )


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
