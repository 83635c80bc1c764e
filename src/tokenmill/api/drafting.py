"""Loads the smaller model that drafts tokens for another."""

import dataclasses

from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs
from tokenmill.engine.drafts.model import DraftModel
from tokenmill.exceptions import ModelLoadError
from tokenmill.models import open_model
from tokenmill.models.ops import Recurrent
from tokenmill.runner.load import RunnerOptions, load_runner
from tokenmill.runner.runner import NativeRunner
from tokenmill.text.tokenizer.tokenizer import Tokenizer

_CACHED_SEQUENCES = 4  # With more streams than about this, a step has no rows for drafts.
_OVERHEAD = 1.2  # A small model reaches less of the memory's bandwidth.


def load_drafter(
    args: EngineArgs, options: RunnerOptions, target: NativeRunner, tokenizer: Tokenizer | None
) -> tuple[DraftModel, NativeRunner]:
    config, name = args.speculative_config or {}, args.draft_model or ""
    source = ModelSource(name, config.get("revision"), args.download_dir, args.hf_token)
    model = open_model(source)
    if model.head:
        raise _refusal(args, "it does not generate text")
    own = None if tokenizer is None else source.tokenizer_loader()()
    if model.vocab_size < target.vocab_size or (own and tokenizer and _differ(own, tokenizer)):
        raise _refusal(args, "it has another vocabulary")
    length = min(model.max_positions, target.max_model_len, config.get("max_model_len") or 2**31)
    program = model.record(length)
    if any(isinstance(op, Recurrent) for op in program.ops):
        raise _refusal(args, "it has recurrent layers, which cannot take a wrong guess back")
    usual = None if source.gguf() else "int8"  # No answer depends on it, and it halves the cost.
    options = dataclasses.replace(
        options,
        max_model_len=length,
        shrink_context=True,
        max_num_seqs=_CACHED_SEQUENCES,
        dtype="auto",
        quantization=config.get("quantization") or usual,
        kv_cache_memory_bytes=None,
        num_blocks=None,
    )
    runner = load_runner(program, target.vocab_size, options)
    cost = _OVERHEAD * runner.step_bytes / target.step_bytes
    return DraftModel(runner, runner.max_model_len, cost), runner


def _differ(first: Tokenizer, second: Tokenizer) -> bool:
    """Models of one family may name their spare special tokens differently."""
    ours, theirs = first.get_vocab(), second.get_vocab()
    spare = first.get_added_vocab().keys() | second.get_added_vocab().keys()
    return any(ours.get(name) != theirs.get(name) for name in (ours.keys() | theirs.keys()) - spare)


def _refusal(args: EngineArgs, reason: str) -> ModelLoadError:
    return ModelLoadError(f"{args.draft_model} cannot draft for {args.model}: {reason}.")
