"""What is particular to a smaller model that drafts tokens for another. `args` are the other's."""

from dataclasses import replace

from tokenmill.checkpoint.source import ModelSource
from tokenmill.config import EngineArgs
from tokenmill.engine.drafts.model import DraftModel
from tokenmill.exceptions import ModelLoadError
from tokenmill.loading.fit import RunnerOptions
from tokenmill.models.model import Model, refusing
from tokenmill.models.ops import Program
from tokenmill.runner.formats import is_imported
from tokenmill.runner.runner import NativeRunner
from tokenmill.text.tokenizer.gguf_vocabulary import NORMAL, Vocabulary
from tokenmill.text.tokenizer.tokenizer import Tokenizer

_CACHED_SEQUENCES = 4  # With more streams than about this, a step has no rows for drafts.
_OVERHEAD = 1.2  # A small model reaches less of the memory's bandwidth.


def draft_args(args: EngineArgs) -> EngineArgs:
    """It reads no text, and draws as the other model's requests say."""
    return EngineArgs(
        args.draft_model or "",
        revision=(args.speculative_config or {}).get("revision"),
        download_dir=args.download_dir,
        hf_token=args.hf_token,
        use_tqdm_on_load=args.use_tqdm_on_load,
        pack_dir=args.pack_dir,
        pack_dir_bytes=args.pack_dir_bytes,
        threads=args.threads,
        gpu_memory_utilization=args.gpu_memory_utilization,
        max_num_batched_tokens=args.max_num_batched_tokens,
        max_num_seqs=_CACHED_SEQUENCES,
        speculation=False,
        skip_tokenizer_init=True,
        generation_config="vllm",
    )


def longest_context(args: EngineArgs, target: RunnerOptions) -> int:
    given = (args.speculative_config or {}).get("max_model_len")
    return min(target.max_model_len, given or target.max_model_len)


def draft_options(
    args: EngineArgs, model: Model, program: Program, options: RunnerOptions
) -> RunnerOptions:
    """Refuses a model that can draft for none."""
    if model.head or model.speech:
        raise refusal(args, "it does not generate text")
    # No answer depends on its format, and int8 halves the cost.
    usual = None if is_imported(program) else "int8"
    quantization = (args.speculative_config or {}).get("quantization") or usual
    return replace(options, quantization=quantization, kv_cache_memory_bytes=None)


def draft_model(draft: NativeRunner, target: NativeRunner) -> DraftModel:
    return DraftModel(draft, draft.max_model_len, _OVERHEAD * draft.step_bytes / target.step_bytes)


def has_tokens_of(source: ModelSource, target: Tokenizer) -> bool:
    """Special ones do not count, since models of one family name their spare ones differently."""
    if file := source.gguf():  # It never reads text, so its rules for that need not be known.
        with refusing(source.name, "GGUF header"):
            vocabulary = Vocabulary.of(file.metadata)
        kinds = zip(vocabulary.tokens, vocabulary.token_type, strict=True)
        ordinary = {(token, id_) for id_, (token, kind) in enumerate(kinds) if kind == NORMAL}
    else:
        own = source.tokenizer_loader()()
        ordinary = own.get_vocab().items() - own.get_added_vocab().items()
    return ordinary <= target.get_vocab().items()


def refusal(args: EngineArgs, reason: str) -> ModelLoadError:
    return ModelLoadError(f"{args.draft_model} cannot draft for {args.model}: {reason}.")
