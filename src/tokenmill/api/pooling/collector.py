"""Turns the vectors that the engine computes for a text into its output."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from tokenmill.api.failures import report_failure
from tokenmill.engine.request import ChoiceUpdate, PreparedRequest, Request
from tokenmill.engine.step import Drawn
from tokenmill.exceptions import TokenmillError
from tokenmill.models.pooling.pooler import Pooler
from tokenmill.outputs import PoolingOutput, PoolingRequestOutput

logger = logging.getLogger(__name__)

_Values = npt.NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Finishing:
    """What follows the model. It works on one text at a time, so no other can change a bit."""

    pooler: Pooler
    task: str
    dimensions: int | None
    use_activation: bool
    truncate_dim: int | None

    def apply(self, vectors: list[Drawn], num_skipped: int) -> npt.NDArray[np.float32]:
        """Pools the vectors after the first `num_skipped`, if the model has left that undone."""
        pooler = self.pooler
        stored = np.frombuffer(b"".join([each.vector for each in vectors]), np.float32)
        x = stored.reshape(len(vectors), -1)[:, : self.dimensions].astype(np.float64)
        if self.task != "token_embed" and len(x) > 1:
            pool = np.max if pooler.pooling_type == "MAX" else np.mean
            x = pool(x[num_skipped:], axis=0, keepdims=True)
        if pooler.labels:
            x = x[:, :1] - x[:, 1:] if pooler.subtracts else x
            x = (x - pooler.logit_mean) / pooler.logit_sigma
        if self.use_activation:
            x = _ACTIVATIONS[pooler.activation](x)
        x = x[:, : self.truncate_dim]
        return (x if self.task == "token_embed" else x[0]).astype(np.float32)


def normalized(x: _Values) -> _Values:
    length: _Values = np.sqrt(np.add.reduce(x * x, axis=-1, keepdims=True))
    return x / np.maximum(length, 1e-12)


def _softmax(x: _Values) -> _Values:
    weights: _Values = np.exp(x - x.max(axis=-1, keepdims=True))
    total: _Values = weights.sum(axis=-1, keepdims=True)
    return weights / total


def _sigmoid(x: _Values) -> _Values:
    return np.exp(-np.logaddexp(0, -x))


_ACTIVATIONS: dict[str, Callable[[_Values], _Values]] = {
    "normalize": normalized,
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "identity": lambda x: x,
}


class PoolingCollector:
    """A `Collector` for a pooling request. One that did not get its vectors has empty `data`."""

    def __init__(self, prepared: PreparedRequest, finishing: Finishing, num_skipped: int) -> None:
        self.prepared = prepared
        self.error: TokenmillError | None = None
        self.finished = self.has_output = False
        self._finishing, self._num_skipped = finishing, num_skipped
        self._vectors: list[Drawn] = []
        self._data = np.empty(0, np.float32)

    def new_request(self, recipient: object) -> Request:
        return Request(self.prepared, recipient, prompt_scores=self._vectors)

    def add(self, update: ChoiceUpdate) -> None:
        if update.error is not None:
            logger.error("Request %r failed.", self.prepared.label, exc_info=update.error)
            self.error = update.error
        elif update.request.prompt_done:
            try:
                self._data = self._finishing.apply(self._vectors, self._num_skipped)
            except MemoryError as error:
                self.error = report_failure(error)
        self._vectors.clear()
        self.finished = self.has_output = True

    def take(self, request: Request) -> PoolingRequestOutput[PoolingOutput]:
        self.has_output = False
        output, cached = PoolingOutput(self._data), request.num_cached_tokens
        token_ids = list(self.prepared.prompt_token_ids)
        return PoolingRequestOutput(self.prepared.label, output, token_ids, cached, True)
