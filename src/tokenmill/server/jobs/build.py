"""Makes a job of a request, with the server's settings and the model's defaults."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from tokenmill.api.prepare import Submission
from tokenmill.exceptions import VLLMValidationError
from tokenmill.inputs import TextPrompt, TokensPrompt
from tokenmill.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tokenmill.server.errors import renaming
from tokenmill.server.jobs.job import Job, Writer
from tokenmill.server.jobs.request import ChatRequest, Options
from tokenmill.server.model import ServedModel
from tokenmill.text.dialect import Turn
from tokenmill.utils import checks
from tokenmill.utils.token_ids import packed

CONSTRAINT_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_TOKEN_COLLECTIONS = ("allowed_token_ids", "stop_token_ids", "logit_bias")

NewWriter = Callable[[SamplingParams], Writer]


def chat_job(model: ServedModel, request: ChatRequest, new_writer: NewWriter) -> Job:
    return job_of_turns(model, [chat_turn(model, request)], request.options, new_writer)


def job_of_turns(
    model: ServedModel, turns: Sequence[Turn], options: Options, new_writer: NewWriter
) -> Job:
    """The turns come from requests that differ only in their messages."""
    wire_names = {"prompt": options.wire_names.get("messages", "messages"), **_wire_names(options)}
    # Then any constraint is the tools' schemas.
    if turns[0].offer.choice in ("required", "named") or options.constraint is None:
        wire_names |= _blaming(options.wire_names.get("tools", "tools"))
    with renaming(wire_names):  # The messages decide only whether a thought may come first.
        kinds = {turn.reasoning: turn for turn in turns}
        params = {kind: _sampling_params(model, options, turn) for kind, turn in kinds.items()}
    options = model.with_adapter(options)
    submissions = [_submission(turn.prompt, params[turn.reasoning], options) for turn in turns]
    writer = new_writer(submissions[0].params)
    return Job(
        model=model, submissions=submissions, writer=writer, turns=turns, wire_names=wire_names
    )


def completion_job(
    model: ServedModel, prompts: Sequence[str | list[int]], options: Options, writer: Writer
) -> Job:
    wire_names = _wire_names(options)
    with renaming(wire_names):
        params = _sampling_params(model, options, None)
    options = model.with_adapter(options)
    submissions = [_submission(prompt, params, options) for prompt in prompts]
    return Job(model=model, submissions=submissions, writer=writer, wire_names=wire_names)


def check_template(model: ServedModel, template: str | None) -> None:
    if template is not None and not model.settings.trust_request_chat_template:
        raise VLLMValidationError(
            "A request may bring a chat_template only if the server was started with "
            "--trust-request-chat-template.",
            parameter="chat_template",
        )


def chat_turn(model: ServedModel, request: ChatRequest) -> Turn:
    """Renders the prompt."""
    settings, constraint = model.settings, request.options.constraint
    check_template(model, request.chat_template)
    template_kwargs = dict(settings.default_chat_template_kwargs)
    if effort := request.reasoning_effort:
        template_kwargs |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    hides_tools = request.tool_choice == "none" and settings.exclude_tools_when_tool_choice_none
    add_generation_prompt = request.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not request.continue_final_message
    with renaming(_wire_names(request.options)):
        return model.dialect.prepare(
            request.messages,
            tools=None if hides_tools else request.tools or None,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            constraint=constraint.options if constraint else None,
            chat_template=request.chat_template,
            documents=request.documents,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=request.continue_final_message,
            template_kwargs=template_kwargs | (request.template_kwargs or {}),
        )


def salted(prompt: str | list[int], cache_salt: str | None) -> TextPrompt | TokensPrompt:
    if isinstance(prompt, str):
        return TextPrompt(prompt=prompt, cache_salt=cache_salt)
    ids = cast(list[int], packed(prompt))  # The engine takes any sequence.
    return TokensPrompt(prompt_token_ids=ids, cache_salt=cache_salt)


def _submission(prompt: str | list[int], params: SamplingParams, options: Options) -> Submission:
    return Submission(
        salted(prompt, options.cache_salt),
        params,
        options,
        options.generates_nothing,
    )


def _sampling_params(model: ServedModel, options: Options, turn: Turn | None) -> SamplingParams:
    """With no `max_tokens` from the request or the model, a reply may fill the context."""
    config = model.llm.model_config
    given = {name: value for name, value in options.sampling.items() if value is not None}
    if given.get("max_tokens", 0) > config.max_model_len and not options.max_tokens_is_ceiling:
        expected = f"at most the model's context of {config.max_model_len} tokens"
        checks.refuse("max_tokens", expected, given["max_tokens"])
    for name in _TOKEN_COLLECTIONS:  # Checking a million entries one by one would take seconds.
        if (size := len(given.get(name, ()))) > config.vocab_size:
            checks.refuse(name, f"at most {config.vocab_size} entries long", size)
    chosen: dict[str, Any] = {"max_tokens": None, **config.default_sampling, **given}
    if options.generates_nothing:
        chosen["max_tokens"] = 1  # SamplingParams refuses 0, and the engine does not read this.
    constraint = options.constraint.options if options.constraint else None
    if turn is not None:
        constraint = turn.constraint
        if turn.keep_special_tokens:
            chosen["skip_special_tokens"] = False
    kind = RequestOutputKind.DELTA if options.is_streamed else RequestOutputKind.FINAL_ONLY
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(**constraint) if constraint else None,
        output_kind=kind,
        flat_logprobs=True,
        **chosen,
    )


def _wire_names(options: Options) -> dict[str, str]:
    constraint = options.constraint
    return options.wire_names | (_blaming(constraint.wire_name) if constraint else {})


def _blaming(wire_name: str) -> dict[str, str]:
    """For errors of the grammar compiler, which names the kind of constraint."""
    return dict.fromkeys(("structured_outputs", *CONSTRAINT_KINDS), wire_name)
