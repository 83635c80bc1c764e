"""A GGUF file's end tokens and sampling defaults, as generation_config.json would give them."""

import logging
from typing import Any

from tokenmill.checkpoint.gguf.container import GGUFFile
from tokenmill.checkpoint.gguf.header import malformed_error
from tokenmill.text.tokenizer.gguf_vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_PREFIX = "general.sampling."
_SAMPLING_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config(file: GGUFFile) -> dict[str, Any]:
    try:
        config: dict[str, Any] = {"eos_token_id": Vocabulary.of(file.metadata).end_token_ids()}
    except ValueError as error:
        raise malformed_error(file.path, f"in its tokenizer, {error}") from error
    for key, value in file.metadata.items():
        if not key.startswith(_PREFIX):
            continue
        if field := _SAMPLING_FIELDS.get(key.removeprefix(_PREFIX)):
            config[field] = value
        else:
            logger.warning("Ignoring %.80r in %s: there is no such setting here.", key, file.path)
    return config
