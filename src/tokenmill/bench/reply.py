"""What came back for one request, and when. No I/O and no clock: the caller supplies both."""

from collections import defaultdict
from dataclasses import dataclass, field

from tokenmill.bench.sse import ServerSentEvent
from tokenmill.bench.wire import ReceivedChoice, ReceivedUsage, decode_chunk, error_message

_FAILED_FINISH_REASONS = ("abort", "error")


@dataclass
class Answer:
    """One of a reply's choices."""

    text: str = ""
    logprobs: list[float | None] = field(default_factory=list)
    finish_reasons: list[str] = field(default_factory=list)  # One, if the server is right.


class ReceivedReply:
    def __init__(self, sent_at: float) -> None:
        self.sent_at = sent_at
        self.status: int | None = None
        self.output_times: list[float] = []  # One for each chunk with output.
        self.answers: defaultdict[int, Answer] = defaultdict(Answer)
        self.has_results = False  # Embeddings or scores, which come in place of answers.
        self.usage = ReceivedUsage()
        self.error: str | None = None
        self.saw_done = False
        self.dropped = False  # We hung up on purpose, before the end.
        self._silent_ending_times: list[float] = []

    @property
    def text(self) -> str:
        return "".join(self.answers[index].text for index in sorted(self.answers))

    @property
    def refused(self) -> bool:
        return self.status is not None and 400 <= self.status < 500

    def fail(self, cause: str) -> None:
        """Keeps the first cause, since later ones follow from it."""
        self.error = self.error or cause

    def absorb(self, event: ServerSentEvent, now: float) -> None:
        if event.data.strip() == b"[DONE]":
            self.saw_done = True
        elif event.name == b"error":
            self._fail_with_event(event)
        else:
            self._absorb_chunk(event, now)

    def close(self) -> None:
        """Judges the reply, once the server has nothing more to send."""
        finished = self.answers and all(answer.finish_reasons for answer in self.answers.values())
        if self.answers and not (finished or self.saw_done):
            self.fail("the stream was cut before its end")
        # A closing chunk without text is the end-of-text token if usage counts one more token.
        uncounted = max(0, (self.usage.completion_tokens or 0) - len(self.output_times))
        self.output_times = sorted(self.output_times + self._silent_ending_times[:uncounted])
        if not self.output_times or not (
            self.text or self.usage.completion_tokens or self.has_results
        ):
            self.fail("the reply had no output")

    def _absorb_chunk(self, event: ServerSentEvent, now: float) -> None:
        try:
            chunk = decode_chunk(event.data)
        except (ValueError, RecursionError) as error:
            self.fail(f"unreadable event: {error}")
            return
        if chunk.is_error():
            self._fail_with_event(event)
        self.usage = chunk.usage or self.usage
        if chunk.data or chunk.results:
            self.has_results = True
            self.output_times.append(now)
        for choice in chunk.choices or ():
            self._absorb_choice(choice, now)

    def _absorb_choice(self, choice: ReceivedChoice, now: float) -> None:
        answer = self.answers[choice.index]
        output = choice.output()
        answer.text += output or ""
        if choice.logprobs:
            answer.logprobs += choice.logprobs.values()
        if choice.finish_reason:
            answer.finish_reasons.append(choice.finish_reason)
        if choice.finish_reason in _FAILED_FINISH_REASONS:
            self.fail(f"the server ended the reply with finish_reason {choice.finish_reason!r}")
        if choice.finish_reason and not output:
            self._silent_ending_times.append(now)
        elif output is not None:
            self.output_times.append(now)

    def _fail_with_event(self, event: ServerSentEvent) -> None:
        self.fail(f"error event: {error_message(event.data)}")
