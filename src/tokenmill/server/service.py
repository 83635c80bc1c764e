"""A server's models and what they share, and which model a request is for."""

import time
from collections.abc import Iterable, Sequence
from http import HTTPStatus

from tokenmill.api.metrics import EngineMetrics
from tokenmill.exceptions import TokenmillError
from tokenmill.server.errors import ApiError
from tokenmill.server.metrics import MergedMetrics
from tokenmill.server.model import ServedModel
from tokenmill.server.settings import ServerSettings
from tokenmill.server.store import ResponseStore, StoreMetrics
from tokenmill.utils.unicode import excerpt


class Service:
    def __init__(self, models: Sequence[ServedModel], settings: ServerSettings) -> None:
        check_names(model.names for model in models)
        self.models = models  # One for each engine.
        self.by_name = {name: model for model in models for name in model.names}
        self.settings = settings
        self.created = int(time.time())
        # A body is decoded before its model is known, so that counts as the first model's work.
        self.workers = models[0].llm.workers
        self.responses = ResponseStore(
            settings.response_store_bytes, settings.response_store_seconds, settings.response_id_tag
        )
        self.metrics = MergedMetrics(
            *(EngineMetrics(model.llm, model.name).registry for model in models),
            StoreMetrics(self.responses, {"model_name": models[0].name, "engine": "0"}),
        )

    def find(self, name: str | None) -> ServedModel:
        """The model of that name, whatever its kind. Without a name, the first."""
        if model := self.by_name.get(name) if name else self.models[0]:
            return model
        raise ApiError(
            HTTPStatus.NOT_FOUND,
            f"The model `{excerpt(name or '', 256)}` does not exist. "
            f"This server has {_listed(self.models)}.",
            parameter="model",
        )

    def generator(self, name: str | None) -> ServedModel:
        """For a request that is answered with text."""
        return self.find(name)

    async def check_health(self) -> None:
        for model in self.models:
            await model.llm.check_health()

    def count_open_requests(self) -> int:
        return sum(model.count_open_requests() for model in self.models)


def check_names(names_of_models: Iterable[Sequence[str]]) -> None:
    taken: set[str] = set()
    for names in names_of_models:
        if shared := taken.intersection(names):
            raise TokenmillError(
                f"Two models are named {min(shared)}. Give one another served-model-name, under "
                "`models` in --config."
            )
        taken.update(names)


def _listed(models: Iterable[ServedModel]) -> str:
    return ", ".join(f"`{model.name}`" for model in models)
