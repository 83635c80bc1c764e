"""Finds a model's drafting head. One that nobody asked for never stands in the model's way."""

import logging
from dataclasses import replace

from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs
from tokenmill.engine.drafts.head import Head
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading import budget
from tokenmill.loading.assistants import find_assistant
from tokenmill.loading.fit import RunnerOptions, fit, memory_need
from tokenmill.models.head_builder import HasDraftHead
from tokenmill.models.model import Model, refusing
from tokenmill.models.module import Module
from tokenmill.models.ops import DraftHead, Experts, Linear, Program
from tokenmill.runner.formats import is_imported
from tokenmill.runner.packs.folder import PackFolder
from tokenmill.runner.runner import NativeRunner

logger = logging.getLogger(__name__)

NO_ROOM = (
    "There is no memory for it beside the context. Lower max_model_len, or put the head first "
    'with speculative_config {"method": "mtp"}.'
)


def with_head(
    args: EngineArgs, source: ModelSource, model: Model, program: Program, max_model_len: int
) -> Program:
    if not args.wants_head:
        return program
    try:
        head = _find(args, source, model, program, max_model_len)
    except ModelLoadError as error:
        if args.asks_for_head:
            raise
        log_left_out(args, str(error))
        return program
    if head is None:
        if args.asks_for_head:
            raise ModelLoadError(
                f"speculative_config asks for a drafting head, but {args.head_model or args.model} "
                "has none that can run here. Leave its method out."
            )
        return program
    if quantization := args.draft_settings.get("quantization"):
        layers = tuple(op for op in head.draft.ops if isinstance(op, Linear | Experts))
        if is_imported(replace(head.draft, ops=layers)):
            raise ModelLoadError(
                f"The drafting head of {args.model} is already quantised, and {quantization} would "
                "round it twice. Leave speculative_config's quantization out."
            )
        head = replace(head, quantization=quantization)
    return replace(program, draft_head=head)


def _find(
    args: EngineArgs, source: ModelSource, model: Model, program: Program, max_model_len: int
) -> DraftHead | None:
    if args.head_model or not isinstance(model.definition, HasDraftHead):
        return find_assistant(args, source, model, program)
    if model.head:
        return None
    checkpoint = model.open_checkpoint()
    with refusing(source.name, checkpoint.config_name):
        return model.definition.record_draft_head(program, Module(checkpoint), max_model_len)


def has_room(program: Program, options: RunnerOptions, packs: PackFolder | None) -> bool:
    """Whether the head fits beside all of `options.max_model_len`, and a tower that loads later."""
    try:
        context = fit(program, options, packs=packs)[1].max_model_len
        need = memory_need(program, options)
    except ModelLoadError:
        return False
    taken = budget.WORKING_BYTES + need.weights + need.context_cache + options.later_bytes
    leaves_tower = not options.later_bytes or taken <= budget.memory_budget().available
    return context == options.max_model_len and leaves_tower


def drafting_head(args: EngineArgs, runner: NativeRunner) -> Head | None:
    """What an engine needs of the head that has been loaded."""
    if runner.head is None:
        return None
    longest = args.draft_settings.get("max_model_len") or runner.max_model_len
    return Head(runner.head, runner.draft, longest)


def log_left_out(args: EngineArgs, reason: str) -> None:
    logger.warning("Running %s without its drafting head. %s", args.model, reason)
