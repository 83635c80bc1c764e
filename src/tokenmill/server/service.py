"""One engine with its settings: all that a route needs to know."""

import functools
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.api.metrics import EngineMetrics
from tokenmill.exceptions import VLLMValidationError
from tokenmill.server.errors import ApiError
from tokenmill.server.settings import ServerSettings
from tokenmill.text.dialect import Dialect, Turn

_LARGE_BODY_THREADS = 2


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.created = int(time.time())
        names = llm.args.served_model_name or llm.args.model
        self.model_names = [names] if isinstance(names, str) else names  # The first is reported.
        self.metrics = EngineMetrics(llm, self.model_names[0])
        # A large body can take seconds, and a few would fill the pool that every request needs.
        self.large_body_pool = ThreadPoolExecutor(_LARGE_BODY_THREADS, "tokenmill-large-body")

    @functools.cached_property
    def _dialect(self) -> Dialect:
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

    def prepare_turn(
        self,
        messages: Sequence[Any],
        *,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Turn:
        """`Dialect.prepare` under the server's settings. An option of None is left out."""
        template_kwargs = {**self.settings.default_chat_template_kwargs, **(template_kwargs or {})}
        if chat_template is not None and not self.settings.trust_request_chat_template:
            raise VLLMValidationError(
                "A request may bring a chat_template only if the server was started with "
                "--trust-request-chat-template.",
                parameter="chat_template",
            )
        given = {name: value for name, value in options.items() if value is not None}
        given.setdefault("add_generation_prompt", not given.get("continue_final_message"))
        if given.get("tool_choice") == "none" and self.settings.exclude_tools_when_tool_choice_none:
            given.pop("tools", None)
        return self._dialect.prepare(
            messages, chat_template=chat_template, template_kwargs=template_kwargs, **given
        )
