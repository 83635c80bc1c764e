"""GET /v1/models."""

from typing import Literal

from msgspec import Struct

from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.http.endpoint import Content, PlainEndpoint
from tokenmill.server.service import Service


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenmill"
    root: str
    parent: None = None
    max_model_len: int
    permission: tuple[()] = ()


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


async def _models(service: Service) -> Content:
    llm = service.llm
    cards = [
        ModelCard(
            id=name,
            created=service.created,
            root=llm.args.model,
            max_model_len=llm.model_config.max_model_len,
        )
        for name in service.model_names
    ]
    return Content.of(ModelList(data=cards))


MODELS = PlainEndpoint(
    path="/v1/models",
    summary="List the names that the model answers to",
    handler=_models,
    gives=ModelList,
    errors=OPENAI_ERRORS,
)
