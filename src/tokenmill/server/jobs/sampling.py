"""A request's sampling fields, completed from the model's defaults."""

from collections.abc import Mapping
from typing import Any

from tokenmill.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tokenmill.server.service import Service
from tokenmill.text.dialect import Turn
from tokenmill.utils import checks

_TOKEN_COLLECTIONS = ("allowed_token_ids", "stop_token_ids", "logit_bias")


def sampling_params(
    service: Service,
    fields: Mapping[str, Any],
    *,
    is_streamed: bool,
    constraint: Mapping[str, Any] | None = None,
    turn: Turn | None = None,
) -> SamplingParams:
    """A field of None takes the model's default; for `max_tokens`, else the rest of the context.

    A chat passes its `turn`, which holds the constraint and knows what its parser must see.
    """
    model = service.llm.model_config
    if (fields.get("max_tokens") or 0) > model.max_model_len:
        expected = f"at most the model's context of {model.max_model_len} tokens"
        checks.refuse("max_tokens", expected, fields["max_tokens"])
    for name in _TOKEN_COLLECTIONS:  # Checking a million entries one by one would take seconds.
        if (size := len(fields.get(name) or ())) > model.vocab_size:
            checks.refuse(name, f"at most {model.vocab_size} entries long", size)
    chosen: dict[str, Any] = {"max_tokens": None, **model.default_sampling}
    chosen |= {name: value for name, value in fields.items() if value is not None}
    if turn is not None:
        constraint = turn.constraint
        if turn.keep_special_tokens:
            chosen["skip_special_tokens"] = False
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(**constraint) if constraint else None,
        output_kind=RequestOutputKind.DELTA if is_streamed else RequestOutputKind.FINAL_ONLY,
        **chosen,
    )
