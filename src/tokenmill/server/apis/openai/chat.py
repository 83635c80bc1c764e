"""POST /v1/chat/completions."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.logprobs import Logprob
from tokenmill.server.apis.conversation import named_choice
from tokenmill.server.apis.openai import replies, translate
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.apis.openai.requests import ChatCompletionRequest, NamedToolChoice
from tokenmill.server.apis.openai.writer import OpenAIWriter, event, finite, lazily, ranked
from tokenmill.server.apis.serializing import serialize
from tokenmill.server.http.endpoint import JsonEndpoint, RequestHead
from tokenmill.server.jobs.build import chat_job
from tokenmill.server.jobs.job import Job, Progress, TokenCounts
from tokenmill.server.jobs.request import ChatRequest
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


def _job(service: Service, wire: ChatCompletionRequest, head: RequestHead) -> Job:
    service.check_model(wire.model)
    request = _chat_request(wire, head)
    return chat_job(service, request, lambda _: _ChatWriter(service, wire, request.options.label))


def _chat_request(wire: ChatCompletionRequest, head: RequestHead) -> ChatRequest:
    options = translate.options_of(wire, head, "chatcmpl-", add_special_tokens=False)
    if wire.top_logprobs and not wire.logprobs:
        raise VLLMValidationError("top_logprobs needs logprobs=true.", parameter="top_logprobs")
    if any(modality != "text" for modality in wire.modalities or ()):
        message = "modalities other than text are not supported."
        raise UnsupportedError(message, parameter="modalities")
    options.sampling["logprobs"] = (wire.top_logprobs or 0) if wire.logprobs else None
    options.wire_names["logprobs"] = "top_logprobs"
    if wire.max_completion_tokens is not None:
        options.sampling["max_tokens"] = wire.max_completion_tokens
        options.wire_names["max_tokens"] = "max_completion_tokens"
    choice = wire.tool_choice
    return ChatRequest(
        messages=wire.messages,
        tools=wire.tools,
        tool_choice=named_choice(choice.function.name)
        if isinstance(choice, NamedToolChoice)
        else choice,
        parallel_tool_calls=wire.parallel_tool_calls is not False,
        reasoning_effort=wire.reasoning_effort,
        documents=wire.documents,
        chat_template=wire.chat_template,
        template_kwargs=wire.chat_template_kwargs,
        add_generation_prompt=wire.add_generation_prompt,
        continue_final_message=bool(wire.continue_final_message),
        options=options,
    )


class _ChatWriter(OpenAIWriter):
    def __init__(self, service: Service, wire: ChatCompletionRequest, label: str) -> None:
        super().__init__(service, wire, label)
        (last,) = normalize_messages(wire.messages[-1:])
        continues = wire.continue_final_message or wire.add_generation_prompt is False
        self._role = last["role"] if continues else service.settings.response_role
        self._echo = last["content"] if wire.echo and last["role"] == self._role else ""
        limit = service.settings.max_body_bytes
        if (len(self._role) + len(self._echo)) * (wire.n or 1) > limit:
            expected = f"such that the choices repeat at most {limit} characters of the request"
            checks.refuse("n", expected, wire.n)
        self._n = wire.n or 1
        self._shows_reasoning = wire.include_reasoning is not False
        lists_all = wire.top_logprobs == -1 or wire.logprob_token_ids is not None
        self._num_alternatives = None if lists_all else wire.top_logprobs or 0

    def whole(self, choices: list[Progress], counts: TokenCounts) -> Iterator[bytes]:
        prompt = choices[0].prompt
        return serialize(
            replies.ChatCompletion(
                self._id,
                "chat.completion",
                self._created,
                self._model,
                self._fingerprint,
                lazily(map(self._whole_choice, choices)),
                self._usage(counts),
                prompt.token_ids if self._has_token_ids else None,
                ranked(prompt.logprobs),
            )
        )

    def start(self, prompts: Sequence[list[int]], counts: TokenCounts) -> Iterator[bytes]:
        delta = replies.MessageDelta(role=self._role, content=self._echo)
        for index in range(self._n):
            choice = replies.ChatChunkChoice(index, delta, None, None)
            chunk = self._chunk([choice], self._running_usage(counts))
            if self._has_token_ids and index == 0:
                chunk.prompt_token_ids = prompts[0]
            yield from event(chunk)

    def events(self, progress: Progress, counts: TokenCounts) -> Iterator[bytes]:
        choice = replies.ChatChunkChoice(
            progress.index,
            self._delta(progress.parts),
            self._logprobs(progress),
            progress.finish_reason,
            progress.stop_reason,
            progress.token_ids if self._has_token_ids else None,
        )
        return event(self._chunk([choice], self._running_usage(counts)))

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

    def _whole_choice(self, progress: Progress) -> replies.ChatChoice:
        reply = Reply.of(progress.parts)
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
            progress.index,
            message,
            self._logprobs(progress),
            progress.finish_reason,
            progress.stop_reason,
            progress.token_ids if self._has_token_ids else None,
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

    def _logprobs(self, progress: Progress) -> replies.ChatLogprobs | None:
        if progress.logprobs is None:
            return None
        positions = zip(progress.token_ids, progress.logprobs, strict=True)
        return replies.ChatLogprobs(lazily(itertools.starmap(self._token_logprob, positions)))

    def _token_logprob(self, token: int, position: dict[int, Logprob]) -> replies.TokenLogprob:
        alternatives = itertools.islice(position.items(), self._num_alternatives)
        return replies.TokenLogprob(
            *self._describe(token, position[token]),
            [replies.TopLogprob(*self._describe(*entry)) for entry in alternatives],
        )

    def _describe(self, token: int, entry: Logprob) -> tuple[str, float, list[int]]:
        raw = self._llm.get_tokenizer().token_bytes(token)
        return self._token_name(token), finite(entry), list(raw)


CHAT_COMPLETIONS = JsonEndpoint(
    path="/v1/chat/completions",
    summary="Answer a conversation",
    takes=ChatCompletionRequest,
    handler=_job,
    gives=replies.ChatCompletion,
    streams=replies.ChatChunk,
    errors=OPENAI_ERRORS,
)
