"""POST /v1/chat/completions."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from tokenmill.logprobs import Logprob
from tokenmill.server.apis.openai import replies, translate
from tokenmill.server.apis.openai.chat_job import chat_job
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.apis.openai.requests import ChatRequest
from tokenmill.server.apis.openai.writer import OpenAIWriter, event, finite, ranked, whole_body
from tokenmill.server.http.endpoint import Headers, JsonEndpoint
from tokenmill.server.jobs.job import Advance, Job, Tally
from tokenmill.server.service import Service
from tokenmill.text.chat.messages import normalize_messages
from tokenmill.text.reply.parser import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    Delta,
    ReasoningDelta,
    Reply,
)
from tokenmill.utils import checks


def _job(service: Service, wire: ChatRequest, headers: Headers) -> Job:
    label = translate.label_of("chatcmpl-", wire, headers)
    return chat_job(service, wire, headers, label, lambda _: _ChatWriter(service, wire, label))


class _ChatWriter(OpenAIWriter):
    def __init__(self, service: Service, wire: ChatRequest, label: str) -> None:
        super().__init__(service, wire, label)
        (last,) = normalize_messages(wire.messages[-1:])
        continues = wire.continue_final_message or wire.add_generation_prompt is False
        self._role = last["role"] if continues else service.settings.response_role
        self._echo = last["content"] if wire.echo and last["role"] == self._role else ""
        limit = service.settings.max_body_bytes
        if (len(self._role) + len(self._echo)) * (wire.n or 1) > limit:
            expected = f"such that the choices repeat at most {limit} characters of the request"
            checks.refuse("n", expected, wire.n)
        self._shows_reasoning = wire.include_reasoning is not False
        lists_all = wire.top_logprobs == -1 or wire.logprob_token_ids is not None
        self._num_alternatives = None if lists_all else wire.top_logprobs or 0

    def whole(self, choices: list[Advance], tally: Tally) -> bytes:
        prompt = choices[0].prompt
        return whole_body(
            replies.ChatCompletion(
                self._id,
                "chat.completion",
                self._created,
                self._model,
                self._fingerprint,
                list(map(self._whole_choice, choices)),
                self._usage(tally),
                prompt.token_ids if self._has_token_ids else None,
                ranked(prompt.logprobs),
            )
        )

    def events(self, advance: Advance, tally: Tally) -> bytes:
        choice = replies.ChatChunkChoice(
            advance.index,
            self._delta(advance.parts),
            self._logprobs(advance),
            advance.finish_reason,
            advance.stop_reason,
            advance.token_ids if self._has_token_ids else None,
        )
        chunk = event(self._chunk([choice], self._running_usage(tally)))
        return self._opening(advance, tally) + chunk if advance.is_first else chunk

    def _opening(self, first: Advance, tally: Tally) -> bytes:
        delta = replies.MessageDelta(role=self._role, content=self._echo)
        before = dataclasses.replace(
            tally, completion_tokens=tally.completion_tokens - len(first.token_ids)
        )
        choice = replies.ChatChunkChoice(first.index, delta, None, None)
        chunk = self._chunk([choice], self._running_usage(before))
        if self._has_token_ids and not before.completion_tokens:
            chunk.prompt_token_ids = first.prompt.token_ids
        return event(chunk)

    def _chunk(self, choices: list[Any], usage: replies.Usage | None) -> replies.ChatChunk:
        return replies.ChatChunk(
            self._id,
            "chat.completion.chunk",
            self._created,
            self._model,
            self._fingerprint,
            choices,
            usage,
        )

    def _whole_choice(self, advance: Advance) -> replies.ChatChoice:
        reply = Reply.of(advance.parts)
        content = self._echo + reply.content
        calls = [
            replies.ToolCall(call.id, "function", replies.Function(call.name, call.arguments))
            for call in reply.calls
        ]
        message = replies.ChatMessage(
            self._role,
            None if not content and (calls or reply.reasoning) else content,
            (reply.reasoning or None) if self._shows_reasoning else None,
            calls or None,
        )
        return replies.ChatChoice(
            advance.index,
            message,
            self._logprobs(advance),
            advance.finish_reason,
            advance.stop_reason,
            advance.token_ids if self._has_token_ids else None,
        )

    def _delta(self, parts: Sequence[Delta]) -> replies.MessageDelta:
        content = reasoning = ""
        calls: list[replies.ToolCallDelta] = []
        for part in parts:
            match part:
                case ContentDelta():
                    content += part.text
                case ReasoningDelta() if self._shows_reasoning:
                    reasoning += part.text
                case CallStart(index, call_id, name):
                    function = replies.FunctionDelta("", name)
                    calls.append(replies.ToolCallDelta(index, function, call_id, "function"))
                case ArgumentsDelta() if calls:  # Clients expect each index once in a chunk.
                    calls[-1].function.arguments += part.text
                case ArgumentsDelta(index, text):
                    calls.append(replies.ToolCallDelta(index, replies.FunctionDelta(text)))
        if calls or reasoning:
            return replies.MessageDelta(None, content or None, reasoning or None, calls or None)
        return replies.MessageDelta(None, content)

    def _logprobs(self, advance: Advance) -> replies.ChatLogprobs | None:
        if advance.logprobs is None:
            return None
        return replies.ChatLogprobs(
            [
                replies.TokenLogprob(
                    *self._describe(token, position[token]),
                    [
                        replies.TopLogprob(*self._describe(*entry))
                        for entry in itertools.islice(position.items(), self._num_alternatives)
                    ],
                )
                for token, position in zip(advance.token_ids, advance.logprobs, strict=True)
            ]
        )

    def _describe(self, token: int, entry: Logprob) -> tuple[str, float, list[int]]:
        raw = self._llm.get_tokenizer().token_bytes(token)
        return self._token_name(token), finite(entry), list(raw)


CHAT_COMPLETIONS = JsonEndpoint(
    path="/v1/chat/completions",
    summary="Answer a conversation",
    takes=ChatRequest,
    handler=_job,
    gives=replies.ChatCompletion,
    streams=replies.ChatChunk,
    errors=OPENAI_ERRORS,
)
