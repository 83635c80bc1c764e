"""Serializes a reply as a message and its events."""

import dataclasses
import hashlib
from collections.abc import Iterator

import msgspec

from tokenmill.server.apis.anthropic import replies, requests
from tokenmill.server.apis.anthropic.errors import failure_reply
from tokenmill.server.apis.anthropic.replies import MessageEvent
from tokenmill.server.apis.conversation import pack_thought
from tokenmill.server.apis.segments import Kind, Segment, SegmentWriter
from tokenmill.server.apis.toolbox import as_object
from tokenmill.server.errors import ApiError
from tokenmill.server.jobs.job import TokenCounts


class MessagesWriter(SegmentWriter):
    """A call's input is sent once it is whole, since the SDK raises on JSON that turns out broken.

    A tool can waive that with `eager_input_streaming`.
    """

    def __init__(self, wire: requests.MessagesRequest, label: str, model: str) -> None:
        super().__init__(is_prewarming=wire.max_tokens == 0)
        self._id = label
        self._model = model
        self._shows_thoughts = not wire.thinking or wire.thinking.display != "omitted"
        self._eager_tools = {tool.name for tool in wire.tools or () if tool.eager_input_streaming}

    def _reply(self, counts: TokenCounts) -> replies.Message:
        content, ending = list(map(self._block, self._segments)), self._ending()
        return replies.Message(
            self._id, self._model, content, _usage(counts), ending.stop_reason, ending.stop_sequence
        )

    def _on_start(self, counts: TokenCounts) -> Iterator[MessageEvent]:
        usage = _usage(dataclasses.replace(counts, completion_tokens=0, reasoning_tokens=None))
        yield MessageEvent("message_start", replies.Message(self._id, self._model, [], usage))

    def _on_open(self, segment: Segment) -> Iterator[MessageEvent]:
        block = self._block(segment)
        yield MessageEvent("content_block_start", index=segment.index, content_block=block)

    def _on_text(self, segment: Segment, text: str) -> Iterator[MessageEvent]:
        match segment.kind:
            case Kind.TEXT:
                yield _delta(segment, replies.TextDelta(text))
            case Kind.THOUGHT if self._shows_thoughts:
                yield _delta(segment, replies.ThinkingDelta(text))
            case Kind.CALL if segment.name in self._eager_tools:
                yield _delta(segment, replies.InputDelta(text))
            case _:
                yield MessageEvent("ping")  # Clients and proxies give up on a silent stream.

    def _on_close(self, segment: Segment) -> Iterator[MessageEvent]:
        if segment.kind is Kind.THOUGHT:
            yield _delta(segment, replies.SignatureDelta(self._signature(segment.text)))
        elif segment.kind is Kind.CALL and segment.name not in self._eager_tools:
            whole = msgspec.json.encode(as_object(segment.text)).decode()
            yield _delta(segment, replies.InputDelta(whole))
        yield MessageEvent("content_block_stop", index=segment.index)

    def _on_end(self, counts: TokenCounts) -> Iterator[MessageEvent]:
        yield MessageEvent("message_delta", delta=self._ending(), usage=_usage(counts))
        yield MessageEvent("message_stop")

    def _on_silence(self) -> Iterator[MessageEvent]:
        yield MessageEvent("ping")

    def _on_failure(self, error: ApiError) -> Iterator[replies.FailureReply]:
        yield failure_reply(error)

    def _block(self, segment: Segment) -> replies.OutputBlock:
        text = segment.text
        match segment.kind:
            case Kind.TEXT:
                return replies.TextBlock(text)
            case Kind.THOUGHT:
                shown = text if self._shows_thoughts else ""
                return replies.ThinkingBlock(shown, self._signature(text) if text else "")
            case Kind.CALL:
                return replies.ToolUseBlock(segment.call_id, segment.name, as_object(text))

    def _signature(self, thought: str) -> str:
        """It carries a thought that is not shown. Otherwise it is only what the format demands."""
        if self._shows_thoughts:
            return hashlib.sha256(thought.encode()).hexdigest()
        return pack_thought(thought)

    def _ending(self) -> replies.Ending:
        if self._is_context_full:
            return replies.Ending("model_context_window_exceeded", None)
        if self._is_cut_off:
            return replies.Ending("max_tokens", None)
        if self._stop_string is not None:
            return replies.Ending("stop_sequence", self._stop_string)
        has_calls = any(segment.kind is Kind.CALL for segment in self._segments)
        return replies.Ending("tool_use" if has_calls else "end_turn", None)


def _delta(segment: Segment, delta: replies.BlockDelta) -> MessageEvent:
    return MessageEvent("content_block_delta", index=segment.index, delta=delta)


def _usage(counts: TokenCounts) -> replies.MessageUsage:
    num_thinking = counts.reasoning_tokens
    return replies.MessageUsage(
        counts.prompt_tokens - counts.cached_tokens - counts.cache_creation_tokens,
        counts.cached_tokens,
        counts.cache_creation_tokens,
        counts.completion_tokens,
        None if num_thinking is None else replies.ThinkingDetails(num_thinking),
    )
