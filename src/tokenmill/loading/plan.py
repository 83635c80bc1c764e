"""From options to a plan: all that can be known of a model before its weights are packed."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tokenmill.checkpoint.layout import GENERATION_CONFIG, MODULES
from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs, PoolerConfig
from tokenmill.engine.config import EngineConfig
from tokenmill.exceptions import ModelLoadError, TokenmillError, UnsupportedError
from tokenmill.loading import assistants, drafting, environment, fit, heads
from tokenmill.loading.budget import MemoryNeed, cache_room, divide_caches
from tokenmill.loading.defaults import GenerationDefaults, generation_defaults
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.model import ModelConfig
from tokenmill.loading.speech import refuse_token_rules, with_speech_settings
from tokenmill.loading.speech_memory import with_room_for_sound
from tokenmill.loading.vision_plan import VisionPlan, plan_vision
from tokenmill.models import Model, open_model
from tokenmill.models.builder import AttentionScope
from tokenmill.models.ops import Program
from tokenmill.models.pooling.pooler import PoolingOptions
from tokenmill.runner.packs.folder import PackFolder
from tokenmill.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PACK_DIR_BYTES = 32 * 2**30
_LONGEST_TEXT = 32768  # By default, for a model that must take a text in one step.


@dataclass(frozen=True, kw_only=True)
class Plan:
    args: EngineArgs
    source: ModelSource
    model: Model
    defaults: GenerationDefaults
    options: RunnerOptions
    program: Program
    tokenizer_source: ModelSource
    load_tokenizer: Callable[[], Tokenizer] | None  # None with `skip_tokenizer_init`.
    vision: VisionPlan | str  # Or why it cannot see.
    tower_bytes: int = 0  # Of a tower that loads with the model.
    engine_config: EngineConfig = field(default_factory=EngineConfig)  # For its bounds on media.
    draft: "Plan | None" = None
    # Its share of a budget's cache, where `options` has the one for it with an optional head.
    cache_bytes_alone: int | None = None
    # Made from the headers of weights that are still on the Hub. Its program has the right
    # shapes, but zeros for vectors.
    is_preview: bool = False

    @property
    def config(self) -> ModelConfig:
        """The load cuts the context to the cache, and the vocabulary to the tokenizer."""
        return ModelConfig(
            self.args.model,
            self.options.max_model_len,
            self.model.vocab_size,
            self.defaults.eos_token_ids,
            self.defaults.sampling,
            self.model.head.pooler if self.model.head else None,
            self.defaults.rules,
            transcribes=self.model.speech is not None,
        )

    @property
    def packs(self) -> PackFolder:
        limit = self.args.pack_dir_bytes
        return PackFolder(self.args.pack_dir, _PACK_DIR_BYTES if limit is None else int(limit))

    def memory_need(self) -> MemoryNeed:
        # VLLM_CPU_KVCACHE_SPACE is left out, since it is for all the models together.
        own = self.with_options(kv_cache_memory_bytes=self.args.kv_cache_memory_bytes)
        need = fit.memory_need(self.program, own.options)
        need = need._replace(weights=need.weights + self.tower_bytes)
        if self.draft is None:
            return need
        draft = self.draft.memory_need()
        return need._replace(weights=need.weights + draft.weights + draft.least_cache)

    def with_media_bounds(self, most: int) -> Self:
        """Each store of pictures, sounds or encodings takes at most this. That costs only time."""
        usual, args, options = self.engine_config, self.args, self.options
        config = replace(
            usual,
            encoding_cache_bytes=min(usual.encoding_cache_bytes, most),
            held_sound_bytes=min(usual.held_sound_bytes, most),
        )
        if isinstance(self.vision, VisionPlan):
            if args.mm_processor_cache_gb == EngineArgs.mm_processor_cache_gb:
                args = copy.copy(args)
                args.mm_processor_cache_gb = min(args.mm_processor_cache_gb, most / 2**30)
            options = replace(options, later_bytes=_later_bytes(args, self.vision, config))
        elif self.tower_bytes:
            options = replace(options, max_num_seqs=args.max_num_seqs)
            options, _ = with_room_for_sound(self.model, options, config)
        return replace(self, args=args, options=options, engine_config=config)

    @property
    def has_optional_head(self) -> bool:
        """Nobody asked for it, so it gets only the memory that the contexts leave."""
        return self.program.draft_head is not None and not self.args.asks_for_head

    def least(self) -> Self:
        """What must fit in memory."""
        return self.without_head() if self.has_optional_head else self

    def without_head(self) -> Self:
        alone = replace(self, program=replace(self.program, draft_head=None))
        size = self.cache_bytes_alone
        return alone.with_options(kv_cache_memory_bytes=size) if size else alone

    def with_options(self, **changes: object) -> Self:
        return replace(self, options=replace(self.options, **changes))  # type: ignore[arg-type]


def plan(args: EngineArgs) -> Plan:
    """Refuses what cannot run. Downloads weights only if they are sure to fit."""
    if ignored := args.ignored_options():
        logger.warning("Ignoring options that have no effect here: %s.", ", ".join(ignored))
    if unapplied := args.unapplied_options():
        raise UnsupportedError(
            f"{', '.join(unapplied)} is not supported. A constraint holds after the model's "
            "thought in a server's chat, or with StructuredOutputsParams(reasoning=...), and "
            "otherwise from the first token.",
            parameter="structured_outputs_config",
        )
    args = assistants.with_method(args)
    own = _plan_model(args, preview_above=fit.safetensors_that_fit())
    if own.config.kind in ("generator", "embedder", "transcriber"):  # Others need only a config.
        own.source.require_cached(MODULES if own.model.head else GENERATION_CONFIG)
    if own.model.head or not args.draft_model:
        return own
    # However small it is, a draft model may yet be refused for its vocabulary.
    longest = drafting.longest_context(args, own.options)
    draft = _plan_model(drafting.draft_args(args), preview_above=0, longest=longest)
    options = drafting.draft_options(args, draft.model, draft.program, draft.options)
    return replace(own, draft=replace(draft, options=options))


def plan_together(each: Sequence[EngineArgs]) -> list[Plan]:
    """For models that are loaded together, so that the first starves no other of memory."""
    if len(each) == 1:
        return [plan(each[0])]
    plans, needs = [], []
    for args in each:
        with naming_model(args, is_one_of_several=True):
            plans.append(plan(args))
            needs.append(plans[-1].least().memory_need())
    utilization = each[0].gpu_memory_utilization
    shares = divide_caches(needs, cache_room(needs, utilization))

    def has_room_for_head(index: int, need: MemoryNeed, share: int) -> bool:
        others = needs[:index] + needs[index + 1 :]
        return sum(shares) - shares[index] + share <= cache_room([*others, need], utilization)

    for index, own in enumerate(plans):
        if not own.has_optional_head:
            continue
        with contextlib.suppress(ModelLoadError):  # A cache of a given size may be too small.
            need = own.memory_need()
            if has_room_for_head(index, need, share := max(shares[index], need.context_cache)):
                plans[index] = replace(own, cache_bytes_alone=shares[index])
                needs[index], shares[index] = need, share
                continue
        plans[index] = own.without_head()
        heads.log_left_out(own.args, heads.NO_ROOM)
    screens = sum(fit.screen_bytes(it.program, it.options) for it in plans)
    if sum(shares) + screens > cache_room(needs, utilization):
        plans = [it.with_options(may_screen=False) for it in plans]
    return [
        it.with_options(kv_cache_memory_bytes=share or None)
        for it, share in zip(plans, shares, strict=True)
    ]


@contextlib.contextmanager
def naming_model(args: EngineArgs, is_one_of_several: bool) -> Iterator[None]:
    try:
        yield
    except TokenmillError as error:
        if is_one_of_several:
            error.args = (f"{args.model_name}: {error}",)
        raise


def download(preview: Plan) -> Plan:
    """The same plan over the real weights."""
    real = _read(preview.args, preview.source, preview.options.max_model_len)
    config = preview.engine_config
    real = replace(real, options=preview.options, engine_config=config, draft=preview.draft)
    if preview.program.draft_head is None:  # No memory has been set aside for one.
        return real.without_head()
    return replace(real, cache_bytes_alone=preview.cache_bytes_alone)


def _plan_model(args: EngineArgs, preview_above: int, longest: int | None = None) -> Plan:
    source = model_source(args)
    with source.preview(preview_above) as headers:
        if headers:
            return replace(_read(args, headers, longest), source=source, is_preview=True)
    return _read(args, source, longest)


def _read(args: EngineArgs, source: ModelSource, longest: int | None) -> Plan:
    model = open_model(source, args.hf_overrides, _pooling_options(args))
    model = with_speech_settings(args, source, model)
    defaults = generation_defaults(args, source, model)
    options = _runner_options(args, model, longest)
    if model.is_transducer:
        refuse_token_rules(args, model, defaults.rules)
        options = replace(options, quantization=options.tower_quantization)
    tokenizer_source = _tokenizer_source(args, source)
    load_tokenizer = None if args.skip_tokenizer_init else tokenizer_source.tokenizer_loader()
    vision = plan_vision(args, source, model)  # Last, since it fetches safetensors.
    if isinstance(vision, VisionPlan):
        options = replace(options, later_bytes=_later_bytes(args, vision, EngineConfig()))
    tower_bytes = 0
    if model.speech and not model.is_transducer:
        options, tower_bytes = with_room_for_sound(model, options, EngineConfig())
    spans = vision.layout if isinstance(vision, VisionPlan) else None
    program = model.record(options.max_model_len, spans)
    return Plan(
        args=args,
        source=source,
        model=model,
        defaults=defaults,
        options=options,
        program=heads.with_head(args, source, model, program, options.max_model_len),
        vision=vision,
        tower_bytes=tower_bytes,
        tokenizer_source=tokenizer_source,
        load_tokenizer=load_tokenizer,
    )


def _later_bytes(args: EngineArgs, vision: VisionPlan, config: EngineConfig) -> int:
    caches = config.encoding_cache_bytes + int(args.mm_processor_cache_gb * 2**30)
    return vision.num_bytes() + caches


def _pooling_options(args: EngineArgs) -> PoolingOptions:
    given = PoolerConfig.of(args.pooler_config or {})
    return PoolingOptions(
        pools=None if args.runner == "auto" else args.runner == "pooling",
        task=given.task,
        by_token=given.pooling_type == "ALL",
        convert=args.convert if args.convert in ("embed", "classify") else None,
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


def _runner_options(args: EngineArgs, model: Model, longest: int | None) -> RunnerOptions:
    """`longest` bounds the context that the model has by default."""
    usual = min(model.max_positions, longest or model.max_positions)
    if head := model.head:
        usual = min(usual, head.modules.text.max_length or usual)
        if head.scope is not AttentionScope.CACHED:
            usual = min(usual, _LONGEST_TEXT)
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
        # Most such models are stored in float32, which would halve their speed for nothing.
        dtype="half" if (head or model.speech) and args.dtype == "auto" else args.dtype,
        quantization=None if args.quantization == "gguf" else args.quantization,
        kv_cache_memory_bytes=int(args.kv_cache_memory_bytes or 0) or environment.kv_cache_bytes(),
        num_blocks=args.num_gpu_blocks_override,
        memory_share=args.gpu_memory_utilization,
        may_screen=not model.speech,  # Whisper's rules need every logit.
    )
