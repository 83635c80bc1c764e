"""From a plan to a model that is ready to run."""

import contextlib
import logging
import reprlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tokenmill.config import EngineArgs
from tokenmill.engine.step import pool_width
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading import drafting, environment, heads
from tokenmill.loading.adapters import Adapters
from tokenmill.loading.fingerprint import cache_fingerprint, fingerprint
from tokenmill.loading.fit import RunnerOptions, fit, fit_screen, memory_need
from tokenmill.loading.model import EngineInfo, LoadedModel
from tokenmill.loading.plan import Plan, download, plan
from tokenmill.loading.speech import LoadedSpeech
from tokenmill.loading.tower import load_tower
from tokenmill.loading.vision import LoadedVision
from tokenmill.loading.vision_plan import VisionPlan
from tokenmill.models.module import Module
from tokenmill.models.ops import Program
from tokenmill.models.transducer_builder import TransducerBuilder
from tokenmill.runner.build import WeightStore
from tokenmill.runner.disk import DiskStore
from tokenmill.runner.runner import NativeRunner
from tokenmill.runner.tower import Tower
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_WEIGHT_FORMATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}  # By dtype.


def load_model(args: EngineArgs) -> LoadedModel:
    return load(plan(args))


def load(plan: Plan, vocab_size: int | None = None) -> LoadedModel:
    """`vocab_size` is for a model that must draw from the same tokens as another."""
    environment.bind_to_cores()
    if plan.is_preview:  # What is too large is refused before its download.
        fit(plan.least().program, plan.least().options, plan.source.gguf_sizes())
        plan = download(plan)
    args = plan.args

    with contextlib.ExitStack() as held:
        runner, tokenizer = _start(plan, vocab_size or plan.model.vocab_size)
        held.callback(runner.close)
        _warn_of_differences(plan, runner)
        if speech := _speech(plan, runner):
            held.callback(speech.tower.runner.close)
        info = _engine_info(plan, runner, tokenizer, speech)
        plan.source.check_unchanged()
        plan.tokenizer_source.check_unchanged()

        vision = plan.vision if isinstance(plan.vision, str) else _vision(plan, plan.vision, runner)
        if isinstance(vision, LoadedVision):
            held.callback(vision.close)
        draft_model = store = None
        if plan.draft:
            if plan.draft.model.vocab_size < runner.vocab_size or (
                tokenizer and not drafting.has_tokens_of(plan.draft.source, tokenizer)
            ):
                raise drafting.refusal(args, "it has another vocabulary")
            length = min(plan.draft.options.max_model_len, runner.max_model_len)
            draft = load(
                plan.draft.with_options(max_model_len=length, may_screen=False), runner.vocab_size
            )
            held.callback(draft.close)
            draft_model = drafting.draft_model(draft.runner, runner)
        if args.kv_cache_dir and runner.cache_groups:
            limit = int(args.kv_cache_dir_bytes)
            store = DiskStore(args.kv_cache_dir, limit, cache_fingerprint(runner), runner.view)
            held.callback(store.flush)
        close = held.pop_all().close

    eos_ids = _eos_token_ids(plan, tokenizer, runner.vocab_size)
    return LoadedModel(
        runner=runner,
        tokenizer=tokenizer,
        grammars=None
        if tokenizer is None or plan.model.head or speech
        else GrammarCompiler(tokenizer, runner.vocab_size, eos_ids),
        config=replace(
            plan.config,
            max_model_len=runner.max_model_len,
            vocab_size=runner.vocab_size,
            eos_token_ids=eos_ids,
        ),
        info=info,
        close=close,
        adapters=Adapters(args, runner),
        draft_model=draft_model,
        store=store,
        given_template=tokenizer.get_chat_template() if tokenizer and args.chat_template else None,
        vision=vision,
        speech=speech,
        engine_config=plan.engine_config,
    )


def load_runner(program: Program, vocab_size: int, options: RunnerOptions) -> NativeRunner:
    """For tests and benchmarks, which have a program and need no tokenizer."""
    weights, cache = fit(program, options)
    screen = fit_screen(weights, cache, options)
    return WeightStore(weights, options.threads).start(vocab_size, *cache, options.max_rows, screen)


def _vision(plan: Plan, planned: VisionPlan, runner: NativeRunner) -> LoadedVision:
    def load_its_tower() -> Tower:
        vision, checkpoint = planned.open()
        tower = load_tower(vision.record, checkpoint, plan.options, runner, plan.packs)
        planned.check_unchanged()
        return tower

    return LoadedVision(planned, load_its_tower)


def _speech(plan: Plan, runner: NativeRunner) -> LoadedSpeech | None:
    if (family := plan.model.speech) is None:
        return None
    checkpoint = plan.model.open_checkpoint()
    if family.is_transducer:
        family.record_tower(builder := TransducerBuilder(), Module(checkpoint))
        return LoadedSpeech(family, Tower(builder.finish_tower(), runner, runner.neighbors))
    tower = load_tower(family.record_tower, checkpoint, plan.options, runner, plan.packs)
    return LoadedSpeech(family, tower)


def _start(plan: Plan, vocab_size: int) -> tuple[NativeRunner, Tokenizer | None]:
    """A head that nobody asked for must leave the model its context, and must not stop it."""
    if not plan.has_optional_head:
        return _runner_and_tokenizer(plan, vocab_size)
    alone, context = plan.least(), plan.options.max_model_len
    if plan.options.shrink_context:
        context = fit(alone.program, alone.options, packs=alone.packs)[1].max_model_len
    both, reason = plan.with_options(max_model_len=context, shrink_context=False), heads.NO_ROOM
    if heads.has_room(both.program, both.options, both.packs):
        try:
            return _runner_and_tokenizer(both, vocab_size)
        except ModelLoadError as error:  # Damage shows only as weights are packed.
            reason = str(error)
    started = _runner_and_tokenizer(alone, vocab_size)
    heads.log_left_out(plan.args, reason)
    return started


def _runner_and_tokenizer(plan: Plan, vocab_size: int) -> tuple[NativeRunner, Tokenizer | None]:
    with ThreadPoolExecutor(1, "tokenmill-tokenizer") as pool:  # Packing releases the GIL.
        loading = pool.submit(_load_tokenizer, plan)
        packs = plan.packs
        weights, cache = fit(plan.program, plan.options, packs=packs)
        screen = fit_screen(weights, cache, plan.options, packs, _draft_bytes(plan))
        packed = WeightStore(weights, plan.options.threads, plan.args.use_tqdm_on_load, packs)
    # Whisper draws timestamps, which not every tokenizer lists.
    if (tokenizer := loading.result()) is not None and not plan.model.speech:
        vocab_size = min(vocab_size, len(tokenizer))  # Rows that no token has are never drawn.
    return packed.start(vocab_size, *cache, plan.options.max_rows, screen), tokenizer


def _draft_bytes(plan: Plan) -> int:
    """A draft model loads after its target, and takes this much whatever has been promised."""
    if plan.draft is None:
        return 0
    need = memory_need(plan.draft.program, plan.draft.options)
    return need.weights + need.context_cache


def _load_tokenizer(plan: Plan) -> Tokenizer | None:
    if plan.load_tokenizer is None:
        return None
    tokenizer = plan.load_tokenizer()
    if plan.model.head and plan.model.head.modules.text.lower_case:
        tokenizer.use_lower_case()
    if plan.args.chat_template is not None:
        tokenizer.use_chat_template(plan.args.chat_template)
    return tokenizer


def _warn_of_differences(plan: Plan, runner: NativeRunner) -> None:
    """Between what was asked for and what runs."""
    name, dtype = plan.args.model, plan.args.dtype
    if keys := plan.defaults.ignored_keys:
        logger.warning("Ignoring generation settings of %s: %s.", name, reprlib.repr(list(keys)))
    if runner.max_model_len < plan.options.max_model_len:
        logger.warning(
            "The context is %d tokens, since the %d of %s do not fit in the KV cache.",
            runner.max_model_len,
            plan.options.max_model_len,
            name,
        )
    if dtype != "auto" and runner.weight_format != _WEIGHT_FORMATS[dtype]:
        logger.warning(
            "With dtype %s, this model's weights run as %s.", dtype, runner.weight_format
        )


def _engine_info(
    plan: Plan, runner: NativeRunner, tokenizer: Tokenizer | None, speech: LoadedSpeech | None
) -> EngineInfo:
    width = pool_width(runner.cache_groups)
    tower = plan.vision.identity() if isinstance(plan.vision, VisionPlan) else None
    tower = speech.identity() if speech else tower
    return EngineInfo(
        target=runner.target,
        threads=runner.threads,
        weight_format=runner.weight_format,
        weight_bytes=runner.weight_bytes,
        block_size=runner.block_size,
        num_blocks=runner.num_blocks // width,
        block_bytes=runner.block_bytes * width,
        fingerprint=fingerprint(
            plan.args, plan.model.head, runner, tokenizer, plan.defaults, tower
        ),
        weight_digest=runner.weight_digest,
        tower_digest=tower or "",
        has_draft_head=runner.head is not None,
    )


def _eos_token_ids(plan: Plan, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[int, ...]:
    """The tokenizer's comes first, since it is the one reported with no `stop_reason`."""
    ids = (None if tokenizer is None else tokenizer.eos_token_id, *plan.defaults.eos_token_ids)
    return tuple(dict.fromkeys(id_ for id_ in ids if id_ is not None and id_ < vocab_size))
