"""Serializes a reply as a response and its events."""

import secrets
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenmill.sampling_params import SamplingParams
from tokenmill.server.apis.openai.errors import error_detail
from tokenmill.server.apis.responses import replies
from tokenmill.server.apis.responses.output import Items
from tokenmill.server.apis.responses.replies import ResponseEvent
from tokenmill.server.apis.responses.requests import ResponsesRequest, TextFormat, TextOptions, Tool
from tokenmill.server.apis.responses.state import Keeper
from tokenmill.server.apis.responses.tools import HOSTED, Tools, function_name
from tokenmill.server.apis.segments import Kind, Segment, SegmentWriter
from tokenmill.server.errors import ApiError
from tokenmill.server.jobs.job import TokenCounts
from tokenmill.server.jobs.request import JsonObject
from tokenmill.text.reply.parser import ContentDelta, Delta

# The items whose text is streamed as it comes. Other calls must be whole to be read.
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function": "response.function_call_arguments",
}
_CUSTOM_EVENT = "response.custom_tool_call_input"


class ResponsesWriter(SegmentWriter):
    def __init__(
        self,
        wire: ResponsesRequest,
        tools: Tools,
        keeper: Keeper | None,
        label: str,
        model: str,
        params: SamplingParams,
    ) -> None:
        super().__init__(is_prewarming=wire.is_prewarming)
        stored_id = keeper.store.new_id() if keeper else None
        packs_thoughts = "reasoning.encrypted_content" in (wire.include or ())
        self._items = Items(tools, stored_id, packs_thoughts=packs_thoughts)
        self._keeper = keeper
        self._forced_grammar = tools.forced_grammar
        self._num_events = 0
        self._empty = replies.Response(
            id=stored_id or label,
            created_at=int(time.time()),
            model=model,
            previous_response_id=wire.previous_response_id,
            instructions=wire.instructions,
            max_output_tokens=wire.max_output_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            tools=[_echo(tool) for tool in wire.tools or () if tool.type not in HOSTED],
            tool_choice=wire.tool_choice or "auto",
            parallel_tool_calls=wire.parallel_tool_calls is not False,
            text=wire.text if wire.text and wire.text.format else TextOptions(TextFormat()),
            reasoning=wire.reasoning,
            metadata=wire.metadata or {},
            store=keeper is not None,
        )

    def _reply(self, counts: TokenCounts) -> replies.Response:
        """Stores the response before the client hears that it is finished."""
        is_incomplete = self._is_cut_off and not self._is_prewarming
        response = replace(
            self._empty,
            status="incomplete" if is_incomplete else "completed",
            incomplete_details=replies.IncompleteDetails() if is_incomplete else None,
            output=list(map(self._items.closed, self._segments)),
            usage=_usage(counts),
        )
        if self._keeper:
            response.store = self._keeper.keep(response)
        return response

    def _add(self, part: Delta) -> Iterator[Any]:
        """Under a custom tool's grammar, what the parser takes for text is that tool's input."""
        if (tool := self._forced_grammar) and isinstance(part, ContentDelta):
            if not self._segments or self._segments[-1].kind is not Kind.CALL:
                call_id = f"call_{secrets.token_hex(12)}"
                yield from self._open(Kind.CALL, call_id, function_name(tool.namespace, tool.name))
            self._segments[-1].pieces.append(part.text)
        else:
            yield from super()._add(part)

    def _on_start(self, counts: TokenCounts) -> Iterator[ResponseEvent]:
        yield self._event("response.created", response=self._empty)
        yield self._event("response.in_progress", response=self._empty)

    def _on_silence(self) -> Iterator[ResponseEvent]:
        """An event, because Codex's idle timer does not count comments."""
        output = list(map(self._items.closed, self._segments[:-1]))
        yield self._event("response.in_progress", response=replace(self._empty, output=output))

    def _on_open(self, segment: Segment) -> Iterator[ResponseEvent]:
        item = self._items.opened(segment)
        yield self._event("response.output_item.added", output_index=segment.index, item=item)
        if segment.kind is not Kind.CALL:
            yield self._part_event("response.content_part.added", segment)

    def _on_text(self, segment: Segment, text: str) -> Iterator[ResponseEvent]:
        if self._items.type_of(segment) in _TEXT_EVENTS:
            yield self._text_event("delta", segment, delta=text)

    def _on_close(self, segment: Segment) -> Iterator[ResponseEvent]:
        match item := self._items.closed(segment):
            case replies.CallItem():
                yield self._text_event("done", segment, name=item.name, arguments=item.arguments)
            case replies.CustomCallItem():
                yield self._event(
                    f"{_CUSTOM_EVENT}.delta", **self._place(segment), delta=item.input
                )
                yield self._event(f"{_CUSTOM_EVENT}.done", **self._place(segment), input=item.input)
            case replies.MessageItem() | replies.ReasoningItem():
                yield self._text_event("done", segment, text=segment.text)
                yield self._part_event("response.content_part.done", segment)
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
        output = list(map(self._items.closed, self._segments))
        failed = replace(self._empty, status="failed", error=cause, output=output, store=False)
        yield self._event("response.failed", response=failed)

    def _part_event(self, kind: str, segment: Segment) -> ResponseEvent:
        part = replies.OutputText if segment.kind is Kind.TEXT else replies.ReasoningText
        return self._event(kind, **self._place(segment), part=part(segment.text))

    def _text_event(self, stage: str, segment: Segment, **fields: str) -> ResponseEvent:
        kind = f"{_TEXT_EVENTS[self._items.type_of(segment)]}.{stage}"
        logprobs = () if segment.kind is Kind.TEXT else None
        return self._event(kind, **self._place(segment), logprobs=logprobs, **fields)

    def _place(self, segment: Segment) -> dict[str, Any]:
        return {
            "item_id": self._items.id_of(segment),
            "output_index": segment.index,
            "content_index": None if segment.kind is Kind.CALL else 0,
        }

    def _event(self, kind: str, **fields: Any) -> ResponseEvent:
        self._num_events += 1
        return ResponseEvent(kind, self._num_events - 1, **fields)


def _echo(tool: Tool) -> JsonObject:
    """The API gives these fields of a function even when they are null."""
    always = ("description", "parameters", "strict") if tool.type == "function" else ()
    fields: JsonObject = msgspec.to_builtins(tool)
    return fields | {name: fields.get(name) for name in always}


def _usage(counts: TokenCounts) -> replies.ResponseUsage:
    return replies.ResponseUsage(
        counts.prompt_tokens,
        replies.InputDetails(counts.cached_tokens, counts.cache_creation_tokens),
        counts.completion_tokens,
        replies.OutputDetails(counts.reasoning_tokens or 0),
        counts.prompt_tokens + counts.completion_tokens,
    )
