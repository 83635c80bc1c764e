"""Scores pairs of texts: by a classifier that reads both, or by comparing their vectors."""

from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from tokenmill.api.failures import naming_prompt
from tokenmill.api.pooling.texts import Pair, Passage
from tokenmill.api.tasks.pool import Pooled, normalized, params_for_task
from tokenmill.exceptions import UnsupportedError
from tokenmill.loading import ModelConfig
from tokenmill.outputs import ScoringOutput, ScoringRequestOutput
from tokenmill.utils import checks

_PARAMETERS = {
    "query": ("queries", "max_tokens_per_query"),
    "document": ("documents", "max_tokens_per_doc"),
}
_Vector = npt.NDArray[np.float64]
# As in sentence-transformers, a distance is negated, so that more is better.
_SIMILARITIES: dict[str, Callable[[_Vector, _Vector], float]] = {
    "cosine": lambda a, b: (normalized(a) * normalized(b)).sum(),
    "dot": lambda a, b: (a * b).sum(),
    "euclidean": lambda a, b: -np.sqrt(np.square(a - b).sum()),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


class Scoring:
    """One call: the `prompts` to encode with `params`, and the way from their outputs to scores."""

    def __init__(
        self,
        config: ModelConfig,
        queries: object,
        documents: object,
        params: object,
        max_tokens_per_query: int | None = None,
        max_tokens_per_doc: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        pooler = config.pooling
        if pooler is None or not pooler.can_score:
            raise config.wrong_kind("score pairs")
        self._compares, self._similarity = "embed" in pooler.tasks, pooler.similarity
        self.params = params_for_task(params, "embed" if self._compares else "classify")
        firsts = _texts("query", queries, max_tokens_per_query)
        seconds = _texts("document", documents, max_tokens_per_doc)
        if not firsts or len(firsts) not in (1, len(seconds)):
            checks.refuse(
                "queries", f"one text, or one for each document ({len(seconds)})", queries
            )
        if chat_template is not None and not pooler.templates_pairs:
            raise UnsupportedError(
                "chat_template is only for rerankers that are built on a model that generates.",
                parameter="chat_template",
            )
        template = None if chat_template is None else checks.text("chat_template", chat_template)
        self._num_pairs = len(seconds)
        self.prompts: list[Passage] | list[Pair]
        if self._compares:
            # Documents go first, so that an error's index is the document's.
            self.prompts = seconds + firsts
        else:
            firsts *= len(seconds) // len(firsts)
            self.prompts = [Pair(*texts, template) for texts in zip(firsts, seconds, strict=True)]

    def scores(self, outputs: list[Pooled]) -> Iterator[ScoringRequestOutput]:
        if not self._compares:
            return map(ScoringRequestOutput.from_base, outputs)
        documents, queries = outputs[: self._num_pairs], outputs[self._num_pairs :]
        queries *= len(documents) // len(queries)
        return (_compare(self._similarity, *pair) for pair in zip(queries, documents, strict=True))


def _texts(role: str, given: object, limit: int | None) -> list[Passage]:
    name, limit_name = _PARAMETERS[role]
    if limit is not None:
        limit = checks.integer(limit_name, limit, 0) or None  # 0 is vLLM's "no limit".
    items = [given] if isinstance(given, str | dict) else checks.items(name, given)
    texts = []
    for index, item in enumerate(items):
        with naming_prompt(index, len(items) > 1):
            is_text_prompt = isinstance(item, dict) and item.keys() == {"prompt"}
            text = item["prompt"] if isinstance(item, dict) and is_text_prompt else item
            texts.append(Passage(checks.text(name, text), limit, role, index))
    return texts


def _compare(similarity: str, query: Pooled, document: Pooled) -> ScoringRequestOutput:
    first, second = (each.outputs.data.astype(np.float64) for each in (query, document))
    return ScoringRequestOutput(
        document.request_id,
        ScoringOutput(float(np.float32(_SIMILARITIES[similarity](first, second)))),
        query.prompt_token_ids + document.prompt_token_ids,
        query.num_cached_tokens + document.num_cached_tokens,
        True,
    )
