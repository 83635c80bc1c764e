"""From the options of each model to running engines."""

import contextlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.config import AsyncEngineArgs
from tokenmill.loading.catalog import Entry
from tokenmill.loading.load import load
from tokenmill.loading.plan import Plan, naming_model, plan_together
from tokenmill.server.model import ServedModel
from tokenmill.server.settings import ServerSettings

logger = logging.getLogger(__name__)


class ModelOptions(NamedTuple):
    args: AsyncEngineArgs
    settings: ServerSettings
    keep_alive: float | None = None  # Seconds for which it may be idle. None: it stays loaded.
    entry: Entry | None = None  # If its name is one in Ollama's store.


def load_models(
    options: Sequence[ModelOptions], log_prefix: str = "", plans: Sequence[Plan] | None = None
) -> list[ServedModel]:
    """Starts all of them or none."""
    models: list[ServedModel] = []
    is_one_of_several = len(options) > 1
    plans = plans or plan_together([each.args for each in options])
    with contextlib.ExitStack() as loaded:
        for plan, (args, settings, _, entry) in zip(plans, options, strict=True):
            with naming_model(args, is_one_of_several):
                model = loaded.enter_context(contextlib.closing(load(plan)))
                llm = AsyncLLM(plan.args, model)
            loaded.callback(llm.shutdown)
            name = f"{args.model_name}. " if is_one_of_several else ""
            logger.info("%s%s%s", log_prefix, name, _describe(llm))
            models.append(ServedModel(llm, settings, entry, model.close))
        loaded.pop_all()
    return models


def _describe(llm: AsyncLLM) -> str:
    info, context = llm.info, llm.model_config.max_model_len
    capacity = max(info.kv_capacity_tokens, context)  # With windows, a long context takes less.
    cache = f"KV cache: up to {capacity:,} tokens. " if info.num_blocks else ""
    head = ", with a drafting head" if info.has_draft_head else ""
    return (
        f"Kernels: {info.target} on {info.threads} threads. "
        f"Weights: {info.weight_bytes / 2**20:,.0f} MiB of {info.weight_format}{head}. "
        f"{cache}Context: {context:,}."
    )
