"""One of a request's n answers: what may be drawn next, and when it ends.

Everything here depends on the choice's own tokens alone, never on how they were scheduled.
"""

from collections.abc import Sequence
from typing import cast

from tokenmill.engine.request import Bans, ChoiceUpdate, Detokenizer, Matcher, Request
from tokenmill.engine.step import Draw, Drawn
from tokenmill.outputs import FinishReason


class Choice:
    def __init__(self, request: Request, index: int) -> None:
        prepared = request.prepared
        self.request = request
        self.index = index
        # Then the output. It is only read until the first token, which makes a list of it.
        self.tokens = cast(list[int], prepared.prompt_token_ids)
        self.num_generated = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.first_token_time: float | None = None
        self.last_token_time: float | None = None
        self.awaits_mask = prepared.matcher is not None
        self.mask: bytes | None = None  # For the next token, unless that failed or is awaited.
        self.mask_was_slow = False

        self._prepared = prepared
        self._seed = (request.seed + index) % 2**64
        self._detokenizer: Detokenizer | None = None
        self._matcher: Matcher | None = None
        self._num_sent = 0
        self._unsent_scores: list[Drawn] = []

    @property
    def matcher(self) -> Matcher | None:
        """Copied on first use, so that a long queue holds no parser states."""
        if self._matcher is None and self._prepared.matcher is not None:
            self._matcher = self._prepared.matcher.copy()
        return self._matcher

    def set_mask(self, mask: bytes | None) -> None:
        self.mask, self.awaits_mask = mask, False

    def draw_after(self, position: int) -> Draw:
        """Asks for the token after `tokens[position]`, which may be a drafted one."""
        prepared = self._prepared
        banned = () if prepared.bans is None else self._banned_after(position, prepared.bans)
        return Draw(position, prepared.sampling, self._seed, banned)

    def accept(self, drawn: Drawn) -> None:
        """Appends a token, and sets `finish_reason` if it is the last."""
        prepared, token, matcher = self._prepared, drawn.token, self.matcher
        if not self.num_generated:
            self._begin()
        self.tokens.append(token)
        self.num_generated += 1
        if prepared.sampling.num_logprobs is not None:
            self._unsent_scores.append(drawn)
        # An EOS that is ordinary text, such as a newline, may be part of an unfinished value.
        if token in prepared.eos_ids and (matcher is None or matcher.is_complete()):
            self._stop_at(token, None if token == prepared.main_eos_id else token)
            return

        may_stop = True
        if matcher is not None:
            self.mask, self.awaits_mask = None, True
            may_stop = matcher.is_complete()
            if not matcher.accept(token):
                self.finish("error")
                return
            may_stop = may_stop and matcher.is_complete()
        if may_stop and token in prepared.stop_ids:
            self._stop_at(token, token)
        elif self._detokenizer is not None and (
            stop := self._detokenizer.push(
                token, may_stop and self.num_generated > prepared.min_tokens
            )
        ):
            self.finish("stop", stop)
        elif self.num_generated == prepared.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self._detokenizer is not None:
            self._detokenizer.finish()

    def has_update(self) -> bool:
        """Whether a running choice has enough to send. Its first token never waits."""
        interval = self._prepared.update_interval
        if interval is None:
            return False
        return self.num_generated - self._num_sent >= interval or not self._num_sent

    def take_update(self) -> ChoiceUpdate:
        token_ids = self.tokens[len(self._prepared.prompt_token_ids) + self._num_sent :]
        self._num_sent = self.num_generated
        scores, self._unsent_scores = self._unsent_scores, []
        text = "" if self._detokenizer is None else self._detokenizer.take()
        return ChoiceUpdate(
            self.request, self.index, token_ids, text, scores, self.finish_reason, self.stop_reason
        )

    def _begin(self) -> None:
        """Until its first token, a choice holds nothing that grows with the prompt."""
        request = self.request
        request.unpacked_prompt = request.unpacked_prompt or list(self.tokens)
        self.tokens = request.unpacked_prompt.copy()
        if self._prepared.make_detokenizer is not None:
            self._detokenizer = self._prepared.make_detokenizer()

    def _stop_at(self, token: int, stop_reason: int | None) -> None:
        if self._prepared.shows_stop_token and self._detokenizer is not None:
            self._detokenizer.push(token, may_stop=False)
        self.finish("stop", stop_reason)

    def _banned_after(self, position: int, bans: Bans) -> Sequence[int]:
        end = position + 1
        output_length = end - len(self._prepared.prompt_token_ids)
        banned = (
            bans.always + bans.early if output_length < self._prepared.min_tokens else bans.always
        )
        return banned + tuple(
            last
            for start, last in bans.phrases.get(self.tokens[position], ())
            if len(start) <= output_length and self.tokens[end - len(start) : end] == start
        )
