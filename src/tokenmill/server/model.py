"""One of a server's models: all that a route needs to know once a request has picked it."""

import functools
import hashlib
import json

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.server.settings import ANSWER_SETTINGS, ServerSettings
from tokenmill.text.dialect import Dialect


class ServedModel:
    """`settings` are the server's, but for the `MODEL_SETTINGS` that this model has to itself."""

    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.names = llm.args.model_names
        self.name = self.names[0]  # The one that is reported.
        self.fingerprint = _fingerprint(llm.info.fingerprint, settings)

    @functools.cached_property
    def dialect(self) -> Dialect:
        """Made on first use, because an engine may have no tokenizer."""
        parsers = (self.settings.tool_call_parser, self.settings.reasoning_parser)
        return Dialect(self.llm.get_tokenizer(), *parsers)

    def count_open_requests(self) -> int:
        """Those in the engine, and those that are still being rendered, tokenised or compiled."""
        return self.llm.ledger().requests + self.llm.workers.num_preparing


def _fingerprint(of_engine: str, settings: ServerSettings) -> str:
    """The engine's, with a suffix if the server changes its answers."""
    changed = {name: value for name in ANSWER_SETTINGS if (value := getattr(settings, name))}
    if not changed:
        return of_engine
    text = json.dumps(changed, sort_keys=True, default=repr)
    return f"{of_engine}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
