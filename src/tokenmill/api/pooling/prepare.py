"""Turns submissions to a pooling model into requests that cannot make a step fail."""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager

from tokenmill.api.arguments import one_each
from tokenmill.api.budget import TOKEN_BYTES
from tokenmill.api.failures import naming_prompt, naming_query
from tokenmill.api.pooling.collector import Finishing, PoolingCollector
from tokenmill.api.pooling.texts import Limited, Pair, TextReader, TokenizedText
from tokenmill.api.prepare import RequestOptions
from tokenmill.api.prompts import Tokenization, checked_prompt
from tokenmill.config import EngineArgs
from tokenmill.engine.request import PreparedRequest
from tokenmill.exceptions import UnsupportedError, VLLMValidationError
from tokenmill.loading import LoadedModel
from tokenmill.models.pooling.pooler import Pooler
from tokenmill.pooling_params import PoolingParams, merged_use_activation
from tokenmill.utils import checks
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.token_ids import packed

_FLOAT_BYTES = 4


@dataclasses.dataclass(frozen=True, slots=True)
class PoolingSubmission:
    prompt: object
    params: PoolingParams
    options: RequestOptions


def own_params(given: object, task: str | None = None) -> PoolingParams:
    """A checked copy, for this task if one is named."""
    if not isinstance(given, PoolingParams | None):
        checks.refuse("pooling_params", "a PoolingParams", given)
    params = dataclasses.replace(given or PoolingParams())
    if task is not None and params.task not in (None, task):
        checks.refuse("task", f"{task!r} or left out in this call", params.task)
    extra = params.extra_kwargs and dict(params.extra_kwargs)
    return dataclasses.replace(params, task=task or params.task, extra_kwargs=extra)


def pooling_submissions(
    prompts: Sequence[object], params: object, task: str | None, options: Sequence[RequestOptions]
) -> list[PoolingSubmission]:
    """With checked copies of the params. Prompts that shared theirs still do."""
    each = one_each("pooling_params", params, len(prompts))
    distinct = {id(one): one for one in each}
    copies = {key: own_params(one, task) for key, one in distinct.items()}
    return list(map(PoolingSubmission, prompts, [copies[id(one)] for one in each], options))


def prepare_pooling(
    args: EngineArgs,
    model: LoadedModel,
    submissions: Sequence[PoolingSubmission],
    arrival_time: float,
    *,
    as_one: bool = False,
) -> list[PoolingCollector]:
    """All or none, on any thread. With `as_one`, together they stay within `max_request_bytes`."""
    shared: dict[tuple[int, int, str | None], tuple[Finishing, TextReader]] = {}
    collectors, num_bytes, find_adapter = [], 0, model.adapters.finder()
    for index, submission in enumerate(submissions):
        check_cancelled()
        params, options = submission.params, submission.options
        role = submission.prompt.role if isinstance(submission.prompt, Limited) else None
        if (key := (id(params), id(options.tokenization), role)) not in shared:
            shared[key] = _settle(model, params, options.tokenization, role)
        finishing, reader = shared[key]
        with _naming(submission.prompt, index, len(submissions) > 1):
            _check_takes_prompt(submission)
            text = reader.read(submission.prompt)
            lora = find_adapter(options.lora)
        positions = _pooled_positions(finishing, text)
        num_bytes = num_bytes * as_one + len(text.token_ids) * TOKEN_BYTES
        num_bytes += len(positions) * finishing.pooler.size * _FLOAT_BYTES
        if num_bytes > (limit := int(args.max_request_bytes)):
            raise VLLMValidationError(
                f"The tokens and vectors of this request take more than max_request_bytes "
                f"({limit:,}). Send fewer texts at once.",
                parameter="prompt",
            )
        prepared = PreparedRequest(
            label=options.label,
            prompt_token_ids=packed(text.token_ids),
            max_tokens=0,
            arrival_time=arrival_time,
            priority=options.priority if args.scheduling_policy == "priority" else 0,
            cache_salt=text.cache_salt,
            reads_cache=not params.skip_reading_prefix_cache,
            adapter=lora.adapter if lora else None,
            pooled_positions=positions,
            pair_start=text.pair_start,
        )
        collectors.append(PoolingCollector(prepared, finishing, text.prompt_length))
    return collectors


def _naming(prompt: object, index: int, among_many: bool) -> AbstractContextManager[None]:
    if isinstance(prompt, Limited) and prompt.role == "query":
        return naming_query(prompt.index)
    return naming_prompt(index, among_many)


def _settle(
    model: LoadedModel, params: PoolingParams, tokenization: Tokenization, role: str | None
) -> tuple[Finishing, TextReader]:
    config = model.config
    task = params.task or ("embed" if config.pooling is None else config.pooling.tasks[0])
    config.require_task(task)
    pooler = config.pooling
    assert pooler is not None
    dimensions = params.dimensions or pooler.dimensions
    if dimensions is not None and (fault := pooler.dimensions_fault(dimensions)):
        checks.refuse("dimensions", fault, dimensions)
    use_activation = merged_use_activation(params)
    # Whoever asks for normalising gets a unit vector, so the cut then comes first.
    truncate_dim = None if dimensions else pooler.truncate_dim
    if use_activation:
        dimensions, truncate_dim = dimensions or truncate_dim, None
    if use_activation is None:
        use_activation = pooler.use_activation
    if (length := params.truncate_prompt_tokens) is not None:
        if tokenization.truncate_prompt_tokens not in (None, length):
            checks.refuse("truncate_prompt_tokens", "the same in the call and its params", length)
        tokenization = dataclasses.replace(tokenization, truncate_prompt_tokens=length)
    reader = TextReader(model, tokenization, model_prompt(pooler, params, role), role)
    return Finishing(pooler, task, dimensions, use_activation, truncate_dim), reader


def model_prompt(pooler: Pooler, params: PoolingParams, role: str | None = None) -> str:
    """The one that the request names, but never for a document; else the model's choice."""
    name = None if role == "document" else (params.extra_kwargs or {}).get("prompt_name")
    if name is None:
        name = pooler.prompt_names_by_role[role] if role else pooler.default_prompt_name
    if name is None:
        return ""
    if name not in pooler.prompts:
        names = ", ".join(pooler.prompts) or "it has none"
        checks.refuse("prompt_name", f"the name of one of the model's prompts ({names})", name)
    leaves_out = pooler.prompts[name] and not pooler.pools_prompt
    if leaves_out and pooler.has_layers and pooler.pooling_type != "CLS":
        raise UnsupportedError(
            "This model leaves its prompts out of the pooling (include_prompt is false), which "
            "is not supported before a Dense or LayerNorm module.",
            parameter="prompt_name",
        )
    return pooler.prompts[name]


def _check_takes_prompt(submission: PoolingSubmission) -> None:
    prompt, name = submission.prompt, (submission.params.extra_kwargs or {}).get("prompt_name")
    if name is None or isinstance(prompt, Limited | Pair):
        return
    if checked_prompt(prompt)[1] is not None:
        checks.refuse("prompt_name", "left out for token ids, which are taken as they are", name)


def _pooled_positions(finishing: Finishing, text: TokenizedText) -> range:
    """Those whose vectors the engine hands over. The model pools a text only if they are one."""
    pooler, ids = finishing.pooler, text.token_ids
    if finishing.task == "token_embed":
        return range(len(ids))
    if pooler.pooling_type == "LAST":
        last = len(ids) - 1
        while last and ids[last] == pooler.pad_token_id:
            last -= 1
        return range(last, last + 1)
    if pooler.pooling_type == "CLS":
        return range(text.prompt_length, text.prompt_length + 1)
    return range(len(ids) if text.prompt_length else 1)
