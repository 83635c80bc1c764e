"""One engine with its settings: all that a route needs to know."""

import functools
import hashlib
import json
import time
from http import HTTPStatus

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.api.metrics import EngineMetrics
from tokenmill.server.errors import ApiError
from tokenmill.server.settings import ServerSettings
from tokenmill.server.store import ResponseStore, StoreMetrics
from tokenmill.text.dialect import Dialect

# The settings that change a prompt, or how a reply is constrained and parsed.
_ANSWER_SETTINGS = (
    "default_chat_template_kwargs",
    "tool_call_parser",
    "reasoning_parser",
    "exclude_tools_when_tool_choice_none",
)


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.created = int(time.time())
        names = llm.args.served_model_name or llm.args.model
        self.model_names = [names] if isinstance(names, str) else names  # The first is reported.
        self.metrics = EngineMetrics(llm, self.model_names[0])
        self.fingerprint = _fingerprint(llm.info.fingerprint, settings)
        self.responses = ResponseStore(
            settings.response_store_bytes, settings.response_store_seconds, settings.response_id_tag
        )
        labels = {"model_name": self.model_names[0], "engine": "0"}
        self.metrics.registry.register(StoreMetrics(self.responses, labels))

    @functools.cached_property
    def dialect(self) -> Dialect:
        """Made on first use, because an engine may have no tokenizer."""
        parsers = (self.settings.tool_call_parser, self.settings.reasoning_parser)
        return Dialect(self.llm.get_tokenizer(), *parsers)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            raise ApiError(
                HTTPStatus.NOT_FOUND,
                f"The model `{name}` does not exist. This server has `{self.model_names[0]}`.",
                parameter="model",
            )


def count_open_requests(llm: AsyncLLM) -> int:
    """Those in the engine, and those that are still being rendered, tokenised or compiled."""
    return llm.ledger().requests + llm.workers.num_preparing


def _fingerprint(of_engine: str, settings: ServerSettings) -> str:
    """The engine's, with a suffix if the server changes its answers."""
    changed = {name: value for name in _ANSWER_SETTINGS if (value := getattr(settings, name))}
    if not changed:
        return of_engine
    text = json.dumps(changed, sort_keys=True, default=repr)
    return f"{of_engine}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
