"""One engine with its settings: all that a route needs to know."""

import functools
import time
from http import HTTPStatus

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.api.metrics import EngineMetrics
from tokenmill.server.errors import ApiError
from tokenmill.server.settings import ServerSettings
from tokenmill.text.dialect import Dialect


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.created = int(time.time())
        names = llm.args.served_model_name or llm.args.model
        self.model_names = [names] if isinstance(names, str) else names  # The first is reported.
        self.metrics = EngineMetrics(llm, self.model_names[0])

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
