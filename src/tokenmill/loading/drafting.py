"""Loads the smaller model that drafts tokens for another."""

import contextlib
import dataclasses

from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs
from tokenmill.engine.drafts.model import DraftModel
from tokenmill.exceptions import ModelLoadError
from tokenmill.models import Model, open_model
from tokenmill.models.model import refusing
from tokenmill.models.ops import Program, Recurrent
from tokenmill.runner import fit
from tokenmill.runner.formats import is_imported
from tokenmill.runner.load import RunnerOptions, load_runner
from tokenmill.runner.runner import NativeRunner
from tokenmill.text.tokenizer.gguf_vocabulary import NORMAL, Vocabulary
from tokenmill.text.tokenizer.tokenizer import Tokenizer

_CACHED_SEQUENCES = 4  # With more streams than about this, a step has no rows for drafts.
_OVERHEAD = 1.2  # A small model reaches less of the memory's bandwidth.


def load_drafter(
    args: EngineArgs,
    options: RunnerOptions,
    target: NativeRunner,
    tokenizer: Tokenizer | None,
    held: contextlib.ExitStack,
) -> DraftModel:
    """Closing `held` frees it."""
    options = dataclasses.replace(options, max_model_len=target.max_model_len)
    source, model = _open(args, options)
    if model.vocab_size < target.vocab_size or (
        tokenizer and not _ordinary_tokens(source).items() <= tokenizer.get_vocab().items()
    ):
        raise _refusal(args, "it has another vocabulary")
    program, options = _record(args, model, options)
    runner = load_runner(program, target.vocab_size, options)
    held.callback(runner.close)
    source.check_unchanged()
    cost = _OVERHEAD * runner.step_bytes / target.step_bytes
    return DraftModel(runner, runner.max_model_len, cost)


def drafter_bytes(args: EngineArgs, options: RunnerOptions) -> int:
    """Its weights, and the least cache with which it starts."""
    need = fit.memory_need(*_record(args, _open(args, options)[1], options))
    return need.weights + need.least_cache


def _open(args: EngineArgs, options: RunnerOptions) -> tuple[ModelSource, Model]:
    """What cannot draft or cannot fit is refused before its weights are downloaded."""
    revision = (args.speculative_config or {}).get("revision")
    source = ModelSource(args.draft_model or "", revision, args.download_dir, args.hf_token)

    def generator(files: ModelSource) -> Model:
        if (model := open_model(files)).head:
            raise _refusal(args, "it does not generate text")
        return model

    def check(headers: ModelSource, gguf_sizes: dict[str, int]) -> None:
        fit.fit(*_record(args, generator(headers), options), gguf_sizes)

    source.preview(check, fit.safetensors_that_fit())
    return source, generator(source)


def _record(
    args: EngineArgs, model: Model, options: RunnerOptions
) -> tuple[Program, RunnerOptions]:
    """`options` are those of the model that it drafts for."""
    config = args.speculative_config or {}
    length = min(model.max_positions, options.max_model_len, config.get("max_model_len") or 2**31)
    program = model.record(length)
    if any(isinstance(op, Recurrent) for op in program.ops):
        raise _refusal(args, "it has recurrent layers, which cannot take a wrong guess back")
    # No answer depends on its format, and int8 halves the cost.
    usual = None if is_imported(program) else "int8"
    return program, dataclasses.replace(
        options,
        max_model_len=length,
        shrink_context=True,
        max_num_seqs=_CACHED_SEQUENCES,
        dtype="auto",
        quantization=config.get("quantization") or usual,
        kv_cache_memory_bytes=None,
        num_blocks=None,
    )


def _ordinary_tokens(source: ModelSource) -> dict[str, int]:
    """Models of one family may name their spare special tokens differently."""
    if file := source.gguf():  # It never reads text, so its rules for that need not be known.
        with refusing(source.name, "GGUF header"):
            vocabulary = Vocabulary.of(file.metadata)
        kinds = zip(vocabulary.tokens, vocabulary.token_type, strict=True)
        return {token: id_ for id_, (token, kind) in enumerate(kinds) if kind == NORMAL}
    tokenizer = source.tokenizer_loader()()
    added = tokenizer.get_added_vocab()
    return {token: id_ for token, id_ in tokenizer.get_vocab().items() if token not in added}


def _refusal(args: EngineArgs, reason: str) -> ModelLoadError:
    return ModelLoadError(f"{args.draft_model} cannot draft for {args.model}: {reason}.")
