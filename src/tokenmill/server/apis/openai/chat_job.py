"""A chat request to a job. The Responses and Messages APIs restate theirs as one, and come here."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.inputs import TextPrompt
from tokenmill.sampling_params import SamplingParams
from tokenmill.server.apis.openai import translate
from tokenmill.server.apis.openai.constraint import constraint_of
from tokenmill.server.apis.openai.requests import ChatRequest, NamedToolChoice
from tokenmill.server.errors import renaming
from tokenmill.server.http.endpoint import Headers
from tokenmill.server.jobs.job import Job, Writer
from tokenmill.server.jobs.sampling import sampling_params
from tokenmill.server.service import Service
from tokenmill.text.dialect import Turn


def chat_job(
    service: Service,
    wire: ChatRequest,
    headers: Headers,
    label: str,
    new_writer: Callable[[SamplingParams], Writer],
    spellings: Mapping[str, str] = {},
) -> Job:
    """`spellings` has the client's names for the fields of a request that was restated."""
    service.check_model(wire.model)
    _check(wire)
    with renaming(spellings):
        constraint, wire_names = constraint_of(wire)
    wire_names |= {"prompt": "messages", "logprobs": "top_logprobs"}
    if wire.tool_choice not in (None, "none", "auto"):  # The tools' schemas are the constraint.
        wire_names |= dict.fromkeys(("structured_outputs", "json", "grammar"), "tools")
    fields = translate.sampling_fields(wire)
    fields["logprobs"] = (wire.top_logprobs or 0) if wire.logprobs else None
    fields["max_tokens"] = wire.max_tokens
    if wire.max_completion_tokens is not None:
        fields["max_tokens"] = wire.max_completion_tokens
        wire_names["max_tokens"] = "max_completion_tokens"
    wire_names = {**spellings, **{ours: spellings.get(it, it) for ours, it in wire_names.items()}}
    with renaming(wire_names):
        turn = chat_turn(service, wire, constraint)
        params = sampling_params(service, fields, is_streamed=bool(wire.stream), turn=turn)

    return Job(
        label=label,
        prompts=[TextPrompt(prompt=turn.prompt, cache_salt=wire.cache_salt)],
        params=params,
        writer=new_writer(params),
        turn=turn,
        priority=translate.priority_of(wire, headers),
        tokenization=translate.tokenization_of(wire, add_special_tokens=False),
        wire_names=wire_names,
    )


def chat_turn(
    service: Service, wire: ChatRequest, constraint: dict[str, Any] | None = None
) -> Turn:
    tool_choice: object = wire.tool_choice
    if isinstance(tool_choice, NamedToolChoice):
        tool_choice = {"type": "function", "function": {"name": tool_choice.function.name}}
    template_kwargs = wire.chat_template_kwargs or {}
    if effort := wire.reasoning_effort:
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        template_kwargs = thinking | template_kwargs
    return service.prepare_turn(
        wire.messages,
        tools=wire.tools,
        tool_choice=tool_choice,
        parallel_tool_calls=wire.parallel_tool_calls,
        constraint=constraint,
        chat_template=wire.chat_template,
        template_kwargs=template_kwargs,
        documents=wire.documents,
        add_generation_prompt=wire.add_generation_prompt,
        continue_final_message=wire.continue_final_message,
    )


def _check(wire: ChatRequest) -> None:
    translate.check_shared(wire)
    if wire.top_logprobs and not wire.logprobs:
        raise VLLMValidationError("top_logprobs needs logprobs=true.", parameter="top_logprobs")
    if any(modality != "text" for modality in wire.modalities or ()):
        raise UnsupportedError(
            "modalities other than text are not supported.", parameter="modalities"
        )
