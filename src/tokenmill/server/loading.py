"""From the options of each model to running engines."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.config import AsyncEngineArgs
from tokenmill.exceptions import TokenmillError
from tokenmill.loading import environment
from tokenmill.loading.load import memory_need
from tokenmill.runner.runtime import memory_budget
from tokenmill.runner.sharing import cache_room, divide_caches
from tokenmill.server.model import ServedModel
from tokenmill.server.settings import ServerSettings

logger = logging.getLogger(__name__)


class ModelOptions(NamedTuple):
    args: AsyncEngineArgs
    settings: ServerSettings


def load_models(options: Sequence[ModelOptions], log_prefix: str = "") -> list[ServedModel]:
    """Starts all of them or none."""
    models: list[ServedModel] = []
    is_one_of_several = len(options) > 1
    with contextlib.ExitStack() as loaded:
        for args, settings in _sharing_memory(options) if is_one_of_several else options:
            with naming_model(args, is_one_of_several):
                llm = AsyncLLM.from_engine_args(args)
            loaded.callback(llm.shutdown)
            name = f"{args.model_name}. " if is_one_of_several else ""
            logger.info("%s%s%s", log_prefix, name, _describe(llm))
            models.append(ServedModel(llm, settings))
        loaded.pop_all()
    return models


def _sharing_memory(options: Sequence[ModelOptions]) -> list[ModelOptions]:
    """Sizes every cache before any weight is read, which also finds a model that is missing."""
    needs = []
    for args, _ in options:
        with naming_model(args, is_one_of_several=True):
            needs.append(memory_need(args))
    budget = memory_budget()
    usable = int(budget.available * options[0].args.gpu_memory_utilization) - budget.promised
    room = cache_room(needs, usable)
    shares = divide_caches(needs, min(room, environment.kv_cache_bytes() or room))
    return [
        model._replace(args=dataclasses.replace(model.args, kv_cache_memory_bytes=share or None))
        for model, share in zip(options, shares, strict=True)
    ]


@contextlib.contextmanager
def naming_model(args: AsyncEngineArgs, is_one_of_several: bool) -> Iterator[None]:
    try:
        yield
    except TokenmillError as error:
        if is_one_of_several:
            error.args = (f"{args.model_name}: {error}",)
        raise


def _describe(llm: AsyncLLM) -> str:
    info, context = llm.info, llm.model_config.max_model_len
    capacity = max(info.kv_capacity_tokens, context)  # With windows, a long context takes less.
    cache = f"KV cache: up to {capacity:,} tokens. " if info.num_blocks else ""
    return (
        f"Kernels: {info.target} on {info.threads} threads. "
        f"Weights: {info.weight_bytes / 2**20:,.0f} MiB of {info.weight_format}. "
        f"{cache}Context: {context:,}."
    )
