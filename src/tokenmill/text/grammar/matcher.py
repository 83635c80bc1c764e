"""A sequence's place in its grammar, and the index of tokens that masks are computed over."""

import copy
import functools
import time
from collections.abc import Callable, Sequence

import llguidance
import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.text.grammar.guesser import Guesser
from tokenmill.text.grammar.lark import MAX_GRAMMAR_BYTES, TooLarge
from tokenmill.text.grammar.sieve import Mask, Sieve
from tokenmill.text.grammar.source import Source
from tokenmill.text.grammar.trial import Trials
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils.unicode import excerpt

# Counts of work, never times, so that load cannot make a request fail. They are
# llguidance's defaults, written out so that an upgrade cannot move them.
_LIMITS = llguidance.LLParserLimits(
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=2_000,
    max_lexer_states=250_000,
    verbose_errors=False,
)
_MOST_SPARE_SECONDS = 0.1  # To compile a grammar again for drafts, which every stream waits for.


def _is_spent(start: llguidance.LLMatcher) -> bool:
    """Whether its lexer has hit a limit. Nothing but a mask reports that."""
    probe = start.deep_copy()
    probe.compute_bitmask()
    return probe.is_error()


class Matcher:
    """One choice's place in its grammar. llguidance never raises, so `error` says if it failed."""

    def __init__(self, index: "TokenIndex", source: Source, is_spare: bool = False) -> None:
        self.index = index
        self._source = source
        self._is_spare = is_spare  # No answer rests on it, so it fails with its lexer.
        self._spare: list[Matcher] = []  # At no text, once it is compiled. Copies share the list.
        started = time.thread_time()
        self._start = index.compile(source.grammar)  # At no text, with the lexer of `state`.
        self._compile_seconds = time.thread_time() - started
        self._latest = [self._start]  # The start that was compiled last. All copies share the list.
        self.state = self._start.deep_copy()
        self._token_ids: list[int] = []
        self._watch = source.first_watch
        self._watches = source.watches
        self._num_captures = 0
        self._tail = b""  # The end of the text, in which the head of a value may have begun.
        self._tail_length = max((len(head) for head, _ in source.watches.values()), default=0)
        self._failure: str | None = None  # One that llguidance knows nothing of.

    def copy(self) -> "Matcher":
        other = copy.copy(self)
        other.state, other._token_ids = self.state.deep_copy(), self._token_ids.copy()
        return other

    def independent_copy(self) -> "Matcher | None":
        """On a second lexer, which it neither warms nor spends for this one or its plain copies."""
        if self._compile_seconds > _MOST_SPARE_SECONDS:
            return None
        if not self._spare:
            self._spare.append(Matcher(self.index, self._source, is_spare=True))
        other = self._spare[0].copy()
        return other if all(map(other.accept, self._token_ids)) else None

    def accept(self, token_id: int) -> bool:
        """False if the grammar does not allow the token; the matcher has then failed for good."""
        self._token_ids.append(token_id)
        if not self.state.consume_token(token_id) or self.state.is_stopped():
            self._leave_spent_lexer()
        if self.state.is_error():
            return False
        text = self.index.texts[token_id]
        self._follow(text)
        if self._watches:
            self._start_watches(text)
        return self._failure is None

    def is_complete(self) -> bool:
        """Whether the text so far is valid as it stands. More may still be allowed."""
        if not self.state.is_accepting():
            self._leave_spent_lexer()
        if self._failure or not self.state.is_accepting():
            return False
        return self._watch is None or self._watch.may_end()

    def guesser(self, prompt: Sequence[int]) -> Guesser:
        return Guesser(self.index.texts, self.index.first_token, self.index.vocab_size, prompt)

    def sift(self, mask: Mask) -> bytes | None:
        """llguidance's mask, less what would break the schema. None if the matcher has failed."""
        if self.state.is_error():
            self._leave_spent_lexer(lambda: np.copyto(mask, self.index.mask_of(self.state)))
        if self.error is None and self._watch and not self.index.sieve.sift(mask, self._watch):
            self._failure = "no text can satisfy it"
        return mask.tobytes() if self.error is None else None

    def _leave_spent_lexer(self, then: Callable[[], None] = lambda: None) -> None:
        """Despite its name, `deep_copy` shares the lexer, and a limit that one copy hits stops all.

        So this replays the text on the latest lexer, and fails only on one that no other has used.
        """
        while not self._is_spare and self._failure is None and _is_spent(self._start):
            if is_unused := _is_spent(self._latest[0]):
                self._latest[0] = self.index.compile(self._source.grammar)
            self._start = self._latest[0]
            self.state = self._start.deep_copy()
            if all(map(self.state.consume_token, self._token_ids)):
                then()
            if is_unused and _is_spent(self._start):
                self._failure = self.error or "its lexer is too large"

    def _follow(self, text: bytes) -> None:
        if self._watch is not None:
            watch = self._watch.after(text)
            if watch is None:
                self._failure = "a value breaks the schema, or takes too much work to check"
            self._watch = None if watch is None or watch.is_over else watch

    def _start_watches(self, text: bytes) -> None:
        """A capture comes with the token that ends its text, or at the latest with the next."""
        recent, captures = self._tail + text, self.state.get_captures()
        position = len(self._tail)
        for name, _ in captures[self._num_captures :]:
            if name in self._watches:
                head, self._watch = self._watches[name]
                found = recent.find(head, max(position - len(head), 0)) if head else -1
                position = len(recent) if found < 0 else found + len(head)
                self._follow(recent[position:])
        self._num_captures = len(captures)
        self._tail = recent[max(len(recent) - self._tail_length, 0) :]

    @property
    def error(self) -> str | None:
        if not self.state.is_error():
            return self._failure
        message = self.state.get_error().removesuffix("<non-verbose/>")
        return "no text can satisfy it" if "NoExtension" in message else excerpt(message)


class _TokenList:
    """What `llguidance.TokenizerWrapper` reads. A grammar matches a special token only by name.

    Given tokenizer.json instead, llguidance would take every added token in angle brackets for a
    special one, and mask it in all text. Gemma's `<b>` and `<td>` are such tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, width: int, eos_token_ids: list[int]) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens
        self.eos_token_id = eos_token_ids[0]
        self.tokens = [b""] * width  # Those that the tokenizer lacks never fit.
        for name, token_id in tokenizer.get_vocab().items():
            self.tokens[token_id] = tokenizer.naming.to_bytes(name)
        self.special_token_ids = sorted(tokenizer.skipped_ids | (added.keys() & eos_token_ids))
        for token_id in self.special_token_ids:
            self.tokens[token_id] = added[token_id].encode()

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class TokenIndex:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        if not eos_token_ids:
            problem = "Structured output needs a model with an end-of-sequence token."
            raise UnsupportedError(problem, parameter="structured_outputs")
        width = max(vocab_size, len(tokenizer))  # Either can be the larger.
        listed = _TokenList(tokenizer, width, eos_token_ids)
        self.vocab_size = vocab_size
        self.texts, self._encode = list(listed.tokens), tokenizer.encode_phrase
        tokens = llguidance.TokenizerWrapper(listed)
        try:
            self._tokens = llguidance.LLTokenizer(tokens, eos_token=eos_token_ids)
        except ValueError as error:
            problem = f"Structured output cannot use this model's tokenizer: {excerpt(error)}"
            raise UnsupportedError(problem, parameter="structured_outputs") from error
        self._num_words = -(-width // 32)
        # A mask takes microseconds; a second thread measured no faster.
        self._executor = llguidance.LLExecutor(num_threads=1)
        special = {id_: tokenizer.added_tokens[id_] for id_ in listed.special_token_ids}
        self._trials = Trials(width, special)

    @functools.cached_property
    def sieve(self) -> Sieve:
        return Sieve(self.texts, 4 * self._num_words)

    def masks(self, matchers: Sequence[Matcher]) -> list[bytes | None]:
        rows = np.empty((len(matchers), self._num_words), np.int32)
        states = [(matcher.state, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, states, rows)
        masks = []
        for matcher, row in zip(matchers, rows.view(np.uint8), strict=True):
            latest = matcher._latest[0]
            masks.append(matcher.sift(row))
            if matcher._latest[0] is not latest:  # Compiling may take seconds, so the rest wait.
                break
        return masks

    def first_token(self, text: bytes) -> int | None:
        """How the tokenizer would begin this text in the middle of another."""
        # Some put a space before a text. A character of another class takes that instead.
        token_ids = self._encode(
            ("a" if text[:1].isdigit() else "0") + text.decode(errors="ignore")
        )
        return next((it for it in token_ids[1:] if text.startswith(self.texts[it])), None)

    def mask_of(self, state: llguidance.LLMatcher) -> Mask:
        return np.frombuffer(state.compute_bitmask(), np.uint8)[: 4 * self._num_words].copy()

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)

    def matcher(self, source: Source, parameter: str) -> Matcher:
        """Compiled anew each time: a cached lexer would grow with every request."""
        grammar = source.grammar
        if len(grammar) > MAX_GRAMMAR_BYTES:
            problem = str(TooLarge())
        elif fault := self._trials.fault_of(grammar):
            problem = fault
        else:
            matcher = Matcher(self, source)
            if source.watches:
                _ = self.sieve  # Built here, since between steps it would stall every stream.
            # This fails if there is no first token, or it costs too much.
            mask = self.mask_of(matcher.state)
            if matcher.error is None and matcher.sift(mask) is not None:
                return matcher
            problem = str(matcher.error)
        raise unenforceable(parameter, problem)


def unenforceable(parameter: str, problem: object) -> VLLMValidationError:
    message = f"The {parameter} constraint cannot be enforced: {problem}."
    return VLLMValidationError(message, parameter=parameter)
