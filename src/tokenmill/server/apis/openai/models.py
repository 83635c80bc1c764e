"""GET /v1/models, and one of its entries."""

from typing import Literal

from msgspec import Struct

from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.http.endpoint import Content, ItemEndpoint, PlainEndpoint, RequestHead
from tokenmill.server.model import Kind
from tokenmill.server.service import Service


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenmill"
    root: str
    parent: str | None = None  # An adapter's model.
    max_model_len: int
    kind: Kind
    permission: tuple[()] = ()


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


def _card(service: Service, name: str) -> ModelCard:
    model = service.find(name)
    return ModelCard(
        id=name,
        created=service.created,
        root=model.lora.request.lora_path if model.lora else model.llm.args.model,
        parent=model.lora.request.base_model_name if model.lora else None,
        max_model_len=model.llm.model_config.max_model_len,
        kind=model.kind,
    )


async def _models(service: Service) -> Content:
    return Content.of(ModelList(data=[_card(service, name) for name in service.by_name]))


async def _model(service: Service, head: RequestHead) -> Content:
    name = head.path_params["model"]
    if not name:  # This is the list's path with a slash after it.
        return await _models(service)
    return Content.of(_card(service, name))


MODELS = PlainEndpoint(
    path="/v1/models",
    summary="List the names that the models answer to",
    handler=_models,
    gives=ModelList,
    errors=OPENAI_ERRORS,
)
MODEL = ItemEndpoint(
    path="/v1/models/{model:path}",  # A name on the Hub has a slash in it.
    summary="Describe a model under one of its names",
    handler=_model,
    gives=ModelCard,
    errors=OPENAI_ERRORS,
)
