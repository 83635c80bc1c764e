"""The fields that all the pooling routes read alike."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from tokenmill.exceptions import VLLMValidationError
from tokenmill.pooling_params import PoolingParams
from tokenmill.server.apis.fields import refuse_if_set
from tokenmill.server.apis.openai.replies import Usage
from tokenmill.server.apis.openai.writer import lazily
from tokenmill.server.apis.pooling.replies import Listing
from tokenmill.server.apis.pooling.requests import PoolingFields
from tokenmill.server.apis.serializing import serialize
from tokenmill.server.model import ServedModel
from tokenmill.utils import checks


def check_common(wire: PoolingFields) -> None:
    refuse_if_set(wire, {"instruction": "write it into the text, as the model's card shows"})
    if wire.padding not in (None, "do_not_pad"):
        checks.refuse("padding", "do_not_pad, since no text is ever padded", wire.padding)


def one_name_of(wire: PoolingFields, *names: str) -> str:
    """Which of a field's names the client used; the first if it used none."""
    given = [name for name in names if getattr(wire, name) is not None]
    for other in given[1:]:
        if getattr(wire, other) != getattr(wire, given[0]):
            message = f"{given[0]} and {other} are names of one field; give only one."
            raise VLLMValidationError(message, parameter=other)
    return given[0] if given else names[0]


def pooling_params(wire: PoolingFields, **others: Any) -> PoolingParams:
    name = one_name_of(wire, "use_activation", "activation", "softmax", "normalize", "normalized")
    return PoolingParams(use_activation=getattr(wire, name), **others)


def truncation(wire: PoolingFields) -> dict[str, Any]:
    """As `tokenization_kwargs`."""
    length, side = wire.truncate_prompt_tokens, wire.truncation_side
    if wire.truncation or wire.truncate not in (None, False, "NONE"):
        length = -1 if length is None else length
        side = side or ("left" if wire.truncate == "START" else None)
    return {"truncate_prompt_tokens": length, "truncation_side": side}


def listing(
    model: ServedModel, label: str, entries: Iterable[object], num_tokens: int
) -> Iterator[bytes]:
    """Each entry is made only when the client is ready for it."""
    usage, now = Usage(num_tokens, 0, num_tokens), int(time.time())
    return serialize(
        Listing(label, "list", now, model.name, model.fingerprint, lazily(entries), usage)
    )
