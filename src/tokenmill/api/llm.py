"""Batches of prompts in, whole answers out."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from tokenmill.api.arguments import as_prompts, one_each, refuse_lora
from tokenmill.api.llm_engine import LLMEngine
from tokenmill.api.loading import LoadedModel
from tokenmill.api.prepare import Submission
from tokenmill.api.progress import Progress
from tokenmill.api.prompts import Tokenization
from tokenmill.config import EngineArgs
from tokenmill.engine.records import Ledger
from tokenmill.exceptions import UnsupportedError
from tokenmill.inputs import PromptType
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams
from tokenmill.text.tokenizer.tokenizer import Tokenizer
from tokenmill.utils import checks
from tokenmill.v1.metrics.reader import Metric, read_metrics

if TYPE_CHECKING:
    from tokenmill.api.metrics import EngineMetrics

_Params = SamplingParams | Sequence[SamplingParams] | None
_Message = Mapping[str, Any]


class LLM:
    """Runs on the caller's thread. Calls from several threads take turns."""

    def __init__(self, model: str, **options: Any) -> None:
        """The options are the fields of `EngineArgs`."""
        if options.get("disable_log_stats") is None:
            options["disable_log_stats"] = True
        self._start(EngineArgs(model, **options), None)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, model: LoadedModel | None = None) -> Self:
        llm = cls.__new__(cls)
        llm._start(engine_args, model)
        return llm

    def _start(self, args: EngineArgs, model: LoadedModel | None) -> None:
        self.llm_engine = LLMEngine(args, model)
        self.model_config = self.llm_engine.model_config
        self._request_ids = itertools.count()
        self._lock = threading.RLock()
        self._metrics: EngineMetrics | None = None
        if not args.disable_log_stats:
            from tokenmill.api import metrics

            self._metrics = metrics.EngineMetrics(self.llm_engine, args.model_name)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output per prompt, in their order. Every prompt is checked before any is run."""
        refuse_lora(lora_request)
        batch = as_prompts(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = one_each("sampling_params", sampling_params, len(batch))
        priorities = one_each("priority", 0 if priority is None else priority, len(batch))
        labels = [str(next(self._request_ids)) for _ in batch]
        tokenization = itertools.repeat(Tokenization.of(tokenization_kwargs))
        submissions = list(map(Submission, batch, params, labels, priorities, tokenization))
        with self._turn(), contextlib.closing(Progress(use_tqdm, len(batch))) as progress:
            return self.llm_engine.run_all(submissions, progress.advance)

    def chat(
        self,
        messages: Sequence[_Message] | Sequence[Sequence[_Message]],
        sampling_params: _Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. The content format is always inferred."""
        from tokenmill.text.chat.render import render_chat

        given: list[Any] = checks.items("messages", messages)
        is_batch = bool(given) and isinstance(given[0], list | tuple)
        prompts = [
            render_chat(
                self.get_tokenizer(),
                conversation,
                chat_template=chat_template,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_kwargs=chat_template_kwargs,
            )
            for conversation in (given if is_batch else [given])
        ]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            tokenization_kwargs={"add_special_tokens": False, **(tokenization_kwargs or {})},
        )

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.llm_engine.get_default_sampling_params()

    def reset_prefix_cache(self) -> bool:
        with self._turn():
            return self.llm_engine.reset_prefix_cache()

    def ledger(self) -> Ledger:
        return self.llm_engine.ledger()

    def get_metrics(self) -> list[Metric]:
        if self._metrics is None:
            checks.refuse("disable_log_stats", "False for get_metrics() to work", True)
        return read_metrics(self._metrics.registry)

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """After a fork, the lock may be held for good by a thread that did not come along."""
        self.llm_engine.refuse_after_fork()
        return self._lock

    def embed(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError("Embeddings are not supported: tokenmill generates text.")

    def beam_search(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError("Beam search is not supported. Sample n choices instead.")
