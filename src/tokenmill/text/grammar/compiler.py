"""Structured output: grammars compiled by llguidance, and the token masks that enforce them."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.json_data import require_short
from tokenmill.text.reply.reasoning import THINK, Reasoning, Tags, Thought
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils.unicode import require_unicode

if TYPE_CHECKING:  # The real imports wait for the first grammar, to keep the launch short.
    from tokenmill.text.grammar.matcher import Matcher, TokenIndex


class GrammarCompiler:
    """One per model. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._added_ids = tokenizer.get_added_vocab()
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._lock = threading.Lock()
        self._index: TokenIndex | None = None

    def prepare(self) -> "TokenIndex":
        """Indexes the vocabulary, once. llguidance holds the GIL meanwhile, so a server calls
        this before it takes requests."""
        from tokenmill.text.grammar.matcher import TokenIndex

        with self._lock:
            if self._index is None:
                self._index = TokenIndex(self._tokenizer, self._vocab_size, self._eos_token_ids)
            return self._index

    def compile(
        self,
        *,
        json: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        grammar: str | None = None,
        json_object: bool | None = None,
        structural_tag: Mapping[str, Any] | str | None = None,
        disable_any_whitespace: bool = False,
        disable_additional_properties: bool = False,
        whitespace_pattern: str | None = None,
        reasoning: Reasoning | None = None,
        reasoning_tags: Sequence[str] | None = None,
        answer_prefix: str | None = None,
        tool_calls: str | None = None,
    ) -> "Matcher":
        """A fresh matcher for exactly one kind of constraint, compiled without the GIL.

        With `reasoning`, the constraint applies to what follows the model's thought. `tool_calls`
        is a Lark grammar of the calls that may take the answer's place. Objects are always closed,
        so `disable_additional_properties` changes nothing.
        """
        from tokenmill.text.grammar.lark import TooLarge
        from tokenmill.text.grammar.matcher import unenforceable
        from tokenmill.text.grammar.schema.nodes import SchemaProblem
        from tokenmill.text.grammar.schema.rules import WHITESPACE
        from tokenmill.text.grammar.source import GrammarWriter

        kinds = {
            "json": json,
            "regex": regex,
            "choice": choice,
            "grammar": grammar,
            "json_object": json_object or None,
            "structural_tag": structural_tag,
        }
        given = [kind for kind, value in kinds.items() if value is not None]
        if len(given) != 1:
            raise VLLMValidationError(
                f"structured_outputs needs exactly one of {', '.join(kinds)}; "
                f"got {' and '.join(given) or 'none'}.",
                parameter="structured_outputs",
            )
        if reasoning is not None and reasoning not in get_args(Reasoning):
            raise VLLMValidationError(
                f"reasoning must be one of {get_args(Reasoning)}.", parameter="reasoning"
            )
        tags, prefix = reasoning_tags or THINK, answer_prefix or ""
        if isinstance(tags, str) or len(tags) != 2 or not all(tags):
            raise VLLMValidationError(
                "reasoning_tags must be a start and an end.", parameter="reasoning_tags"
            )
        for name, text in zip(
            ("reasoning_tags",) * 2 + ("answer_prefix",), (*tags, prefix), strict=True
        ):
            require_unicode(text, name)
            require_short(text, name)
        thought = reasoning and Thought(reasoning, Tags(*tags))
        (kind,) = given
        if whitespace_pattern is not None:
            require_unicode(whitespace_pattern, "whitespace_pattern")
        whitespace = WHITESPACE if whitespace_pattern is None else whitespace_pattern
        writer = GrammarWriter(self._added_ids, None if disable_any_whitespace else whitespace)
        try:
            source = writer.write(kind, kinds[kind], thought, prefix, tool_calls)
        except (SchemaProblem, TooLarge) as problem:
            raise unenforceable(kind, problem) from None
        return self.prepare().matcher(source, kind)


def compute_masks(matchers: Sequence["Matcher"]) -> list[bytes | None]:
    """The tokens that each matcher allows next, in one call that releases the GIL once.

    Token t is allowed if bit t % 8 of byte t // 8 is set. None means that the matcher failed, and
    its `error` says why. The matchers must come from one compiler. The list ends early, at a
    matcher that had to compile a new lexer; ask again for the rest.
    """
    return matchers[0].index.masks(matchers) if matchers else []
