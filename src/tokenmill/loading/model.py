"""A model that is ready to run, and what is known of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.engine.cache.tier import BlockStore
from tokenmill.engine.config import EngineConfig
from tokenmill.engine.drafts.model import DraftModel
from tokenmill.exceptions import UnsupportedError
from tokenmill.loading.adapters import Adapters
from tokenmill.loading.defaults import GenerationRules
from tokenmill.loading.speech import LoadedSpeech
from tokenmill.loading.vision import LoadedVision
from tokenmill.loading.vision_plan import TEXT_ONLY
from tokenmill.models.pooling.pooler import Pooler
from tokenmill.runner.runner import NativeRunner
from tokenmill.text.grammar.compiler import GrammarCompiler
from tokenmill.text.tokenizer.tokenizer import Tokenizer

Kind = Literal["generator", "embedder", "reranker", "classifier", "token classifier", "transcriber"]

_TASK_PHRASES = {
    "generate": "generate text",
    "embed": "embed texts",
    "token_embed": "embed tokens",
    "classify": "classify texts",
    "token_classify": "classify tokens",
    "transcription": "transcribe speech",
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
    transcribes: bool = False

    @property
    def kind(self) -> Kind:
        if self.pooling is None:
            return "transcriber" if self.transcribes else "generator"
        if "embed" in self.pooling.tasks:
            return "embedder"
        if self.pooling.classifies_tokens:
            return "token classifier"
        return "reranker" if self.pooling.can_score else "classifier"

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        if self.transcribes:
            return ("transcription",)
        return ("generate",) if self.pooling is None else self.pooling.tasks

    def require_task(self, task: str) -> None:
        if task not in self.supported_tasks:
            raise self.wrong_kind(_TASK_PHRASES[task])

    def wrong_kind(self, task_phrase: str) -> UnsupportedError:
        if self.transcribes:
            reason = "transcribes speech"
        elif self.pooling is None:
            reason = "generates text"
            if task_phrase != _TASK_PHRASES["transcription"]:
                reason += ". To pool its hidden states, load it with runner='pooling'"
        elif self.kind == "token classifier":
            reason = "is a token classifier, for the pooling task token_classify"
        elif self.kind == "classifier":
            reason = f"is a classifier with {len(self.pooling.labels)} labels"
        else:
            reason = "is a reranker" if self.kind == "reranker" else "embeds texts"
        return UnsupportedError(f"This model cannot {task_phrase}: it {reason}.", parameter="model")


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
    tower_digest: str = ""  # Of its tower, if it has one, and of what prepares the input for it.
    has_draft_head: bool = False

    @property
    def kv_capacity_tokens(self) -> int:
        return self.num_blocks * self.block_size


@dataclass(frozen=True)
class LoadedModel:
    """Serves one engine at a time, since the runner holds the KV cache."""

    runner: NativeRunner
    tokenizer: Tokenizer | None  # Both None with `skip_tokenizer_init`.
    grammars: GrammarCompiler | None
    config: ModelConfig
    info: EngineInfo
    close: Callable[[], None]  # Frees the weights, the cache and the threads now.
    adapters: Adapters
    draft_model: DraftModel | None = None
    store: BlockStore | None = None
    given_template: str | None = None  # The chat template, if it is the user's and not the model's.
    vision: LoadedVision | str = TEXT_ONLY  # Or why it cannot see.
    speech: LoadedSpeech | None = None
    engine_config: EngineConfig = field(default_factory=EngineConfig)  # For its bounds on media.

    def require_vision(self, parameter: str) -> LoadedVision:
        if isinstance(self.vision, str):
            message = f"{parameter} is not supported: this model cannot read images. {self.vision}"
            raise UnsupportedError(message, parameter=parameter)
        return self.vision
