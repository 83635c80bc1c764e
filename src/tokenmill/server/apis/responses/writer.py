"""Serializes a reply as a response and its events."""

import secrets
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from msgspec.structs import replace

from tokenmill.sampling_params import SamplingParams
from tokenmill.server.apis.openai.errors import error_detail
from tokenmill.server.apis.responses import replies
from tokenmill.server.apis.responses.replies import ResponseEvent
from tokenmill.server.apis.responses.requests import ResponsesRequest, TextFormat, TextOptions
from tokenmill.server.apis.segments import Kind, Segment, SegmentWriter
from tokenmill.server.errors import ApiError
from tokenmill.server.jobs.job import TokenCounts

_ID_PREFIXES = {Kind.THOUGHT: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_TEXT_EVENTS = {
    Kind.THOUGHT: "response.reasoning_text",
    Kind.TEXT: "response.output_text",
    Kind.CALL: "response.function_call_arguments",
}


class ResponsesWriter(SegmentWriter):
    def __init__(
        self, wire: ResponsesRequest, label: str, model: str, params: SamplingParams
    ) -> None:
        super().__init__()
        self._num_events = 0
        self._item_key = secrets.token_hex(12)  # Not the label, which two responses may share.
        self._empty = replies.Response(
            id=label,
            created_at=int(time.time()),
            model=model,
            instructions=wire.instructions,
            max_output_tokens=wire.max_output_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            tools=wire.tools or [],
            tool_choice=wire.tool_choice or "auto",
            parallel_tool_calls=wire.parallel_tool_calls is not False,
            text=wire.text if wire.text and wire.text.format else TextOptions(TextFormat()),
            reasoning=wire.reasoning,
            metadata=wire.metadata or {},
        )

    def _reply(self, counts: TokenCounts) -> replies.Response:
        return replace(
            self._empty,
            status="incomplete" if self._is_cut_off else "completed",
            incomplete_details=replies.IncompleteDetails() if self._is_cut_off else None,
            output=list(map(self._closed_item, self._segments)),
            usage=_usage(counts),
        )

    def _on_start(self, counts: TokenCounts) -> Iterator[ResponseEvent]:
        yield self._event("response.created", response=self._empty)
        yield self._event("response.in_progress", response=self._empty)

    def _on_open(self, segment: Segment) -> Iterator[ResponseEvent]:
        item = self._item(segment, "in_progress")
        yield self._event("response.output_item.added", output_index=segment.index, item=item)
        if segment.kind is not Kind.CALL:
            yield self._part_event("response.content_part.added", segment)

    def _on_text(self, segment: Segment, text: str) -> Iterator[ResponseEvent]:
        yield self._text_event("delta", segment, delta=text)

    def _on_close(self, segment: Segment) -> Iterator[ResponseEvent]:
        if segment.kind is Kind.CALL:
            yield self._text_event("done", segment, name=segment.name, arguments=segment.text)
        else:
            yield self._text_event("done", segment, text=segment.text)
            yield self._part_event("response.content_part.done", segment)
        item = self._closed_item(segment)
        yield self._event("response.output_item.done", output_index=segment.index, item=item)

    def _on_end(self, counts: TokenCounts) -> Iterator[ResponseEvent]:
        response = self._reply(counts)
        yield self._event(f"response.{response.status}", response=response)

    def _on_failure(self, error: ApiError) -> Iterator[ResponseEvent]:
        if not self._num_events:
            yield from self._on_start(TokenCounts())
        is_ours = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        cause = replies.ResponseError(
            "server_error" if is_ours else "invalid_prompt", error.message
        )
        # The SDK's type has `code` and `message`, but it raises only for an event with `error`.
        yield self._event(
            "error", code=cause.code, message=cause.message, error=error_detail(error)
        )
        output = list(map(self._closed_item, self._segments))
        failed = replace(self._empty, status="failed", error=cause, output=output)
        yield self._event("response.failed", response=failed)

    def _closed_item(self, segment: Segment) -> replies.OutputItem:
        return self._item(segment, "completed" if segment.is_complete else "incomplete")

    def _item(self, segment: Segment, status: replies.ItemStatus) -> replies.OutputItem:
        item_id, text = self._item_id(segment), segment.text
        texts = [] if status == "in_progress" else [text]  # An event of its own adds the part.
        match segment.kind:
            case Kind.THOUGHT:
                return replies.ReasoningItem(item_id, status, [*map(replies.ReasoningText, texts)])
            case Kind.TEXT:
                return replies.MessageItem(item_id, status, [*map(replies.OutputText, texts)])
            case Kind.CALL:
                return replies.CallItem(item_id, status, segment.call_id, segment.name, text)

    def _item_id(self, segment: Segment) -> str:
        return f"{_ID_PREFIXES[segment.kind]}_{self._item_key}{segment.index:04x}"

    def _part_event(self, kind: str, segment: Segment) -> ResponseEvent:
        part = replies.OutputText if segment.kind is Kind.TEXT else replies.ReasoningText
        return self._event(kind, **self._place(segment), part=part(segment.text))

    def _text_event(self, stage: str, segment: Segment, **fields: str) -> ResponseEvent:
        kind = f"{_TEXT_EVENTS[segment.kind]}.{stage}"
        logprobs = () if segment.kind is Kind.TEXT else None
        return self._event(kind, **self._place(segment), logprobs=logprobs, **fields)

    def _place(self, segment: Segment) -> dict[str, Any]:
        return {
            "item_id": self._item_id(segment),
            "output_index": segment.index,
            "content_index": None if segment.kind is Kind.CALL else 0,
        }

    def _event(self, kind: str, **fields: Any) -> ResponseEvent:
        self._num_events += 1
        return ResponseEvent(kind, self._num_events - 1, **fields)


def _usage(counts: TokenCounts) -> replies.ResponseUsage:
    return replies.ResponseUsage(
        counts.prompt_tokens,
        replies.InputDetails(counts.cached_tokens, counts.cache_creation_tokens),
        counts.completion_tokens,
        replies.OutputDetails(counts.reasoning_tokens or 0),
        counts.prompt_tokens + counts.completion_tokens,
    )
