"""The engine's outputs for one job, turned into advances and counted."""

from collections.abc import Iterator
from http import HTTPStatus

from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.server.errors import ApiError
from tokenmill.server.jobs.job import Advance, Job, Prompt, Tally
from tokenmill.text.dialect import Turn
from tokenmill.text.reply.parser import Delta


class Transcript:
    def __init__(self, job: Job) -> None:
        self._turn = job.turn
        self._n = job.params.n
        self._prompts: dict[int, Prompt] = {}
        self._started: dict[int, _ChatChoice | None] = {}  # No state is shared between choices.
        self.tally = Tally(reasoning_tokens=0 if job.turn and job.turn.reasoning else None)

    def size_of(self, prompt_index: int, output: RequestOutput) -> int:
        """How many tokens a writer may have to spell for this output, echoed prompts included."""
        first_index = prompt_index * self._n
        num_new = sum(first_index + choice.index not in self._started for choice in output.outputs)
        num_generated = sum(len(choice.token_ids) for choice in output.outputs)
        return num_new * len(output.prompt_token_ids) + num_generated

    def absorb(self, prompt_index: int, output: RequestOutput) -> Iterator[Advance]:
        """`tally` is up to date with each advance as it is yielded."""
        prompt = self._prompts.get(prompt_index) or self._add_prompt(prompt_index, output)
        for choice in output.outputs:
            yield self._advance(prompt_index * self._n + choice.index, prompt, choice)

    def _add_prompt(self, prompt_index: int, output: RequestOutput) -> Prompt:
        self.tally.prompt_tokens += len(output.prompt_token_ids)
        self.tally.cached_tokens += output.num_cached_tokens
        num_uncached = len(output.prompt_token_ids) - output.num_cached_tokens
        # A prompt that was preempted may have written some of its blocks twice.
        self.tally.cache_creation_tokens += min(output.num_cache_creation_tokens, num_uncached)
        prompt = Prompt(output.prompt, output.prompt_token_ids, output.prompt_logprobs)
        self._prompts[prompt_index] = prompt
        return prompt

    def _advance(self, index: int, prompt: Prompt, choice: CompletionOutput) -> Advance:
        if choice.finish_reason == "error":  # It would happen again, so clients must not retry.
            raise ApiError(
                HTTPStatus.BAD_REQUEST,
                "The output could not be kept within the request's schema or grammar: it allows "
                "no way to go on, or is too complex to follow.",
            )
        is_first = index not in self._started
        if is_first:
            self._started[index] = _ChatChoice(self._turn) if self._turn else None
        self.tally.completion_tokens += len(choice.token_ids)
        advance = Advance(
            index,
            prompt,
            is_first,
            choice.text,
            (),
            choice.token_ids,
            choice.logprobs,
            choice.finish_reason,
            choice.stop_reason,
        )
        if chat := self._started[index]:
            advance.parts = chat.parse(choice)
            if choice.finish_reason == "stop" and chat.has_chosen_tools:
                advance.finish_reason = "tool_calls"
            if choice.finished() and self.tally.reasoning_tokens is not None:
                self.tally.reasoning_tokens += chat.count_reasoning_tokens()
        return advance


class _ChatChoice:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._parser = turn.new_parser()
        self._token_ids: list[int] = []

    @property
    def has_chosen_tools(self) -> bool:
        return self._parser.num_calls > 0 and not self._turn.names_tool

    def parse(self, choice: CompletionOutput) -> list[Delta]:
        if self._turn.reasoning:
            self._token_ids += choice.token_ids
        parts = self._parser.feed(choice.text)
        return parts + self._parser.finish() if choice.finished() else parts

    def count_reasoning_tokens(self) -> int:
        return self._turn.count_reasoning_tokens(self._token_ids)
