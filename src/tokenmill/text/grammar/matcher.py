"""A sequence's place in its grammar, and the vocabulary that masks are computed over."""

from collections.abc import Sequence

import llguidance
import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par

from tokenmill.exceptions import VLLMValidationError
from tokenmill.text.grammar.trial import Trials
from tokenmill.text.grammar.vocabulary import index_tokens, special_tokens
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils.unicode import excerpt

MAX_GRAMMAR_BYTES = 1 << 20
# Counts of work, never times, so that load cannot make a request fail. They are
# llguidance's defaults, written out so that an upgrade cannot move them.
_LIMITS = llguidance.LLParserLimits(
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=2_000,
    max_lexer_states=250_000,
    verbose_errors=False,
)


class Matcher:
    """llguidance never raises: a failed matcher allows only EOS, like one that is finished.
    This class tells the two apart."""

    __slots__ = ("state", "vocabulary")

    def __init__(self, state: llguidance.LLMatcher, vocabulary: "Vocabulary") -> None:
        self.state = state
        self.vocabulary = vocabulary

    def copy(self) -> "Matcher":
        """Despite its name, `deep_copy` shares the lexer: if that hits a limit, all copies fail."""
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
        width = max(vocab_size, len(tokenizer))  # Either can be the larger.
        self._tokens = index_tokens(tokenizer, width, eos_token_ids)
        self._num_words = -(-width // 32)
        # A mask takes microseconds; a second thread measured no faster.
        self._executor = llguidance.LLExecutor(num_threads=1)
        self._trials = Trials(width, special_tokens(tokenizer, eos_token_ids))

    def masks(self, matchers: Sequence[Matcher]) -> list[bytes | None]:
        rows = np.empty((len(matchers), self._num_words), np.int32)
        states = [(matcher.state, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, states, rows)
        return [None if state.is_error() else rows[row].tobytes() for state, row in states]

    def matcher(self, grammar: str, parameter: str) -> Matcher:
        """Compiled anew each time: a copy of a cached one could be failed by another request."""
        if len(grammar) > MAX_GRAMMAR_BYTES:
            problem = f"it is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes"
        elif fault := self._trials.fault_of(grammar):
            problem = fault
        else:
            state = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
            state.compute_bitmask()  # Fails if there is no first token, or it costs too much.
            if not state.is_error():
                return Matcher(state, self)
            problem = str(Matcher(state, self).error)
        raise VLLMValidationError(
            f"The {parameter} constraint cannot be enforced: {problem}.", parameter=parameter
        )
