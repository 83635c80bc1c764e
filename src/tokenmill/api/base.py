"""What `LLMEngine` and `AsyncLLM` have in common: a loaded model, and an engine that runs it."""

import dataclasses
import os
import time

from tokenmill.api.prepare import Preparer
from tokenmill.api.prompts import require_tokenizer
from tokenmill.api.renderer import Renderer
from tokenmill.config import EngineArgs
from tokenmill.engine.engine import Engine
from tokenmill.engine.records import Ledger, Observer, Stats
from tokenmill.exceptions import EngineDeadError
from tokenmill.loading import LoadedModel
from tokenmill.loading.heads import drafting_head
from tokenmill.sampling_params import SamplingParams
from tokenmill.text.grammar.compiler import compute_masks
from tokenmill.text.tokenizer.tokenizer import Tokenizer


class EngineClient:
    def __init__(self, args: EngineArgs, model: LoadedModel, busy_step_seconds: float) -> None:
        self.args = args
        self.model_config = model.config
        self.info = model.info
        self.adapters = model.adapters
        self._model = model
        self._preparer = Preparer(args, model)
        self.images = self._preparer.images
        self.renderer = Renderer(self.images)
        self._pid = os.getpid()
        config = dataclasses.replace(
            model.engine_config,
            max_num_seqs=args.max_num_seqs,
            enable_prefix_caching=args.enable_prefix_caching,
            max_draft_tokens=args.max_draft_tokens,
            min_draft_match=args.min_draft_match,
            seed=args.seed,
            busy_step_seconds=busy_step_seconds,
        )
        if model.config.pooling is not None:  # Nobody decodes, but a short text waits for a step.
            config = dataclasses.replace(config, idle_step_seconds=busy_step_seconds)
        head = drafting_head(args, model.runner)
        self._engine = Engine(
            model.runner,
            config,
            time.monotonic,
            compute_masks,
            model.draft_model,
            model.store,
            head,
        )

    @property
    def preparer(self) -> Preparer:
        return self._preparer

    def get_tokenizer(self) -> Tokenizer:
        return require_tokenizer(self._model, "call")

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.model_config.default_sampling)

    def ledger(self) -> Ledger:
        """What requests hold now. All zero once every request has ended."""
        return self._engine.ledger()

    def stats(self) -> Stats:
        return self._engine.stats()

    def block_states(self) -> bytes:
        """0 (free), 1 (cached) or 2 (held) for each KV block used so far. The rest are free."""
        return self._engine.block_states()

    def add_observer(self, observer: Observer) -> None:
        self._engine.reporter.observers.append(observer)

    def refuse_after_fork(self) -> None:
        if os.getpid() != self._pid:
            raise EngineDeadError(
                "This engine was made before the process forked, and its threads did not come "
                "along. Make the engine in the process that uses it."
            )
