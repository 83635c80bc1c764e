"""A sequence's place in its grammar, and the vocabulary that masks are computed over."""

import functools
from collections.abc import Sequence

import llguidance
import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.text import grammar_trial
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.unicode import excerpt

MAX_GRAMMAR_BYTES = 1 << 20
_TRIAL_FROM_BYTES = 2 << 10  # The deepest grammar found below this size fits a 2 MiB stack.
_NUM_CACHED_GRAMMARS = 16
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Matcher:
    """llguidance never raises: a failed matcher allows only EOS, like one that is finished.
    This class tells the two apart."""

    __slots__ = ("state", "vocabulary")

    def __init__(self, state: llguidance.LLMatcher, vocabulary: "Vocabulary") -> None:
        self.state = state
        self.vocabulary = vocabulary

    def copy(self) -> "Matcher":
        return Matcher(self.state.deep_copy(), self.vocabulary)

    def accept(self, token_id: int) -> bool:
        """False if the grammar does not allow the token; the matcher has then failed for good."""
        return self.state.consume_token(token_id) and not self.state.is_error()

    def is_complete(self) -> bool:
        """Whether the text so far is valid as it stands. More may still be allowed."""
        return self.state.is_accepting()

    @property
    def error(self) -> str | None:
        if not self.state.is_error():
            return None
        message = self.state.get_error().removesuffix("<non-verbose/>")
        return "no text can satisfy it" if "NoExtension" in message else excerpt(message)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        if not eos_token_ids:
            raise UnsupportedError(
                "Structured output needs a model with an end-of-sequence token.",
                parameter="structured_outputs",
            )
        width = max(vocab_size, len(tokenizer))  # Either can be the larger.
        try:
            self._tokens = llguidance.LLTokenizer(tokenizer.to_json(), width, eos_token_ids)
        except ValueError as error:
            raise UnsupportedError(
                f"Structured output cannot use this model's tokenizer: {excerpt(error)}",
                parameter="structured_outputs",
            ) from error
        self._added_tokens = tokenizer.added_tokens
        self._num_words = -(-width // 32)
        # A mask takes microseconds; a second thread measured no faster.
        self._executor = llguidance.LLExecutor(num_threads=1)
        self._compiled = functools.lru_cache(_NUM_CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: str, parameter: str) -> Matcher:
        return Matcher(self._compiled(grammar, parameter).deep_copy(), self)

    def masks(self, matchers: Sequence[Matcher]) -> list[bytes | None]:
        rows = np.empty((len(matchers), self._num_words), np.int32)
        states = [(matcher.state, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, states, rows)
        masks: list[bytes | None] = []
        for matcher, row in zip(matchers, rows, strict=True):
            failed = matcher.state.is_error()
            masks.append(None if failed else self._spell_forced_text(matcher.state, row))
        return masks

    def _compile(self, grammar: str, parameter: str) -> llguidance.LLMatcher:
        if len(grammar) > MAX_GRAMMAR_BYTES:
            problem = f"it is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes"
        elif len(grammar) >= _TRIAL_FROM_BYTES and not grammar_trial.survives(grammar):
            problem = (
                "its rules or references are nested too deeply, "
                f"or compiling it takes over {grammar_trial.MAX_CPU_SECONDS} seconds"
            )
        else:
            state = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
            state.compute_bitmask()  # Fails if the grammar has no first token.
            if not state.is_error():
                return state
            problem = str(Matcher(state, self).error)
        raise VLLMValidationError(
            f"The {parameter} constraint cannot be enforced: {problem}.", parameter=parameter
        )

    def _spell_forced_text(self, state: llguidance.LLMatcher, row: NDArray[np.int32]) -> bytes:
        """Where only one text can follow, llguidance allows just the first token of its encoding.
        For text such as "<code>" that is an added token, which it then refuses to accept. Allow
        the text's first character instead."""
        mask = row.tobytes()
        bits = mask.strip(b"\0")
        if len(bits) != 1 or bits[0].bit_count() != 1:
            return mask
        token_id = 8 * mask.index(bits) + bits[0].bit_length() - 1
        if token_id not in self._added_tokens or state.is_accepting():
            return mask
        if state.validate_tokens([token_id]):
            return mask
        first = self._tokens.greedy_tokenize(self._added_tokens[token_id][0])[0]
        return (1 << first).to_bytes(len(mask), "little")
