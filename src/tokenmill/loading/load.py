"""From options to a model that is ready to run."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.checkpoint.layout import GENERATION_CONFIG
from tokenmill.checkpoint.sentence_transformers import MODULES
from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs, PoolerConfig
from tokenmill.engine.cache.tier import BlockStore
from tokenmill.engine.drafts.model import DraftModel
from tokenmill.engine.step import Runner, pool_width
from tokenmill.exceptions import ModelLoadError, UnsupportedError
from tokenmill.loading import environment
from tokenmill.loading.adapters import Adapters
from tokenmill.loading.defaults import GenerationDefaults, GenerationRules, generation_defaults
from tokenmill.loading.drafting import drafter_bytes, load_drafter
from tokenmill.loading.fingerprint import cache_fingerprint, fingerprint
from tokenmill.loading.progress import LoadProgress
from tokenmill.models import Model, open_model
from tokenmill.models.builder import AttentionScope
from tokenmill.models.pooling.pooler import Pooler, PoolingOptions
from tokenmill.runner import fit
from tokenmill.runner.disk import DiskStore
from tokenmill.runner.load import RunnerOptions, load_runner
from tokenmill.runner.sharing import MemoryNeed
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_WEIGHT_FORMATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}  # By dtype.
_LONGEST_TEXT = 32768  # By default, for a model that must take a text in one step.
_DEEDS = {
    "generate": "generate text",
    "embed": "embed texts",
    "token_embed": "embed tokens",
    "classify": "classify texts",
}


@dataclass(frozen=True)
class ModelConfig:
    model: str
    max_model_len: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    default_sampling: dict[str, Any]  # By field of SamplingParams.
    pooling: Pooler | None = None  # None if the model generates.
    rules: GenerationRules = field(default_factory=GenerationRules)

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return ("generate",) if self.pooling is None else self.pooling.tasks

    def require_task(self, task: str) -> None:
        if task not in self.supported_tasks:
            raise self.wrong_kind(_DEEDS[task])

    def wrong_kind(self, deed: str) -> UnsupportedError:
        if self.pooling is None:
            kind = "generates text. To pool its hidden states, load it with runner='pooling'"
        elif self.pooling.labels:
            count = len(self.pooling.labels)
            kind = "is a reranker" if count == 1 else f"is a classifier with {count} labels"
        else:
            kind = "embeds texts" if "embed" in self.pooling.tasks else "embeds tokens"
        return UnsupportedError(f"This model cannot {deed}: it {kind}.", parameter="model")


@dataclass(frozen=True)
class EngineInfo:
    target: str  # The instruction set of the kernels.
    threads: int
    weight_format: str
    weight_bytes: int
    block_size: int
    num_blocks: int
    block_bytes: int
    fingerprint: str  # Engines with equal fingerprints give equal answers, bit for bit.
    weight_digest: str = ""  # Of every number that the kernels were given.

    @property
    def kv_capacity_tokens(self) -> int:
        return self.num_blocks * self.block_size


@dataclass(frozen=True)
class LoadedModel:
    """Serves one engine at a time, since the runner holds the KV cache."""

    runner: Runner
    tokenizer: Tokenizer | None  # Both None with `skip_tokenizer_init`.
    grammars: GrammarCompiler | None
    config: ModelConfig
    info: EngineInfo
    close: Callable[[], None]  # Frees the weights, the cache and the threads now.
    adapters: Adapters
    draft_model: DraftModel | None = None
    store: BlockStore | None = None
    given_template: str | None = None  # The chat template, if it is the user's and not the model's.


def load_model(args: EngineArgs) -> LoadedModel:
    if ignored := args.ignored_options():
        logger.warning("Ignoring options that have no effect here: %s.", ", ".join(ignored))
    if unapplied := args.unapplied_options():
        raise UnsupportedError(
            f"{', '.join(unapplied)} is not supported. A constraint holds after the model's "
            "thought in a server's chat, or with StructuredOutputsParams(reasoning=...), and "
            "otherwise from the first token.",
            parameter="structured_outputs_config",
        )
    environment.bind_to_cores()
    source = model_source(args)
    model = _open_model(args, source)
    source.require_cached(MODULES if model.head else GENERATION_CONFIG)
    defaults = generation_defaults(args, source, model)
    options = _runner_options(args, model)
    tokenizer_source = _tokenizer_source(args, source)
    build_tokenizer = None if args.skip_tokenizer_init else tokenizer_source.tokenizer_loader()

    with ThreadPoolExecutor(1, "tokenmill-tokenizer") as pool:  # Packing releases the GIL.
        loading = pool.submit(_tokenizer, build_tokenizer, args.chat_template, model)

        def vocab_size() -> int:
            tokenizer = loading.result()
            return model.vocab_size if tokenizer is None else min(model.vocab_size, len(tokenizer))

        program = model.record(options.max_model_len)
        with LoadProgress(args.use_tqdm_on_load) as progress:
            runner = load_runner(program, vocab_size, options, progress.update)
    if runner.max_model_len < options.max_model_len:
        logger.warning(
            "The context is %d tokens, since the model's own %d do not fit in the KV cache.",
            runner.max_model_len,
            options.max_model_len,
        )
    if args.dtype != "auto" and runner.weight_format != _WEIGHT_FORMATS[args.dtype]:
        logger.warning(
            "With dtype %s, this model's weights run as %s.", args.dtype, runner.weight_format
        )

    tokenizer = loading.result()
    eos_ids = _eos_token_ids(defaults, tokenizer, runner.vocab_size)
    identity = model.identity()
    name, draft_model, store = fingerprint(args, identity, runner, tokenizer, defaults), None, None
    with contextlib.ExitStack() as held:
        held.callback(runner.close)
        source.check_unchanged()
        tokenizer_source.check_unchanged()
        if args.draft_model and not model.head:
            draft_model = load_drafter(args, options, runner, tokenizer, held)
        if args.kv_cache_dir and runner.cache_groups:
            limit = int(args.kv_cache_dir_bytes)
            store = DiskStore(args.kv_cache_dir, limit, cache_fingerprint(runner), runner.view)
            held.callback(store.flush)
        close = held.pop_all().close
    return LoadedModel(
        runner=runner,
        tokenizer=tokenizer,
        grammars=None
        if tokenizer is None or model.head
        else GrammarCompiler(tokenizer, runner.vocab_size, eos_ids),
        config=ModelConfig(
            args.model,
            runner.max_model_len,
            runner.vocab_size,
            eos_ids,
            defaults.sampling,
            model.head.pooler if model.head else None,
            defaults.rules,
        ),
        info=EngineInfo(
            target=runner.target,
            threads=runner.threads,
            weight_format=runner.weight_format,
            weight_bytes=runner.weight_bytes,
            block_size=runner.block_size,
            num_blocks=runner.num_blocks // pool_width(runner.cache_groups),
            block_bytes=runner.block_bytes * pool_width(runner.cache_groups),
            fingerprint=name,
            weight_digest=runner.weight_digest,
        ),
        close=close,
        draft_model=draft_model,
        store=store,
        given_template=tokenizer.get_chat_template() if tokenizer and args.chat_template else None,
        adapters=Adapters(args, runner),
    )


def memory_need(args: EngineArgs) -> MemoryNeed:
    """Fetches the model, but reads none of its matrices."""
    model = _open_model(args, model_source(args))
    options = _runner_options(args, model)
    # The variable is for all the models of a process together.
    own_bytes = int(args.kv_cache_memory_bytes or 0) or None
    options = replace(options, kv_cache_memory_bytes=own_bytes)
    need = fit.memory_need(model.record(options.max_model_len), options)
    if args.draft_model and not model.head:
        return need._replace(weights=need.weights + drafter_bytes(args, options))
    return need


def _open_model(args: EngineArgs, source: ModelSource) -> Model:
    """What cannot run or cannot fit is refused before its weights are downloaded."""
    pooling = _pooling_options(args)

    def check(headers: ModelSource, gguf_sizes: dict[str, int]) -> None:
        model = open_model(headers, args.hf_overrides, pooling)
        if headers.gguf():  # For safetensors, the load itself does this before the download.
            generation_defaults(args, headers, model)
        options = _runner_options(args, model)
        fit.fit(model.record(options.max_model_len), options, gguf_sizes)

    source.preview(check, fit.safetensors_that_fit())
    return open_model(source, args.hf_overrides, pooling)


def _pooling_options(args: EngineArgs) -> PoolingOptions:
    given = PoolerConfig.of(args.pooler_config or {})
    task = given.task or ("token_embed" if given.pooling_type == "ALL" else None)
    return PoolingOptions(
        pools=None if args.runner == "auto" else args.runner == "pooling",
        task=task or (args.convert if args.convert in ("embed", "classify") else None),
        pooling_type=given.seq_pooling_type,
        use_activation=given.use_activation,
        dimensions=given.dimensions,
        logit_mean=given.logit_mean,
        logit_sigma=given.logit_sigma,
    )


def model_source(args: EngineArgs) -> ModelSource:
    return ModelSource(
        args.model,
        args.revision,
        args.download_dir,
        args.hf_token,
        prefer="gguf" if "gguf" in (args.load_format, args.quantization) else "safetensors",
        config_from=_settings_source(args, args.hf_config_path) if args.hf_config_path else None,
    )


def _settings_source(args: EngineArgs, name: str, revision: str | None = None) -> ModelSource:
    return ModelSource(name, revision, args.download_dir, args.hf_token, prefer="settings")


def _tokenizer_source(args: EngineArgs, source: ModelSource) -> ModelSource:
    if args.tokenizer in (None, args.model) and args.tokenizer_revision is None:
        return source
    return _settings_source(args, args.tokenizer or args.model, args.tokenizer_revision)


def _tokenizer(
    build: Callable[[], Tokenizer] | None, template: str | None, model: Model
) -> Tokenizer | None:
    if build is None:
        return None
    tokenizer = build()
    if model.head and model.head.modules.lower_case:
        tokenizer.use_lower_case()
    if template is not None:
        tokenizer.use_chat_template(template)
    return tokenizer


def _runner_options(args: EngineArgs, model: Model) -> RunnerOptions:
    usual, head = model.max_positions, model.head
    if head:
        usual = min(
            usual,
            head.modules.max_length or usual,
            usual if head.scope is AttentionScope.CACHED else _LONGEST_TEXT,
        )
    max_model_len = int(args.max_model_len or usual)
    if max_model_len > model.max_positions:
        raise ModelLoadError(
            f"max_model_len is {max_model_len}, but {args.model} was made for at most "
            f"{model.max_positions} tokens."
        )
    return RunnerOptions(
        max_model_len=max_model_len,
        shrink_context=args.max_model_len is None,
        max_rows=args.max_num_batched_tokens,
        max_num_seqs=args.max_num_seqs,
        threads=args.threads,
        # Most pooling models are stored in float32, which would halve their speed for nothing.
        dtype="half" if head and args.dtype == "auto" else args.dtype,
        quantization=None if args.quantization == "gguf" else args.quantization,
        kv_cache_memory_bytes=int(args.kv_cache_memory_bytes or 0) or environment.kv_cache_bytes(),
        num_blocks=args.num_gpu_blocks_override,
        memory_share=args.gpu_memory_utilization,
    )


def _eos_token_ids(
    defaults: GenerationDefaults, tokenizer: Tokenizer | None, vocab_size: int
) -> tuple[int, ...]:
    """The tokenizer's comes first, since it is the one reported with no `stop_reason`."""
    ids = (None if tokenizer is None else tokenizer.eos_token_id, *defaults.eos_token_ids)
    return tuple(dict.fromkeys(id_ for id_ in ids if id_ is not None and id_ < vocab_size))
