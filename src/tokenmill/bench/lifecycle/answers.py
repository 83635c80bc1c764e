"""Checks of "own answer" and "same answer": each compares with the answer given alone."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from tokenmill.bench.console import printable
from tokenmill.bench.lifecycle.findings import NOTHING_DROPPED, Finding, failed, held, unobserved
from tokenmill.bench.lifecycle.probes import Probe, Prober
from tokenmill.bench.reply import ReceivedReply
from tokenmill.exceptions import TokenmillError

NUM_CHOICES = 3

_CROWD_SIZE = 8
_MIN_SENTENCES = 11  # Prompts under 100 tokens hide a dependence on the batch.
_MIN_TOKENS = 24
_NAMESAKE_TOKENS = 256
_TELLING_CHARS = 24  # Two answers seldom start alike for this long by chance.


@dataclass
class _Reference:
    probe: Probe
    alone: ReceivedReply
    again: ReceivedReply | None = None  # A second answer alone, maybe from the prefix cache.

    @property
    def seeded(self) -> bool:
        return "seed" in self.probe.body


class _Trial(NamedTuple):
    reference: _Reference
    probe: Probe
    reply: ReceivedReply

    def change(self) -> str | None:
        """An answer that the server also gave alone does not count as changed by load."""
        again = self.reference.again
        if self.reply.error or (again and not _difference(again, self.reply)):
            return self.reply.error
        return _difference(self.reference.alone, self.reply)


class AnswerChecks:
    """Run the checks of "same answer" first. If one fails, texts differ with or without shared
    ids, so "own answer" is then judged by token counts and by whose text came back."""

    def __init__(self, prober: Prober, references: Sequence[_Reference]) -> None:
        self._prober = prober
        self._references = references
        self._repeatable = True
        self._fixed_lengths = all(
            _finish_reasons(reference.alone) == ["length"] for reference in references
        )

    @classmethod
    async def prepare(cls, prober: Prober) -> "AnswerChecks":
        """Asks each question alone. No two have the same lengths, so usage tells them apart."""
        logprob_fields = prober.client.target.logprob_fields(1)
        if (await prober.send(prober.greedy(1, 1).changed(**logprob_fields))).error:
            logprob_fields = {}
        references = []
        for number in range(_CROWD_SIZE):
            make = prober.greedy if number < _CROWD_SIZE // 2 else prober.sampled
            probe = make(_MIN_SENTENCES + number, _MIN_TOKENS + number)
            probe = probe.changed(**logprob_fields).uncached()
            reply = await prober.send(probe)
            if reply.error:
                cause = printable(reply.error)
                raise TokenmillError(
                    f"a plain request to {prober.client.target.url} failed: {cause}"
                )
            references.append(_Reference(probe, reply))
        return cls(prober, references)

    async def repeated(self) -> Finding:
        trials = []
        for reference in self._references:
            probe = self._renamed(reference.probe)
            trials.append(_Trial(reference, probe, await self._prober.send(probe)))
        finding = self._judge_sameness(trials)
        for trial in trials:
            trial.reference.again = trial.reply
        return finding

    async def in_crowd(self, seeded: bool) -> Finding:
        trials = await self._send_crowd(self._renamed)
        return self._judge_sameness([trial for trial in trials if trial.reference.seeded == seeded])

    async def shared_id(self, label: Callable[[Probe, str], Probe]) -> Finding:
        shared = self._prober.new_id()
        trials = await self._send_crowd(lambda probe: label(probe, shared))
        for reference, probe, reply in trials:
            if fault := self._ownership_fault(reference, reply):
                return failed(fault, probe)
        how = "exactly" if self._repeatable else "judging by lengths and openings"
        return held(f"{len(trials)} at once each got their own, {how}")

    async def dropped_namesake(self) -> Finding:
        reference = self._references[0]
        shared = self._prober.new_id()
        survivor = reference.probe.with_id(shared)
        doomed = self._prober.greedy(1, _NAMESAKE_TOKENS).with_id(shared)
        dropped, reply = await asyncio.gather(
            self._prober.send(doomed, drop_after=3), self._prober.send(survivor)
        )
        if dropped.error:
            return failed(dropped.error, doomed)
        if fault := self._ownership_fault(reference, reply):
            return failed(fault, survivor)
        if not dropped.dropped or reply.output_times[-1] < dropped.output_times[-1]:
            return unobserved("a reply was over before the drop")
        return held("the other ran to its end")

    async def reused_ids(self, request_ids: Sequence[str]) -> Finding:
        if not request_ids:
            return NOTHING_DROPPED
        probes = [self._prober.greedy(1, 2).with_id(request_id) for request_id in request_ids]
        for probe, reply in zip(probes, await self._prober.send_together(probes), strict=True):
            if reply.error:
                return failed(reply.error, probe)
        return held(f"{len(probes)} ids were accepted again")

    async def several_choices(self) -> Finding:
        probe = self._prober.sampled(1, 8).changed(n=NUM_CHOICES)
        reply = await self._prober.send(probe)
        if reply.refused:
            return unobserved(f"n={NUM_CHOICES} is refused: {reply.error}")
        if reply.error:
            return failed(reply.error, probe)
        endings = {index: len(reply.answers[index].finish_reasons) for index in reply.answers}
        if endings == {0: 1}:
            return unobserved("the server ignores n")
        if endings != dict.fromkeys(range(NUM_CHOICES), 1):
            return failed(f"finish reasons by choice index: {endings}", probe)
        return held(f"n={NUM_CHOICES}")

    def _renamed(self, probe: Probe) -> Probe:
        return probe.with_id(self._prober.new_id())

    async def _send_crowd(self, label: Callable[[Probe], Probe]) -> list[_Trial]:
        """All the questions at once, every other one unstreamed."""
        probes = [label(reference.probe).uncached() for reference in self._references]
        probes[1::2] = [probe.unstreamed() for probe in probes[1::2]]
        replies = await self._prober.send_together(probes)
        return list(map(_Trial, self._references, probes, replies))

    def _judge_sameness(self, trials: list[_Trial]) -> Finding:
        if changed := [trial for trial in trials if trial.change()]:
            self._repeatable = False
            reworded = [t for t in changed if t.reply.text != t.reference.alone.text]
            example = (reworded or changed)[0]
            counts = f"{len(changed)} of {len(trials)} changed, {len(reworded)} in text"
            return failed(f"{counts}; {example.change()}", example.probe)
        compared = "text and logprobs" if _logprobs(trials[0].reply) else "text (no logprobs given)"
        return held(f"{len(trials)} of {len(trials)} have the same {compared}")

    def _ownership_fault(self, reference: _Reference, reply: ReceivedReply) -> str | None:
        alone = reference.alone
        if reply.error:
            return reply.error
        if len(_finish_reasons(reply)) > 1:
            return f"it ended more than once: {_finish_reasons(reply)}"
        if reply.usage.prompt_tokens != alone.usage.prompt_tokens and alone.usage.prompt_tokens:
            return (
                f"{reply.usage.prompt_tokens} prompt tokens, but {alone.usage.prompt_tokens} alone"
            )
        got, wanted = reply.usage.completion_tokens, alone.usage.completion_tokens
        if self._fixed_lengths and wanted and got != wanted:
            return f"{got} tokens, but {wanted} alone"
        matched = max(_num_common(reply.text, alone.text), _TELLING_CHARS)
        if any(_num_common(reply.text, other.alone.text) > matched for other in self._references):
            return f"it got another request's text, {reply.text[: 2 * _TELLING_CHARS]!r}"
        return _difference(alone, reply) if self._repeatable else None


def _difference(alone: ReceivedReply, reply: ReceivedReply) -> str | None:
    if reply.text != alone.text:
        start = _num_common(reply.text, alone.text)
        now, before = (text[start : start + _TELLING_CHARS] for text in (reply.text, alone.text))
        return f"after {start} characters, {now!r} in place of {before!r}"
    pairs = zip(_logprobs(reply), _logprobs(alone), strict=False)
    for position, (new, old) in enumerate(pairs):
        if new != old:
            return f"token {position} has logprob {new} in place of {old}"
    return None


def _num_common(text: str, other: str) -> int:
    """The length of their common prefix."""
    return sum(takewhile(bool, map(str.__eq__, text, other)))


def _logprobs(reply: ReceivedReply) -> list[float | None]:
    return [logprob for answer in reply.answers.values() for logprob in answer.logprobs]


def _finish_reasons(reply: ReceivedReply) -> list[str]:
    return [reason for answer in reply.answers.values() for reason in answer.finish_reasons]
